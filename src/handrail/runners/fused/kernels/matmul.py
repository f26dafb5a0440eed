"""A linear layer. One task is a block of rows times one panel, with the bias, the adapter and what follows fused in."""

from collections.abc import Mapping, Sequence

from handrail.runners.fused.formats import FLOAT32, Format
from handrail.runners.fused.jit import Code, Function, Module, Pointer, Value, Variable
from handrail.runners.fused.kernels.arithmetic import silu
from handrail.runners.fused.kernels.records import Ending, Fields, Op
from handrail.runners.fused.kernels.tiles import VECTORS, panel_width, tile, tile_rows


def define_matmul(module: Module, formats: Sequence[Format], stride: int) -> Function:
    heights = range(1, tile_rows(module.target) + 1)
    tiles = {format: [module.define(tile, format, rows, stride) for rows in heights] for format in formats}
    return module.define(_matmul, tiles, stride)


def matmul_tasks(op: Fields, rows: Value) -> Value:
    return op.panels * rows.ceil_div(op.block_rows)


def panel_of(op: Fields, task: Value) -> Value:
    return op.weights + task % op.panels * op.panel_bytes


def _matmul(
    code: Code,
    tiles: Mapping[Format, list[Function]],
    stride: int,
    record: Value,
    rows: Value,
    task: Value,
    ahead: Value,
) -> None:
    """`ahead` is the panel that this thread will probably read next."""
    op = Fields(Op, record)
    lanes, width, most = code.target.lanes, panel_width(code.target), tile_rows(code.target)
    sums = code.stack(most * width)
    column = task % op.panels * width

    # Blocks and tiles are of even height: two tiles of 8 rows run faster than one of 12 and one of 4.
    block, blocks = task // op.panels, rows.ceil_div(op.block_rows)
    start = rows * block // blocks
    height = rows * (block + 1) // blocks - start
    count = height.ceil_div(most)
    cell_bytes = Variable(code.integer(4))
    for index, format in enumerate(tiles):
        cell_bytes.set(op.format.equals(index).select(code.integer(format.cell_bytes), cell_bytes.get()))
    pace = (cell_bytes.get() * width).ceil_div(count)
    every_tile = [function for functions in tiles.values() for function in functions]

    for index in code.range(0, count):
        first = start + height * index // count
        size = start + height * (index + 1) // count - first
        for offset in code.range(0, size * width, lanes):
            sums[offset] = code.floats(0, lanes)
        share = ahead + op.panel_bytes * index // count
        source = op.source.pointer() + first * stride
        code.call_one(op.format * most + size - 1, every_tile, panel_of(op, task), op.steps, source, sums, share, pace)
        if FLOAT32 in tiles:
            with code.when(op.lora_rank > 0):
                panel = op.lora_weights.pointer() + column * op.lora_rank
                following, source = panel + op.lora_rank * width, op.lora_source.pointer() + first * stride
                code.call_one(size - 1, tiles[FLOAT32], panel, op.lora_rank, source, sums, following, 4 * width)
        for row in code.range(0, size):
            target = op.target.pointer() + ((first + row) * op.target_stride + column)
            for offset in range(0, VECTORS * lanes, lanes):
                _finish(code, op, (sums + (row * width + offset)).load(lanes), column + offset, target + offset)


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
