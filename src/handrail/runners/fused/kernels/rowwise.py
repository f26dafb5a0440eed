"""The operations whose task is one token's row."""

from handrail.core.runner import BLOCK_SIZE
from handrail.runners.fused.cache import CacheLayout
from handrail.runners.fused.jit import I64, Code, Pointer, Value, Variable
from handrail.runners.fused.kernels.arithmetic import across
from handrail.runners.fused.kernels.records import Fields, Op, Step
from handrail.runners.fused.shape import Shape


def norm(code: Code, shape: Shape, record: Value, _step: Value, row: Value) -> None:
    op, offset = Fields(Op, record), row * shape.row_stride
    _rms_norm(
        code,
        op.source.pointer() + offset,
        op.weights.pointer(),
        op.target.pointer() + offset,
        shape.hidden,
        shape.epsilon,
    )


def rotate(code: Code, shape: Shape, record: Value, step_record: Value, row: Value) -> None:
    """Apply RoPE to the row's queries and keys, and put its keys and values in the cache."""
    op, step, layout = Fields(Op, record), Fields(Step, step_record), CacheLayout(shape)
    size, half = shape.head_size, shape.head_size // 2
    angles = step.angles.pointer() + row * size

    def turn(head: Pointer, norm_weights: Value) -> None:
        if shape.head_norms:
            _rms_norm(code, head, norm_weights.pointer(), head, size, shape.epsilon)
        for offset, width in code.spans(half, code.target.lanes):
            low, high, cos, sin = ((at + offset).load(width) for at in (head, head + half, angles, angles + half))
            head[offset] = low * cos - high * sin
            head[offset + half] = high * cos + low * sin

    for head in code.range(0, shape.heads):
        turn(op.source.pointer() + (row * shape.row_stride + head * size), op.weights)

    block = op.cache.pointer() + step.row_blocks.pointer(I64)[row] * layout.block_stride
    slot = step.positions.pointer(I64)[row] % BLOCK_SIZE
    for head in code.range(0, shape.kv_heads):
        key, value = (buffer.pointer() + (row * shape.row_stride + head * size) for buffer in (op.keys, op.values))
        page = block + head * layout.page
        turn(key, op.key_weights)
        for dimension in code.range(0, size):
            page[dimension * BLOCK_SIZE + slot] = key[dimension]
        for offset, width in code.spans(size, code.target.lanes):
            page[slot * size + offset + layout.values] = (value + offset).load(width)


def gather(code: Code, shape: Shape, record: Value, step_record: Value, task: Value) -> None:
    """Move the rows that need logits to the top of the source (task 0) or the target (task 1). Indices ascend."""
    op, step = Fields(Op, record), Fields(Step, step_record)
    buffer, lanes = task.equals(0).select(op.source, op.target).pointer(), code.target.lanes
    for row in code.range(0, step.logit_rows):
        old = step.logit_row_indices.pointer(I64)[row]
        with code.when(old > row):
            for offset in code.range(0, max(shape.hidden, shape.heads * shape.head_size), lanes):
                buffer[row * shape.row_stride + offset] = (buffer + (old * shape.row_stride + offset)).load(lanes)


def _rms_norm(code: Code, source: Pointer, weights: Pointer, target: Pointer, size: int, epsilon: float) -> None:
    lanes = code.target.lanes
    squares, tail = Variable(code.floats(0, lanes)), None
    for offset, width in code.spans(size, lanes):
        values = (source + offset).load(width)
        if width == lanes:
            squares.set(code.multiply_add(values, values, squares.get()))
        else:
            tail = across(values * values, Value.__add__)
    total = across(squares.get(), Value.__add__)
    mean = (total if tail is None else total + tail) / float(size)
    scale = mean.like(1.0) / code.sqrt(mean + epsilon)
    for offset, width in code.spans(size, lanes):
        target[offset] = (source + offset).load(width) * scale * (weights + offset).load(width)
