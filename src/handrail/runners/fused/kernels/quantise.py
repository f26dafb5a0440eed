"""Round a packed matrix to int8 or int4.

A field is read together with the fields below it in its cell, as a fraction (see `cell_weights`). Fields are
therefore chosen from the lowest up, each rounded given the fraction that it will carry. That shifts each weight's grid
by chance, so every scale that is tried is a fresh draw of rounding errors, and the best of several is a real gain.
"""

from collections.abc import Iterator

from handrail.runners.fused.formats import Format
from handrail.runners.fused.jit import F32, I16, I32, Code, Pointer, Value, Variable
from handrail.runners.fused.kernels.arithmetic import ROUNDER
from handrail.runners.fused.kernels.tiles import cell_weights, panel_width

# By bits: how many scales to try, and the range of the largest weight's size over them, in steps of the grid.
_SEARCH = {8: (2, 126.0, 126.8), 4: (16, 6.9, 8.9)}
# Below 1, as later groups can still cancel what this one leaves.
_DRIFT_WEIGHT = 0.25


def quantise(
    code: Code, exact: Format, format: Format, source: Value, target: Value, steps: Value, moments: Pointer
) -> None:
    """One panel, `steps` groups deep. `moments` has each input's variance and mean."""
    lanes, width = code.target.lanes, panel_width(code.target)
    weights = code.stack(format.group * width)
    drift = Variable(code.floats(0, width))
    source_cells = format.group // exact.cell_weights
    for step in code.range(0, steps):
        for cell in code.range(0, source_cells):
            cells = source + (step * source_cells + cell) * (width * exact.cell_bytes)
            for depth, vectors in enumerate(cell_weights(code, exact, cells)):
                for index, vector in enumerate(vectors):
                    weights[(cell * exact.cell_weights + depth) * width + index * lanes] = vector
        stored = target + step * (width * format.step_bytes)
        unit = _best_unit(code, format, weights, moments + step * (2 * format.group), drift)
        stored.pointer(I16)[0] = (unit.bits_as(I32) >> 16).to(I16)
        for cell, word, _ in _round(code, format, weights, unit):
            (stored + 2 * width).pointer(I32)[cell * width] = word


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
    per_step = unit.like(2.0**-top) / unit
    for cell in code.range(0, format.group // format.cell_weights):
        word, misses = code.floats(0, width).bits_as(I32), []
        for depth in range(format.cell_weights):
            weight = (weights + (cell * format.cell_weights + depth) * width).load(width)
            word >>= format.bits
            wanted = code.multiply_add(word.to(F32), -(2.0**-top), weight * per_step)
            word |= (wanted.at_least(-limit).at_most(limit - 1) + ROUNDER).bits_as(I32) << top
            misses.append(word.to(F32) * unit - weight)
        yield cell, word, misses
