"""LoRA and DoRA, for a batch in which each row may have a different adapter or none.

`LoraShrink` multiplies the input by A before a `Matmul`, whose own tasks then multiply that by B and add it. The
factors stay unmerged and in their stored dtype, because merging into 16-bit weights would round much of them away. An
adapter brings the compiled code for its dtype, so a model without an adapter compiles none.
"""

from dataclasses import dataclass

from handrail.runners.fused.formats import BFLOAT16, FLOAT16, WeightFormat
from handrail.runners.fused.kernels import ForwardBatch, Kernel, LoraBatch, LoraLayer
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.language.arguments import F32Ptr, I64Ptr, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import F16, F32, I8, I16, I32, Pointer, Value

RANK_BLOCK = 4  # ranks of A that are read together
GROUP_ROWS = 48  # the most rows in a `LoraGroup`
MAX_PLACES = 3  # the most layers that read the same input, as the query, key and value projections do
_MAX_SPLITS = 16  # the most tasks for one group and one layer
_TILE = 3  # rows; with RANK_BLOCK, the sums fit the registers of every target
_AHEAD = 3072  # how many bytes ahead A is prefetched


@dataclass(frozen=True)
class LoraShrink(Kernel):
    """LoRA's first product, shrunk = source @ A.T * scale.

    One task takes a group's rows and some of a layer's ranks.
    """

    stride: int

    class Args(Struct):
        source: F32Ptr
        inputs: Int
        layers: I64Ptr  # for each place, an index into an adapter's layers
        places: Int
        row_set: Int

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        tasks = Variable(code.integer(0))
        with code.when(batch.lora.is_set()):  # without adapters, not even `args` is read from memory
            lora = batch.lora[args.row_set]
            tasks.set(lora.num_groups * args.places * _splits(lora))
        return tasks.get()

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        lora = batch.lora[args.row_set]
        splits = _splits(lora)
        group, place = lora.groups[task // splits // args.places], task // splits % args.places
        layer = group.layers[args.layers[place]]
        for first_rank in code.range(task % splits * RANK_BLOCK, layer.rank, splits * RANK_BLOCK):
            code.call_at(
                layer.shrink,
                shrink,
                layer=layer,
                first_rank=first_rank,
                source=args.source + group.start * self.stride,
                source_stride=code.integer(self.stride),
                inputs=args.inputs,
                rows=group.stop - group.start,
                target=_shrunk(lora, group.start, place) + first_rank,
                target_stride=lora.max_rank * MAX_PLACES,
            )


class LoraExpand(Struct):
    """The arguments of LoRA's second product, which say which layer of an adapter belongs to a `Matmul`."""

    layer: Int
    place: Int  # the layer's index in `LoraShrink.Args.layers`
    adds: Int  # 0 for a matrix's later pieces, which get DoRA's scales but no second LoRA term
    row_set: Int

    def apply(
        self,
        code: Code,
        batch: ForwardBatch,
        first_group: Value,
        first: Value,
        rows: Value,
        panel: Value,
        sums: Pointer,
    ) -> None:
        """Apply each row's adapter to sums[rows, width], which holds one panel's sums from row `first` on."""
        lora, index = batch.lora[self.row_set], Variable(first_group)
        for _ in code.loop(lambda: index.get() < lora.num_groups):
            group = lora.groups[index.get()]
            index.set((group.stop < first + rows).select(index.get() + 1, lora.num_groups))
            start, stop = group.start.at_least(first), group.stop.at_most(first + rows)
            layer = group.layers[self.layer]
            with code.when(start < stop), code.when(layer.rank > 0):
                code.call_at(
                    layer.expand,
                    expand,
                    layer=layer,
                    ranks=layer.rank * self.adds,
                    panel=panel,
                    source=_shrunk(lora, start, self.place),
                    source_stride=lora.max_rank * MAX_PLACES,
                    rows=stop - start,
                    sums=sums + (start - first) * panel_width(code.target),
                )


def shrink(
    code: Code,
    format: WeightFormat,
    *,
    layer: LoraLayer,
    first_rank: Int,
    source: F32Ptr,
    source_stride: Int,
    inputs: Int,
    rows: Int,
    target: F32Ptr,
    target_stride: Int,
) -> None:
    """Compute target = source @ A.T * scale for one block of ranks.

    A has too few outputs to fill a panel, so vectors run along the inputs here.
    """
    lanes, ranks = code.target.lanes, (layer.rank - first_rank).at_most(RANK_BLOCK)
    block = _typed(layer.a, format) + first_rank * inputs.ceil_div(lanes) * lanes
    own_ranks = _clamped(code.integer(0), RANK_BLOCK, ranks)
    for first in code.range(0, rows, _TILE):
        own_rows = _clamped(first, _TILE, rows)
        sources = [source + row * source_stride for row in own_rows]
        totals = [[Variable(code.floats(0, lanes)) for _ in own_rows] for _ in own_ranks]
        for column in code.range(0, inputs, lanes):
            cells = block + column * ranks
            for line in range(0, RANK_BLOCK * lanes * format.bits // 8, 64):
                code.prefetch(cells.cast(I8) + (_AHEAD + line), level=1)
            values = [(each + column).load(lanes) for each in sources]
            for rank, sums in zip(own_ranks, totals, strict=True):
                weight = _load(cells + rank * lanes, lanes)
                for value, total in zip(values, sums, strict=True):
                    total.set(code.multiply_add(weight, value, total.get()))
        for rank, sums in zip(own_ranks, totals, strict=True):
            for row, total in zip(own_rows, sums, strict=True):
                target[row * target_stride + rank] = total.get().sum() * layer.scale


def expand(
    code: Code,
    format: WeightFormat,
    *,
    layer: LoraLayer,
    ranks: Int,
    panel: Int,
    source: F32Ptr,
    source_stride: Int,
    rows: Int,
    sums: F32Ptr,
) -> None:
    """Compute sums = (sums + source @ B.T) * dora_scales for one panel, and prefetch the next panel of B."""
    width = panel_width(code.target)
    cells = _typed(layer.b, format) + panel * ranks * width
    for first in code.range(0, rows, _TILE):
        own_rows = _clamped(first, _TILE, rows)
        sources = [source + row * source_stride for row in own_rows]
        totals = [Variable(code.floats(0, width)) for _ in own_rows]
        for rank in code.range(0, ranks):
            for line in range(0, width * format.bits // 8, 64):
                code.prefetch((cells + (ranks + rank) * width).cast(I8) + line)
            weight = _load(cells + rank * width, width)
            for each, total in zip(sources, totals, strict=True):
                total.set(code.multiply_add(weight, each[rank], total.get()))
        results = [(sums + row * width).load(width) + total.get() for row, total in zip(own_rows, totals, strict=True)]
        for row, result in zip(own_rows, results, strict=True):
            sums[row * width] = result
    with code.when(layer.dora_scales.is_set()):
        scales = layer.dora_scales + panel * width
        code.prefetch(scales + 2 * width)
        for offset in code.range(0, rows * width, width):
            sums[offset] = (sums + offset).load(width) * scales.load(width)


def _splits(lora: LoraBatch) -> Value:
    return lora.max_rank.ceil_div(RANK_BLOCK).at_most(_MAX_SPLITS)


def _shrunk(lora: LoraBatch, row: Value, place: Value) -> Pointer:
    return lora.shrunk + (row * MAX_PLACES + place) * lora.max_rank


def _clamped(first: Value, count: int, stop: Value) -> list[Value]:
    """Return `count` indices from `first`, clamped below `stop`. A short tile thus repeats its last row or rank."""
    return [(first + index).at_most(stop - 1) for index in range(count)]


def _typed(cells: Pointer, format: WeightFormat) -> Pointer:
    return cells.cast({BFLOAT16: I16, FLOAT16: F16}.get(format, F32))


def _load(cells: Pointer, width: int) -> Value:
    stored = cells.load(width)
    return (stored.to(I32) << 16).bitcast(F32) if cells.element == I16 else stored.to(F32)
