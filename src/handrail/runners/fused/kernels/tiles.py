"""The inner loop of every product: a few rows times one panel, with all of the sums in registers."""

from collections.abc import Iterator, Sequence

from handrail.runners.fused.formats import BFLOAT16, FLOAT16, HALVES, TIGHT, Format
from handrail.runners.fused.jit import F16, F32, I8, I16, I32, BytePtr, Code, F32Ptr, Int, Pointer, Value, Variable
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.machine import Target

_VECTORS = 2  # in a panel's width


def panel_width(target: Target) -> int:
    return _VECTORS * target.lanes


def tile_rows(target: Target) -> int:
    """The sums take three quarters of the registers; the rest hold weights and inputs."""
    return target.registers * 3 // 4 // _VECTORS


def cell_weights(code: Code, format: Format, cells: Pointer) -> Iterator[list[Value]]:
    """For each input that one row of cells covers, a panel's width of float32 weights."""
    lanes = code.target.lanes

    def vectors(element: object) -> list[Pointer]:
        return [cells.cast(element) + lanes * vector for vector in range(_VECTORS)]

    if format is TIGHT:
        for words in zip(*(tight.read_pairs(at, _VECTORS * lanes, lanes) for at in vectors(I32)), strict=True):
            yield [tight.widen(word << 16) for word in words]
            yield [tight.widen(word) for word in words]
    elif format.group:
        # An integer weight is its field together with all lower fields as a fraction, so one shift extracts it.
        loaded = [at.load(lanes) for at in vectors(I32)]
        for shift in reversed(range(0, 32, format.bits)):
            yield [(word << shift).to(F32) for word in loaded]
    elif format is BFLOAT16:
        loaded = [at.load(lanes) for at in vectors(I32)]
        yield [(word << 16).bits_as(F32) for word in loaded]
        yield [(word & -65536).bits_as(F32) for word in loaded]
    else:
        yield [at.load(lanes).to(F32) for at in vectors(F16 if format is FLOAT16 else F32)]


def multiply_tile(
    code: Code,
    format: Format,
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
    """sums[half, rows, width] = source[rows, that half of the inputs] @ that half's panel.

    One or two rows take both halves at once: two streams keep memory busier than one, and two sums hide each other's
    latency. Each row of cells prefetches from `ahead`, which then moves on by `pace` bytes.
    """
    half_sums = tile_rows(code.target) * panel_width(code.target)

    def stream(half: Value) -> _Stream:
        inputs = source + half * slices * format.slice_depth
        own, fetched = cells + half * half_bytes, ahead + half * ahead_half_bytes
        return _Stream(code, format, rows, own, fetched, inputs, sums + half * half_sums)

    if rows <= 2:
        _multiply(code, format, [stream(code.integer(half)) for half in range(HALVES)], stride, slices, pace)
    else:
        for half in code.range(0, HALVES):
            _multiply(code, format, [stream(half)], stride, slices, pace)


class _Stream:
    """A pass along one half of a panel."""

    def __init__(
        self, code: Code, format: Format, rows: int, cells: Pointer, ahead: Pointer, inputs: Pointer, sums: Pointer
    ) -> None:
        self.code, self.format, self.lanes, self.width = code, format, code.target.lanes, panel_width(code.target)
        self.cells, self.fetched, self.inputs = (Variable(pointer.address) for pointer in (cells, ahead, inputs))
        self.places = [sums + index * self.lanes for index in range(rows * _VECTORS)]
        self.totals = [Variable(code.floats(0, self.lanes)) for _ in self.places]

    def multiply_cells(self, stride: int, pace: Value) -> None:
        code, row_bytes = self.code, self.width * self.format.cell_bytes
        for line in range(0, row_bytes, 64):
            code.prefetch(self.fetched.get().pointer(I8) + line, level=1)
        for depth, weights in enumerate(cell_weights(code, self.format, self.cells.get().pointer(I8))):
            for row in range(len(self.totals) // _VECTORS):
                value = self.inputs.get().pointer()[row * stride + depth].spread(self.lanes)
                for weight, total in zip(weights, self.totals[row * _VECTORS :], strict=False):
                    total.set(code.multiply_add(weight, value, total.get()))
        self.inputs.set(self.inputs.get() + 4 * self.format.cell_weights)
        self.cells.set(self.cells.get() + row_bytes)
        self.fetched.set(self.fetched.get() + pace)

    def store(self) -> None:
        for place, total in zip(self.places, self.totals, strict=True):
            place[0] = total.get()

    def open_group(self, pace: Value) -> Pointer:
        """Moves past the group's scales, and returns where they are."""
        scales = self.cells.get().pointer(I16)
        self.code.prefetch(self.fetched.get().pointer(I8), level=1)
        self.cells.set(self.cells.get() + 2 * self.width)
        self.fetched.set(self.fetched.get() + pace // 2)
        for total in self.totals:
            total.set(0.0)
        return scales

    def close_group(self, stored: Pointer) -> None:
        scales = [((stored + v * self.lanes).load(self.lanes).to(I32) << 16).bits_as(F32) for v in range(_VECTORS)]
        for index, (place, total) in enumerate(zip(self.places, self.totals, strict=True)):
            place[0] = self.code.multiply_add(total.get(), scales[index % _VECTORS], place.load(self.lanes))


def _multiply(code: Code, format: Format, streams: Sequence[_Stream], stride: int, slices: Value, pace: Value) -> None:
    if not format.group:
        for _ in code.range(0, slices):
            for stream in streams:
                stream.multiply_cells(stride, pace)
    for stream in streams:
        stream.store()
    if format.group:
        for _ in code.range(0, slices):
            scales = [stream.open_group(pace) for stream in streams]
            for _ in code.range(0, format.group // format.cell_weights):
                for stream in streams:
                    stream.multiply_cells(stride, pace)
            for stream, stored in zip(streams, scales, strict=True):
                stream.close_group(stored)
