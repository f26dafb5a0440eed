"""The inner loop of every product: a few rows times one panel, with all of the sums in registers."""

from collections.abc import Iterator

from handrail.runners.fused.formats import BFLOAT16, FLOAT16, Format
from handrail.runners.fused.jit import F16, F32, I16, I32, Code, Target, Value, Variable

VECTORS = 2  # in a panel's width


def panel_width(target: Target) -> int:
    return VECTORS * target.lanes


def tile_rows(target: Target) -> int:
    """The sums take three quarters of the registers; the rest hold weights and inputs."""
    return target.registers * 3 // 4 // VECTORS


def cell_weights(code: Code, format: Format, cells: Value) -> Iterator[list[Value]]:
    """For each input that one row of cells covers, a panel's width of float32 weights."""
    lanes = code.target.lanes

    def load(element: object) -> list[Value]:
        return [(cells.pointer(element) + lanes * vector).load(lanes) for vector in range(VECTORS)]

    if format.group:
        # An integer weight is its field together with all lower fields as a fraction, so one shift extracts it.
        words = load(I32)
        for shift in reversed(range(0, 32, format.bits)):
            yield [(word << shift).to(F32) for word in words]
    elif format is BFLOAT16:
        words = load(I32)
        yield [(word << 16).bits_as(F32) for word in words]
        yield [(word & -65536).bits_as(F32) for word in words]
    else:
        yield [vector.to(F32) for vector in load(F16 if format is FLOAT16 else F32)]


def tile(
    code: Code,
    format: Format,
    rows: int,
    stride: int,
    panel: Value,
    steps: Value,
    source: Value,
    sums: Value,
    ahead: Value,
    ahead_pace: Value,
) -> None:
    """sums[rows, width] += source[rows, :] @ panel.

    Each row of cells also prefetches from `ahead`, which then moves on by `ahead_pace` bytes. So memory stays busy
    with the next panel while this one, already in the cache, is multiplied.
    """
    lanes, width = code.target.lanes, panel_width(code.target)
    row_bytes = width * format.cell_bytes
    places = [[sums.pointer() + (row * width + vector * lanes) for vector in range(VECTORS)] for row in range(rows)]
    inputs, cells, fetched = Variable(source), Variable(panel), Variable(ahead)

    def multiply(count: Value | int, totals: list[list[Variable]]) -> None:
        for _ in code.range(0, count):
            for line in range(0, row_bytes, 64):
                code.prefetch(fetched.get() + line)
            for depth, weights in enumerate(cell_weights(code, format, cells.get())):
                for row in range(rows):
                    value = inputs.get().pointer()[row * stride + depth].spread(lanes)
                    for weight, total in zip(weights, totals[row], strict=True):
                        total.set(code.multiply_add(weight, value, total.get()))
            inputs.set(inputs.get() + 4 * format.cell_weights)
            cells.set(cells.get() + row_bytes)
            fetched.set(fetched.get() + ahead_pace)

    if not format.group:
        totals = [[Variable(place.load(lanes)) for place in row] for row in places]
        multiply(steps, totals)
        for row, row_totals in zip(places, totals, strict=True):
            for place, total in zip(row, row_totals, strict=True):
                place[0] = total.get()
        return

    for _ in code.range(0, steps):
        stored_scales = cells.get().pointer(I16)
        cells.set(cells.get() + 2 * width)
        code.prefetch(fetched.get())
        fetched.set(fetched.get() + ahead_pace // 2)
        totals = [[Variable(code.floats(0, lanes)) for _ in row] for row in places]
        multiply(format.group // format.cell_weights, totals)
        scales = [
            ((stored_scales + lanes * vector).load(lanes).to(I32) << 16).bits_as(F32) for vector in range(VECTORS)
        ]
        for row, row_totals in zip(places, totals, strict=True):
            for place, total, scale in zip(row, row_totals, scales, strict=True):
                place[0] = code.multiply_add(total.get(), scale, place.load(lanes))
