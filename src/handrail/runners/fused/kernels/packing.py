"""From a checkpoint's rows to panels, at load, rounding them to int8 or int4 if that is the format.

A field is read together with the fields below it in its cell, as a fraction (see `cell_weights`). Fields are
therefore chosen from the lowest up, each rounded given the fraction that it will carry. That shifts each weight's grid
by chance, so every scale that is tried is a fresh draw of rounding errors, and the best of several is a real gain.
"""

from collections.abc import Iterator

from handrail.runners.fused.formats import HALVES, TIGHT, Format
from handrail.runners.fused.jit import (
    F32,
    I16,
    I32,
    ROUNDER,
    BytePtr,
    Code,
    F32Ptr,
    I32Ptr,
    I64Ptr,
    Int,
    Pointer,
    Struct,
    Value,
    Variable,
)
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.matmul import Panels
from handrail.runners.fused.kernels.tiles import cell_weights, panel_width

# By bits: how many scales to try, and the range of the largest weight's size over them, in steps of the grid.
_SEARCH = {8: (2, 126.0, 126.8), 4: (16, 6.9, 8.9)}
# Below 1, as later groups can still cancel what this one leaves.
_DRIFT_WEIGHT = 0.25


class Packing(Struct):
    """A matrix to fill from a tensor."""

    matrix: Panels
    rows: BytePtr  # the tensor's, padded to whole panels and slices
    row_bytes: Int
    inputs: Int
    moments: F32Ptr  # each input's variance and mean, which guide rounding
    # For TIGHT:
    exceptions: I32Ptr  # `capacity` entries for each panel
    capacity: Int
    counts: I64Ptr  # each panel's exceptions; above `capacity` if the format cannot hold the panel


def pack(code: Code, stored: Format, format: Format, *, job: Packing, scratch: BytePtr, first: Int, stop: Int) -> None:
    """Panels `first` to `stop`. `scratch` has room for one whole panel as `stored`."""
    matrix, width, row_bytes = job.matrix, panel_width(code.target), job.row_bytes
    cell = I16 if stored.cell_bytes == 2 else I32
    cells = matrix.slices * (format.slice_depth // stored.cell_weights)  # of the source, in a half
    for panel in code.range(first, stop):
        for half in code.range(0, HALVES):
            rows, target = job.rows + panel * width * row_bytes, matrix.cells(half, panel)
            transposed = target if format is stored else scratch + half * cells * (width * stored.cell_bytes)
            for band in code.range(0, width, 8):  # few rows at once, as they may share cache sets
                sources = [(rows + (band + row) * row_bytes).cast(cell) + half * cells for row in range(8)]
                for index in code.range(0, cells):
                    for row, source in enumerate(sources):
                        transposed.cast(cell)[index * width + band + row] = source[index]
            if format.group:
                moments = job.moments + half * matrix.slices * (2 * format.group)
                _quantize(code, stored, format, transposed, target, matrix.slices, moments)
        if format is TIGHT:
            _tighten(code, job, panel, scratch.cast(I32))


def _tighten(code: Code, job: Packing, panel: Value, pairs: Pointer) -> None:
    matrix, width = job.matrix, panel_width(code.target)
    slices = matrix.slices
    top, unreachable = tight.top_exponents(code, pairs, slices * (HALVES * 4), width)
    matrix.scales[panel * width] = (top << 23).bits_as(F32)
    log = tight.ExceptionLog(code, width, job.exceptions + panel * job.capacity * 3, job.capacity, job.inputs)
    for half in code.range(0, HALVES):
        target = matrix.cells(half, panel).cast(I32)
        for index in code.range(0, slices):
            cell = half * slices + index
            tight.write_cell(code, pairs + cell * (4 * width), top, cell * 8, target + index * (3 * width), log)
    job.counts[panel] = unreachable.any().select(job.capacity + 1, log.count.get())


def _quantize(
    code: Code, exact: Format, format: Format, source: Pointer, target: Pointer, groups: Value, moments: Pointer
) -> None:
    """One half of a panel."""
    lanes, width = code.target.lanes, panel_width(code.target)
    weights = code.stack(format.group * width)
    drift = Variable(code.floats(0, width))
    source_cells = format.group // exact.cell_weights
    for group in code.range(0, groups):
        for cell in code.range(0, source_cells):
            cells = source + (group * source_cells + cell) * (width * exact.cell_bytes)
            for depth, vectors in enumerate(cell_weights(code, exact, cells)):
                for index, vector in enumerate(vectors):
                    weights[(cell * exact.cell_weights + depth) * width + index * lanes] = vector
        stored = target + group * (width * format.slice_bytes)
        unit = _best_unit(code, format, weights, moments + group * (2 * format.group), drift)
        stored.cast(I16)[0] = (unit.bits_as(I32) >> 16).to(I16)
        for cell, word, _ in _round(code, format, weights, unit):
            (stored + 2 * width).cast(I32)[cell * width] = word


def _best_unit(code: Code, format: Format, weights: Pointer, moments: Pointer, drift: Variable) -> Value:
    """For each output, the bfloat16 worth of 1 in a shifted cell that leaves the least expected error in its sum.

    `drift` is the error that earlier groups make on the mean input. This group may cancel it.
    """
    width = panel_width(code.target)
    largest, poison = Variable(code.floats(1e-20, width)), Variable(code.floats(0, width))
    for depth in code.range(0, format.group):
        weight = (weights + depth * width).load(width)
        largest.set(largest.get().at_least(code.abs(weight)))
        poison.set(poison.get() + weight * 0.0)  # a broken weight must stay NaN, not become a plausible integer
    tries, low, high = _SEARCH[format.bits]
    best, least = Variable(largest.get()), Variable(code.floats(float("inf"), width))
    inherited = drift.get()
    for attempt in code.range(0, tries):
        reach = (attempt.to(F32) * ((high - low) / (tries - 1)) + low) * 2.0 ** (32 - format.bits)
        unit = ((largest.get() / reach).bits_as(I32) & -65536).bits_as(F32)
        noise, bias = Variable(code.floats(0, width)), Variable(inherited)
        for cell, _, misses in _round(code, format, weights, unit):
            for place, miss in enumerate(misses):
                own = moments + (cell * format.cell_weights + place) * 2
                noise.set(code.multiply_add(miss * miss, own[0], noise.get()))
                bias.set(code.multiply_add(miss, own[1], bias.get()))
        error = code.multiply_add(bias.get() * _DRIFT_WEIGHT, bias.get(), noise.get())
        better = error < least.get()
        drift.set(better.select(bias.get(), drift.get()))
        best.set(better.select(unit, best.get()))
        least.set(better.select(error, least.get()))
    return best.get() + poison.get()


def _round(code: Code, format: Format, weights: Pointer, unit: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Loops over the group's cells, giving each one's index, its word and the errors of its weights."""
    width, top, limit = panel_width(code.target), 32 - format.bits, 2.0 ** (format.bits - 1)
    per_level = unit.like(2.0**-top) / unit
    for cell in code.range(0, format.group // format.cell_weights):
        word, misses = code.floats(0, width).bits_as(I32), []
        for depth in range(format.cell_weights):
            weight = (weights + (cell * format.cell_weights + depth) * width).load(width)
            word >>= format.bits
            wanted = code.multiply_add(word.to(F32), -(2.0**-top), weight * per_level)
            word |= (wanted.at_least(-limit).at_most(limit - 1) + ROUNDER).bits_as(I32) << top
            misses.append(word.to(F32) * unit - weight)
        yield cell, word, misses
