"""The inner loop of every product: a tile, which is a few rows times one panel with all of the sums in registers."""

from collections.abc import Iterator

from handrail.runners.fused.formats import BFLOAT16, FLOAT16, GROUP, HALVES, INT4, TIGHT, WeightFormat
from handrail.runners.fused.kernels import integer, tight
from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, Int
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import F16, F32, I16, I32, Pointer, Value
from handrail.runners.fused.machine import Target

VECTORS = 2  # vectors in a panel's width


def panel_width(target: Target) -> int:
    return VECTORS * target.lanes


def tile_rows(target: Target, format: WeightFormat | None = None) -> int:
    """Return the most rows in a tile.

    Their sums take three quarters of the registers, or half in integer products, whose operands need more.
    With AVX-512, an integer product has room for its scaled sums too, in three quarters in all.
    """
    if format and format.group:
        return target.registers * 3 // 8 // VECTORS if _holds_scaled_sums(target) else target.registers // 2 // VECTORS
    return target.registers * 3 // 4 // VECTORS


def two_stream_rows(target: Target) -> int:
    """Return the most rows of a tile that takes both halves of a panel at once.

    On most processors two streams keep memory busier than one, and two sums hide each other's latency.
    """
    return 0 if target.prefers_one_stream else 2


def _holds_scaled_sums(target: Target) -> bool:
    return "avx512vnni" in target.features


def cell_weights(
    code: Code, format: WeightFormat, cells: Pointer, column: Value | None = None
) -> Iterator[list[Value]]:
    """Yield the float32 weights for each input that one row of cells covers: a panel's width, or only one `column`."""
    width = panel_width(code.target)
    lanes, starts = (code.target.lanes, range(0, width, code.target.lanes)) if column is None else (1, [column])

    def vectors(element: object) -> list[Pointer]:
        return [cells.cast(element) + start for start in starts]

    if format is TIGHT:
        for words in zip(*(tight.read_pairs(at, width, lanes) for at in vectors(I32)), strict=True):
            yield [tight.widen(word << 16) for word in words]
            yield [tight.widen(word) for word in words]
    elif format is BFLOAT16:
        loaded = [at.load(lanes) for at in vectors(I32)]
        yield [(word << 16).bitcast(F32) for word in loaded]
        yield [(word & -65536).bitcast(F32) for word in loaded]
    else:
        yield [at.load(lanes).to(F32) for at in vectors(F16 if format is FLOAT16 else F32)]


def multiply_tile(
    code: Code,
    format: WeightFormat,
    rows: int,
    stride: int,
    *,
    cells: BytePtr,
    half_bytes: Int,
    slices: Int,
    source: F32Ptr,
    sums: F32Ptr,
    ahead: BytePtr,
    ahead_half_bytes: Int,
    pace: Int,
) -> None:
    """Compute sums[half, rows, width] = source[rows, that half of the inputs] @ that half of the panel.

    Each slice prefetches from `ahead`, which then moves on by `pace` bytes.
    """
    width = panel_width(code.target)
    slice_bytes, slice_words = width * format.slice_bytes, integer.GROUP_WORDS if format.group else format.slice_depth

    def multiply(halves: list[Value]) -> None:
        kind = _IntegerSums if format.group else _FloatSums
        totals = [kind(code, format, rows, stride, sums + half * (tile_rows(code.target) * width)) for half in halves]
        starts = [(cells + half * half_bytes, ahead + half * ahead_half_bytes) for half in halves]
        inputs = [source + half * slices * slice_words for half in halves]
        for index in code.range(0, slices):
            for total, (own, fetched), first in zip(totals, starts, inputs, strict=True):
                for line in range(0, slice_bytes, 64):
                    code.prefetch(fetched + (index * pace + line), level=1)
                total.add(own + index * slice_bytes, first + index * slice_words)
        for total in totals:
            total.store()

    if rows <= two_stream_rows(code.target):
        multiply([code.integer(half) for half in range(HALVES)])
    else:
        for half in code.range(0, HALVES):
            multiply([half])


class _FloatSums:
    """The accumulators of a tile's rows along one half of a panel of float weights."""

    def __init__(self, code: Code, format: WeightFormat, rows: int, stride: int, target: Pointer) -> None:
        self.code, self.format, self.stride, self.target = code, format, stride, target
        self.totals = [[Variable(code.floats(0, code.target.lanes)) for _ in range(VECTORS)] for _ in range(rows)]

    def add(self, cells: Pointer, inputs: Pointer) -> None:
        """Add the products of one slice of weights with its inputs."""
        for depth, weights in enumerate(cell_weights(self.code, self.format, cells)):
            for row, totals in enumerate(self.totals):
                value = inputs[row * self.stride + depth].splat(self.code.target.lanes)
                for weight, total in zip(weights, totals, strict=True):
                    total.set(self.code.multiply_add(weight, value, total.get()))

    def store(self) -> None:
        for index, total in enumerate(total for totals in self.totals for total in totals):
            self.target[index * self.code.target.lanes] = total.get()


class _IntegerSums:
    """The accumulators of a tile's rows along one half of a panel of int8 or int4 weights.

    The registers hold one group's integer sums, so the scaled float sums stay in memory unless there is room for both.
    """

    def __init__(self, code: Code, format: WeightFormat, rows: int, stride: int, target: Pointer) -> None:
        self.code, self.format, self.rows, self.stride, self.target = code, format, rows, stride, target
        self.dot = integer.dot_for(code.target)(code, format)
        self.places = [target + index * code.target.lanes for index in range(rows * VECTORS)]
        zeros = code.floats(0, code.target.lanes)
        self.held = [Variable(zeros) for _ in self.places] if _holds_scaled_sums(code.target) else []
        for place in () if self.held else self.places:
            place[0] = zeros

    def add(self, cells: Pointer, inputs: Pointer) -> None:
        code, dot, lanes, width = self.code, self.dot, self.code.target.lanes, panel_width(self.code.target)
        rows = [inputs.cast(I32) + row * self.stride for row in range(self.rows)]
        starts = [row[integer.START].splat(lanes) if dot.zero else code.lane_numbers(lanes).like(0) for row in rows]
        sums = [[Variable(start) for _ in range(VECTORS)] for start in starts]

        # These count words of four inputs. Unrolling further compiles slowly, and pays only with the sums held.
        at_once = dot.inputs_at_once // 4
        step, per_cell = (
            max(at_once, 2 if self.rows > 1 and not self.held else GROUP // 4),
            self.format.cell_weights // 4,
        )
        words = (cells + 2 * width).cast(I32)
        for first in code.range(0, GROUP // 4, step):
            for offset in range(0, step, at_once):
                own = words + first * (width // per_cell)
                weights = [self._weights(own, offset + word) for word in range(at_once)]
                for row, totals in zip(rows, sums, strict=True):
                    loaded = (row + first + offset).load(at_once)
                    for word, vectors in enumerate(weights):
                        for vector, total in zip(vectors, totals, strict=True):
                            total.set(dot.add(total.get(), vector, loaded.shuffle([word] * lanes)))

        stored = [(cells.cast(I16) + vector * lanes).load(lanes) for vector in range(VECTORS)]
        scales = [(each.to(I32) << 16).bitcast(F32) for each in stored]
        for index, (row, totals) in enumerate(zip(rows, sums, strict=True)):
            own_scale = row.cast(F32)[integer.SCALE].splat(lanes)
            for at, (scale, total) in enumerate(zip(scales, totals, strict=True), index * VECTORS):
                before = self.held[at].get() if self.held else self.places[at].load(lanes)
                after = code.multiply_add(dot.total(total.get()).to(F32), scale * own_scale, before)
                if self.held:
                    self.held[at].set(after)
                else:
                    self.places[at][0] = after

    def store(self) -> None:
        for place, total in zip(self.places, self.held, strict=False):
            place[0] = total.get()

    def _weights(self, cells: Pointer, word: int) -> list[list[Value]]:
        """Return the weights that multiply this word of four inputs, for each vector of a panel's width."""
        lanes, (cell, nibble) = self.code.target.lanes, divmod(word, self.format.cell_weights // 4)
        stored = [(cells + (cell * VECTORS + vector) * lanes).load(lanes) for vector in range(VECTORS)]
        if self.format is INT4:
            stored = [(each >> 4 if nibble else each) & 0x0F0F0F0F for each in stored]
        return [self.dot.weights(each) for each in stored]
