"""The kernel that repacks a checkpoint's rows into panels at load, rounding them if the format is int8 or int4.

Each lane works on one output. A group's scale has a sign, so that its largest weight can take int4's extra level, -8.
"""

from handrail.runners.fused.formats import GROUP, HALVES, INT4, TIGHT, WeightFormat
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.matmul import Panels
from handrail.runners.fused.kernels.tiles import cell_weights, panel_width
from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, I32Ptr, I64Ptr, Int, Struct
from handrail.runners.fused.language.code import ROUNDER, Code, Variable
from handrail.runners.fused.language.values import F32, I16, I32, Pointer, Value

# Each int4 scale that is tried maps a group's largest weight to a level in this range.
_REACH = (-6.6, -9.0)
# How much the error on the mean input counts in choosing a scale. It is below 1, as later groups can still cancel it.
_DRIFT_WEIGHT = 0.25
_PLUS_EIGHT = 0x88888888 - 2**32  # flipping its sign bit adds 8 to each int4 weight of a word


class Packing(Struct):
    """The arguments of `pack` that are the same for a whole matrix."""

    matrix: Panels
    inputs: Int
    moments: F32Ptr  # each input's variance and mean, which guide rounding to int4
    tries: Int  # how many int4 scales to try for each group
    # For TIGHT:
    exceptions: I32Ptr  # `capacity` entries for each panel
    capacity: Int
    counts: I64Ptr  # each panel's exceptions; above `capacity` if the format cannot hold the panel


def pack(
    code: Code,
    stored: WeightFormat,
    format: WeightFormat,
    *,
    job: Packing,
    rows: BytePtr,
    row_bytes: Int,
    scratch: BytePtr,
    first: Int,
    panels: Int,
) -> None:
    """Pack `rows` into `panels` panels of the matrix, starting at panel `first`.

    `rows` is in the format `stored`, and padded to whole slices. `scratch` has room for one panel in that format.
    """
    matrix, width = job.matrix, panel_width(code.target)
    cell = I16 if stored.cell_bytes == 2 else I32
    cells = matrix.slices * (format.slice_depth // stored.cell_weights)  # the source's cells in one half
    for panel in code.range(first, first + panels):
        for half in code.range(0, HALVES):
            own, target = rows + (panel - first) * width * row_bytes, matrix.cells(half, panel)
            transposed = target if format is stored else scratch + half * cells * (width * stored.cell_bytes)
            for band in code.range(0, width, 8):  # few rows at once, as they may share cache sets
                sources = [(own + (band + row) * row_bytes).cast(cell) + half * cells for row in range(8)]
                for index in code.range(0, cells):
                    for row, source in enumerate(sources):
                        transposed.cast(cell)[index * width + band + row] = source[index]
            if format.group:
                _quantize(code, stored, format, transposed, target, job, half)
        if format is TIGHT:
            _tighten(code, job, panel, scratch.cast(I32))


def _tighten(code: Code, job: Packing, panel: Value, pairs: Pointer) -> None:
    matrix, width = job.matrix, panel_width(code.target)
    slices = matrix.slices
    top, unreachable = tight.top_exponents(code, pairs, slices * (HALVES * 4), width)
    matrix.scales[panel * width] = (top << 23).bitcast(F32)
    log = tight.ExceptionLog(code, width, job.exceptions + panel * job.capacity * 3, job.capacity, job.inputs)
    for half in code.range(0, HALVES):
        target = matrix.cells(half, panel).cast(I32)
        for index in code.range(0, slices):
            cell = half * slices + index
            tight.write_cell(code, pairs + cell * (4 * width), top, cell * 8, target + index * (3 * width), log)
    job.counts[panel] = unreachable.any().select(job.capacity + 1, log.count.get())


def _quantize(
    code: Code, exact: WeightFormat, format: WeightFormat, source: Pointer, target: Pointer, job: Packing, half: Value
) -> None:
    """Round one half of a panel from the float format `exact` to int8 or int4."""
    lanes, width = code.target.lanes, panel_width(code.target)
    weights, groups = code.stack(GROUP * width), job.matrix.slices
    drift = Variable(code.floats(0, width))  # the error that the groups so far make on the mean input
    source_cells = GROUP // exact.cell_weights
    for group in code.range(0, groups):
        for cell in code.range(0, source_cells):
            cells = source + (group * source_cells + cell) * (width * exact.cell_bytes)
            for depth, vectors in enumerate(cell_weights(code, exact, cells)):
                for index, vector in enumerate(vectors):
                    weights[(cell * exact.cell_weights + depth) * width + index * lanes] = vector
        if format.hadamard:
            _inverse_hadamard(code, weights)
        highest, lowest, poison = (Variable(code.floats(0, width)) for _ in range(3))
        for offset in code.range(0, GROUP * width, width):
            weight = (weights + offset).load(width)
            highest.set(highest.get().at_least(weight))
            lowest.set(lowest.get().at_most(weight))
            poison.set(code.multiply_add(weight, 0.0, poison.get()))  # a NaN must not become a plausible integer
        peak = (highest.get() + lowest.get() < 0.0).select(lowest.get().at_most(-1e-20), highest.get().at_least(1e-20))
        own = job.moments + (half * groups + group) * (2 * GROUP)
        scale = _best_scale(code, weights, peak, own, job.tries, drift) if format is INT4 else peak * (1 / 127)
        # Round the scale to bfloat16. int8's is rounded away from 0, so that the largest weight stays in range.
        bits = (scale.bitcast(I32) + (0x8000 if format is INT4 else 0xFFFF)) & -65536
        stored = target + group * (width * format.slice_bytes)
        stored.cast(I16)[0] = ((bits.bitcast(F32) + poison.get()).bitcast(I32) >> 16).to(I16)
        inverse = peak.like(1.0) / bits.bitcast(F32)
        for cell in code.range(0, GROUP // format.cell_weights):
            word = bits.like(0)
            for depth in range(format.cell_weights):
                weight = (weights + (cell * format.cell_weights + depth) * width).load(width)
                level = _level(format, weight * inverse).bitcast(I32) & (2**format.bits - 1)
                word |= level << (depth % 4 * 8 + depth // 4 * 4)
            (stored + 2 * width).cast(I32)[cell * width] = word ^ _PLUS_EIGHT if format is INT4 else word


def _inverse_hadamard(code: Code, weights: Pointer) -> None:
    """Apply the inverse of the activations' Hadamard transform to one group of each output's weights, in place."""
    lanes, width = code.target.lanes, panel_width(code.target)
    # In two passes, so that the values of each fit in registers.
    for size, apart, starts, factor in ((8, 1, range(0, GROUP, 8), 1.0), (4, 8, range(8), 1 / GROUP)):
        for first in code.range(0, starts.stop * width, starts.step * width):
            for column in code.range(0, width, lanes):
                places = [weights + (first + column) + index * apart * width for index in range(size)]
                values = [place.load(lanes) for place in places]
                for _ in range(size.bit_length() - 1):
                    pairs = list(zip(values[::2], values[1::2], strict=True))
                    values = [a + b for a, b in pairs] + [a - b for a, b in pairs]
                for place, value in zip(places, values, strict=True):
                    place[0] = value * factor


def _level(format: WeightFormat, wanted: Value) -> Value:
    """Round `wanted` to the nearest integer that `format` holds, and return that plus `ROUNDER`."""
    return (wanted.at_least(-8.0).at_most(7.0) if format is INT4 else wanted) + ROUNDER


def _best_scale(code: Code, weights: Pointer, peak: Value, moments: Pointer, tries: Value, drift: Variable) -> Value:
    """Return each output's int4 scale for one group: the one that leaves the least expected error in the output.

    The scale may cancel some of `drift`, the earlier groups' error on the mean input, which is then updated. Each try
    rounds the weights on one grid. Given those integers, the error is a parabola in the scale, and the try is judged at
    its minimum.
    """
    width = panel_width(code.target)
    wanted = Variable(drift.get() * -1.0)  # what this group should add on the mean input
    for depth in code.range(0, GROUP):
        wanted.set(code.multiply_add((weights + depth * width).load(width), moments[depth * 2 + 1], wanted.get()))
    best, most = Variable(peak * -(1 / 8)), Variable(code.floats(0, width))
    for attempt in code.range(0, tries):
        inverse = peak.like((attempt.to(F32) + 0.5) / tries.to(F32) * (_REACH[1] - _REACH[0]) + _REACH[0]) / peak
        squares, products, mean = (Variable(code.floats(0, width)) for _ in range(3))
        for depth in code.range(0, GROUP):
            weight = (weights + depth * width).load(width)
            level = _level(INT4, weight * inverse) - ROUNDER
            weighted = level * moments[depth * 2]
            squares.set(code.multiply_add(weighted, level, squares.get()))
            products.set(code.multiply_add(weighted, weight, products.get()))
            mean.set(code.multiply_add(level, moments[depth * 2 + 1], mean.get()))
        square = code.multiply_add(mean.get() * _DRIFT_WEIGHT, mean.get(), squares.get())
        product = code.multiply_add(mean.get() * _DRIFT_WEIGHT, wanted.get(), products.get())
        scale = product / square
        better = scale * product > most.get()
        best.set(better.select(scale, best.get()))
        most.set(better.select(scale * product, most.get()))
        drift.set(better.select(scale * mean.get() - wanted.get(), drift.get()))
    return best.get()
