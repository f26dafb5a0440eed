"""A linear layer. One task is a block of rows times one panel, with the bias, the adapter and what follows fused in."""

from collections.abc import Sequence

from handrail.runners.fused.formats import BFLOAT16, HALVES, TIGHT, Format
from handrail.runners.fused.jit import I32, I64, Code, Function, Module, Pointer, Value, Variable
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.arithmetic import silu
from handrail.runners.fused.kernels.records import Ending, Fields, Op, Panels
from handrail.runners.fused.kernels.tiles import loosen, panel_width, tile, tile_rows

_SHARED_UNPACKING = 3  # tiles
DEEPEST = 2560  # a deeper product that adds to its target is cut into several, to leave the L2 cache room for rows
_NEAR = 3072  # bytes: how far ahead a lone tile prefetches


def define_matmul(module: Module, formats: Sequence[Format], stride: int, deepest: int) -> Function:
    """`deepest` is the most inputs that a matrix has."""
    formats = [*formats, BFLOAT16] if TIGHT in formats and BFLOAT16 not in formats else formats
    heights = range(1, tile_rows(module.target) + 1)
    tiles = [module.define(tile, format, rows, stride) for format in formats for rows in heights]
    product = module.define(_product, formats, tiles, module.define(loosen), stride)
    return module.define(_matmul, product, stride, deepest)


def matmul_tasks(op: Fields, rows: Value) -> Value:
    return Fields(Panels, op.weights).panels * rows.ceil_div(op.block_rows)


def _matmul(code: Code, product: Function, stride: int, deepest: int, record: Value, rows: Value, task: Value) -> None:
    op = Fields(Op, record)
    lanes, width, most = code.target.lanes, panel_width(code.target), tile_rows(code.target)
    sums, lora_sums = code.stack(HALVES * most * width), code.stack(HALVES * most * width)
    scratch = code.stack((deepest + 16) * width // BFLOAT16.cell_weights)
    panels = Fields(Panels, op.weights).panels
    panel, block, blocks = task % panels, task // panels, rows.ceil_div(op.block_rows)

    # Blocks and tiles are of even height: two tiles of 8 rows run faster than one of 12 and one of 4.
    start = rows * block // blocks
    height = rows * (block + 1) // blocks - start
    count = height.ceil_div(most)
    for index in code.range(0, count):
        first = start + height * index // count
        size = start + height * (index + 1) // count - first
        code.call(product, op.weights, panel, op.source.pointer() + first * stride, size, sums, scratch, index, count)
        with code.when(op.lora_weights > 0):
            source = op.lora_source.pointer() + first * stride
            code.call(product, op.lora_weights, panel, source, size, lora_sums, scratch, index, count)
            for offset in code.range(0, size * width, lanes):
                sums[offset] = (sums + offset).load(lanes) + (lora_sums + offset).load(lanes)
        for row in code.range(0, size):
            target = op.target.pointer() + ((first + row) * op.target_stride + panel * width)
            _finish(code, op, (sums + row * width).load(width), panel * width, target)


def _product(
    code: Code,
    formats: Sequence[Format],
    tiles: Sequence[Function],
    loosener: Function,
    stride: int,
    record: Value,
    panel: Value,
    source: Value,
    rows: Value,
    sums_address: Value,
    scratch: Value,
    index: Value,
    count: Value,
) -> None:
    """sums[rows, width] = source @ panel, for the `index`th of `count` tiles that read this panel."""
    matrix, sums = Fields(Panels, record), sums_address.pointer()
    width, most = panel_width(code.target), tile_rows(code.target)
    data, half_bytes = matrix.data + panel * matrix.panel_bytes, matrix.panels * matrix.panel_bytes
    # Several tiles each fetch their share of the next panel, so memory stays busy while this one is in the cache.
    ahead = data + (count > 1).select(matrix.panel_bytes + matrix.panel_bytes * index // count, _NEAR)
    pace = (matrix.cell_bytes * width).ceil_div(count)
    call = [Variable(value) for value in (matrix.format, data, half_bytes, matrix.steps, pace)]
    if TIGHT in formats:
        # Unpacking costs about as much as two rows do, so many tiles share one unpacked copy. Their sums are the same.
        with code.when(matrix.format.equals(formats.index(TIGHT)) & (count >= _SHARED_UNPACKING)):
            with code.when(index.equals(0)):
                code.call(loosener, data, half_bytes, matrix.steps, scratch)
            ratio = TIGHT.cell_weights // BFLOAT16.cell_weights
            steps = matrix.steps * ratio
            loose = (code.integer(formats.index(BFLOAT16)), scratch, steps * (4 * width), steps, pace.ceil_div(ratio))
            for variable, value in zip(call, loose, strict=True):
                variable.set(value)
    format, *place, pace = (variable.get() for variable in call)
    code.call_one(format * most + rows - 1, tiles, *place, source, sums, ahead, half_bytes, pace)

    scales, scale = matrix.scales.pointer() + panel * width, Variable(code.floats(1, width))
    with code.when(matrix.scales > 0):
        scale.set(scales.load(width))
    for offset in code.range(0, rows * width, width):
        sums[offset] = ((sums + offset).load(width) + (sums + (offset + most * width)).load(width)) * scale.get()
    with code.when(matrix.scales > 0):
        starts = matrix.exception_starts.pointer(I64) + panel
        entries = matrix.exceptions.pointer(I32) + starts[0] * 3
        code.prefetch((scales + width).address, level=1)
        code.prefetch((entries + 32).address, level=1)
        tight.correct(code, entries, starts[1] - starts[0], scales, source.pointer(), stride, rows, sums, width)


def _finish(code: Code, op: Fields, total: Value, column: Value, target: Pointer) -> None:
    result = Variable(total)
    with code.when(op.bias > 0):
        result.set(total + (op.bias.pointer() + column).load(total.width))
    with code.when(op.ending.equals(Ending.ADD.value)):
        result.set(result.get() + target.load(total.width))
    with code.when(op.ending.equals(Ending.SILU.value)):
        result.set(silu(code, result.get()))
    with code.when(op.ending.equals(Ending.MULTIPLY.value)):
        result.set(result.get() * target.load(total.width))
    target[0] = result.get()
