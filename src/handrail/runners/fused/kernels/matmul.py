"""Linear layers: the product with a packed matrix."""

from dataclasses import dataclass
from enum import IntEnum

from handrail.runners.fused.formats import BFLOAT16, GROUP, HALVES, TIGHT, WeightFormat, decoded_format
from handrail.runners.fused.kernels import ForwardBatch, Kernel, Routing, coded, tight
from handrail.runners.fused.kernels.activations import gelu, silu
from handrail.runners.fused.kernels.integer import GROUP_WORDS
from handrail.runners.fused.kernels.lora import LoraExpand
from handrail.runners.fused.kernels.tiles import multiply_tile, panel_width, tile_rows, two_stream_rows
from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, Float, I32Ptr, I64Ptr, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import I8, I32, Pointer, Value
from handrail.runners.fused.machine import Target

_SHARED_UNPACKING = 3  # with this many tiles or more, a TIGHT panel is unpacked once for all of them
# How many bytes ahead a lone stream of weights is prefetched, and each of two. Vectors of 16 lanes take twice as many.
_NEAR, _NEARER = 3072, 1024
_ONE_STREAM = 4096  # the same, where `Target.prefers_one_stream`
_L2_SHARE = 400_000  # bytes of a product's input that stay in the L2 cache while panels stream through it


def task_rows(target: Target, format: WeightFormat, inputs: int) -> int:
    """Return the most rows that one task multiplies, chosen so that their inputs stay in the L2 cache."""
    tile, words = tile_rows(target, format), inputs * GROUP_WORDS / GROUP if format.group else inputs
    return max(24, int(_L2_SHARE / (4 * words)) // tile * tile)


class Panels(Struct):
    """A packed weight matrix as a kernel reads it. `formats` describes the layout."""

    data: BytePtr
    panels: Int
    inputs: Int
    slices: Int
    panel_stride: Int  # the bytes from one panel to the next, and from a panel's first half to its second
    half_stride: Int
    # For TIGHT:
    scales: F32Ptr
    exceptions: I32Ptr
    exception_starts: I64Ptr

    def cells(self, half: Value, panel: Value) -> Pointer:
        return self.data + (half * self.half_stride + panel * self.panel_stride)


class Epilogue(IntEnum):
    """What a `Matmul` does with its result: store it, activate and store it, or add or multiply it into the target."""

    STORE = 0
    ADD = 1
    SILU = 2
    MULTIPLY = 3
    GELU = 4


@dataclass(frozen=True)
class Matmul(Kernel):
    """A linear layer: target = epilogue((adapted(source @ weight.T) + bias) * multiplier).

    One task multiplies a band of rows by one panel, a tile of rows at a time. If the rows are routed, each band
    takes its own expert's weights.
    """

    format: WeightFormat
    stride: int  # of the sources' rows
    max_inputs: int

    class Args(Struct):
        source: F32Ptr  # for int8 and int4, the output of `QuantizeRows`
        weight: Panels  # one for each expert
        bias: F32Ptr  # whole panels for each expert, or None
        routing: Routing  # None unless the rows are routed
        lora: LoraExpand
        multiplier: Float
        epilogue: Int
        target: F32Ptr
        target_stride: Int
        task_rows: Int

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        bands = Variable(rows.ceil_div(args.task_rows))
        with code.when(args.routing.is_set()):
            bands.set(batch.num_bands[args.routing.mixture])
        return args.weight.panels * bands.get()

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        width, most = panel_width(code.target), tile_rows(code.target)
        sums = code.stack(HALVES * most * width)
        unpacked = decoded_format(self.format) if self.format.coding else BFLOAT16
        scratch = code.stack(HALVES * unpacked.slices(self.max_inputs + 16) * unpacked.slice_bytes * width // 4, I32)
        panels = args.weight.panels
        panel, band, bands = task % panels, task // panels, rows.ceil_div(args.task_rows)

        # Rows are divided evenly among bands and tiles: two tiles of 8 rows run faster than one of 12 and one of 4.
        values = (rows * band // bands, rows * (band + 1) // bands, code.integer(0), code.integer(0))
        variables = [Variable(value) for value in values]
        with code.when(args.routing.is_set()):
            own = args.routing.bands[band]
            for variable, value in zip(variables, (own.start, own.stop, own.expert, own.first_group), strict=True):
                variable.set(value)
        start, stop, expert, first_group = (variable.get() for variable in variables)
        height = stop - start
        tiles = height.ceil_div(tile_rows(code.target, self.format))
        for tile in code.range(0, tiles):
            first = start + height * tile // tiles
            size = start + height * (tile + 1) // tiles - first
            for row in code.range(first, first + size):  # so that the epilogue need not wait for its target
                for line in range(0, width, 16):
                    code.prefetch(args.target + (row * args.target_stride + panel * width + line), level=1)
            code.call(
                _product,
                self.format,
                self.stride,
                source=args.source + first * self.stride,
                rows=size,
                matrix=args.weight[expert],
                panel=panel,
                sums=sums,
                tile=tile,
                tiles=tiles,
                scratch=scratch,
            )
            with code.when(batch.lora.is_set()):
                args.lora.apply(code, batch, first_group, first, size, panel, sums)
            for row in code.range(0, size):
                target = args.target + ((first + row) * args.target_stride + panel * width)
                _epilogue(code, args, (sums + row * width).load(width), (expert * panels + panel) * width, target)


def _epilogue(code: Code, args: Matmul.Args, total: Value, column: Value, target: Pointer) -> None:
    result = Variable(total)
    with code.when(args.bias.is_set()):
        result.set(result.get() + (args.bias + column).load(total.width))
    result.set(result.get() * args.multiplier)
    with code.when(args.epilogue.equals(Epilogue.ADD.value)):
        result.set(result.get() + target.load(total.width))
    with code.when(args.epilogue.equals(Epilogue.SILU.value)):
        result.set(silu(code, result.get()))
    with code.when(args.epilogue.equals(Epilogue.GELU.value)):
        result.set(gelu(code, result.get()))
    with code.when(args.epilogue.equals(Epilogue.MULTIPLY.value)):
        result.set(result.get() * target.load(total.width))
    target[0] = result.get()


def _product(
    code: Code,
    format: WeightFormat,
    stride: int,
    *,
    source: F32Ptr,
    rows: Int,
    matrix: Panels,
    panel: Int,
    sums: F32Ptr,
    tile: Int,
    tiles: Int,
    scratch: I32Ptr,
) -> None:
    """Multiply one tile of input rows by one panel, which is a strip of the weight's outputs, into `sums`.

    The task's rows are split into `tiles` groups that use the same panel in turn, and this is number `tile`.
    """
    width, most = panel_width(code.target), tile_rows(code.target)
    cells, half_bytes = matrix.data + panel * matrix.panel_stride, matrix.half_stride
    # Several tiles each fetch their share of the next panel, so memory stays busy while this one is in the cache.
    if code.target.prefers_one_stream:
        near = code.integer(_ONE_STREAM)
    else:
        is_lone = rows > two_stream_rows(code.target)
        near = is_lone.select(code.integer(_NEAR), _NEARER) * max(1, code.target.lanes // 8)
    share = matrix.slices * (format.slice_bytes * width) * tile // tiles
    ahead = cells + (tiles > 1).select(matrix.panel_stride + share, near)
    pace = code.integer(format.slice_bytes * width).ceil_div(tiles)

    def multiply(read_as: WeightFormat, first_half: Pointer, distance: Value, slices: Value, pace: Value) -> None:
        least = 1 if read_as is format else most // 2  # only several tiles share an unpacked panel, and none is small
        for height in code.switch(rows, range(least, tile_rows(code.target, format) + 1)):
            code.call(
                coded.multiply_tile if format.coding else multiply_tile,
                read_as,
                height,
                stride,
                cells=first_half,
                half_bytes=distance,
                slices=slices,
                source=source,
                sums=sums,
                ahead=ahead,
                ahead_half_bytes=half_bytes,
                pace=pace,
            )

    if format.coding:
        groups, decoded = matrix.inputs // format.slice_depth, decoded_format(format)
        with code.when(tiles.equals(1)):
            multiply(format, cells, half_bytes, groups, pace)
        with code.when(tiles > 1):
            with code.when(tile.equals(0)):
                target = scratch.cast(I8)
                code.call(coded.decode, format, cells=cells, half_bytes=half_bytes, slices=groups, target=target)
            multiply(decoded, scratch.cast(I8), matrix.slices * (decoded.slice_bytes * width), groups, pace)
    elif format is not TIGHT:
        multiply(format, cells, half_bytes, matrix.slices, pace)
    if format is not TIGHT:
        for offset in code.range(0, rows * width, width):
            sums[offset] = (sums + offset).load(width) + (sums + (offset + most * width)).load(width)
        return

    with code.when(tiles < _SHARED_UNPACKING):
        multiply(TIGHT, cells, half_bytes, matrix.slices, pace)
    # Unpacking costs about as much as two rows do, so many tiles share one unpacked copy. Their sums are the same.
    with code.when(tiles >= _SHARED_UNPACKING):
        with code.when(tile.equals(0)):
            code.call(tight.unpack, width, cells=cells, half_bytes=half_bytes, slices=matrix.slices, target=scratch)
        ratio = TIGHT.cell_weights // BFLOAT16.cell_weights
        slices = matrix.slices * ratio
        multiply(BFLOAT16, scratch.cast(I8), slices * (BFLOAT16.cell_bytes * width), slices, pace.ceil_div(ratio))
    scales = matrix.scales + panel * width
    scale = scales.load(width)
    for offset in code.range(0, rows * width, width):
        sums[offset] = ((sums + offset).load(width) + (sums + (offset + most * width)).load(width)) * scale
    starts = matrix.exception_starts + panel
    entries = matrix.exceptions + starts[0] * 3
    code.prefetch(scales + width, level=1)
    code.prefetch(entries + 32, level=1)
    tight.correct(code, entries, starts[1] - starts[0], scales, source, stride, rows, sums, width)
