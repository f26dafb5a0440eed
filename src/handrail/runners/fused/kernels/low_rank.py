"""The product with LoRA's A matrices. They have too few outputs to fill panels, or to share them among threads.

So here a vector runs along the inputs. A is stored as [group of ranks, vector of inputs, rank, lane], in float32.
"""

from handrail.runners.fused.jit import Code, Value, Variable
from handrail.runners.fused.kernels.arithmetic import across
from handrail.runners.fused.kernels.records import Fields, Op, Step, rows_of
from handrail.runners.fused.shape import Shape

GROUP = 4  # ranks in a task
_TILE = 3  # rows; with GROUP, the sums fit the registers of every target
_BLOCK = 48  # rows in a task
_AHEAD = 3072  # bytes


def lower_tasks(op: Fields, rows: Value) -> Value:
    return op.groups * rows.ceil_div(_BLOCK)


def lower(code: Code, shape: Shape, record: Value, step_record: Value, task: Value) -> None:
    """target[rows, ranks] = source @ A.T, for one block of rows and one group of ranks."""
    op, step, lanes = Fields(Op, record), Fields(Step, step_record), code.target.lanes
    group, start = task % op.groups, task // op.groups * _BLOCK
    stop = rows_of(op, step).at_most(start + _BLOCK)
    weights = op.weights.pointer() + group * op.depth * GROUP
    for first in code.range(start, stop, _TILE):
        # A short tile repeats its last row, and stores the same sums again.
        rows = [(first + index).at_most(stop - 1) * shape.row_stride for index in range(_TILE)]
        sources = [op.source.pointer() + row for row in rows]
        totals = [[Variable(code.floats(0, lanes)) for _ in rows] for _ in range(GROUP)]
        for offset in code.range(0, op.depth, lanes):
            cells = weights + offset * GROUP
            for line in range(0, 4 * GROUP * lanes, 64):
                code.prefetch(cells.address + (_AHEAD + line), level=1)
            inputs = [(source + offset).load(lanes) for source in sources]
            for rank, sums in enumerate(totals):
                weight = (cells + rank * lanes).load(lanes)
                for value, total in zip(inputs, sums, strict=True):
                    total.set(code.multiply_add(weight, value, total.get()))
        for rank, sums in enumerate(totals):
            for row, total in zip(rows, sums, strict=True):
                op.target.pointer()[row + group * GROUP + rank] = across(total.get(), Value.__add__)
