"""From a checkpoint's rows to panels, at load."""

from collections.abc import Callable
from functools import cache

from handrail.runners.fused.formats import HALVES, TIGHT, Format
from handrail.runners.fused.jit import F32, I16, I32, I64, Code, Module, Target, Value
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.quantise import quantise
from handrail.runners.fused.kernels.records import Fields, Packing, Panels
from handrail.runners.fused.kernels.tiles import panel_width


@cache
def compile_packing(target: Target, stored: Format, format: Format) -> Callable[[int, int, int, int], None]:
    module = Module(target)
    function = module.define(_pack, stored, format)
    return module.compile().function(function)


def _pack(code: Code, stored: Format, format: Format, record: Value, scratch: Value, first: Value, stop: Value) -> None:
    """Panels `first` to `stop`. `scratch` has room for one whole panel as `stored`."""
    job = Fields(Packing, record)
    matrix, width = Fields(Panels, job.matrix), panel_width(code.target)
    cell = I16 if stored.cell_bytes == 2 else I32
    cells = matrix.steps * (format.step_depth // stored.cell_weights)  # of the source, in a half

    for panel in code.range(first, stop):

        def target(half: Value, panel: Value = panel) -> Value:
            return matrix.data + (half * matrix.panels + panel) * matrix.panel_bytes

        def turned(half: Value) -> Value:
            return target(half) if format is stored else scratch + half * cells * (width * stored.cell_bytes)

        row_bytes, count = job.row_bytes, cells
        for half in code.range(0, HALVES):
            rows, turned_cells = job.rows + panel * width * row_bytes, turned(half).pointer(cell)
            for band in code.range(0, width, 8):  # few rows at once, as they may share cache sets
                sources = [(rows + (band + row) * row_bytes).pointer(cell) + half * count for row in range(8)]
                for index in code.range(0, count):
                    for row, source in enumerate(sources):
                        turned_cells[index * width + band + row] = source[index]
            if format.group:
                moments = job.moments.pointer() + half * matrix.steps * (2 * format.group)
                quantise(code, stored, format, turned(half), target(half), matrix.steps, moments)
        if format is TIGHT:
            _tighten(code, job, panel, scratch)


def _tighten(code: Code, job: Fields, panel: Value, scratch: Value) -> None:
    matrix, width, pairs = Fields(Panels, job.matrix), panel_width(code.target), scratch.pointer(I32)
    steps = matrix.steps
    top, unreachable = tight.top_exponents(code, pairs, steps * (HALVES * 4), width)
    matrix.scales.pointer()[panel * width] = (top << 23).bits_as(F32)
    entries = job.exceptions.pointer(I32) + panel * job.capacity * 3
    log = tight.ExceptionLog(code, width, entries, job.capacity, job.inputs)
    for half in code.range(0, HALVES):
        target = (matrix.data + (half * matrix.panels + panel) * matrix.panel_bytes).pointer(I32)
        for step in code.range(0, steps):
            cell = half * steps + step
            tight.write_cell(code, pairs + cell * (4 * width), top, cell * 8, target + step * (3 * width), log)
    job.counts.pointer(I64)[panel] = unreachable.any().select(job.capacity + 1, log.count.get())
