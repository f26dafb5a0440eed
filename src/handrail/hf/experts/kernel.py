"""The grouped product in one launch. It reads only the experts in use, and the host need not know which they are.

Importing this needs Triton.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from handrail.hf.experts.stack import NF4_BLOCK, Routing, Stack
from handrail.hf.tensor_cores import DEPTH_WITHOUT_TENSOR_CORES, has_tensor_cores


def grouped_product(rows: torch.Tensor, stack: Stack, routing: Routing) -> torch.Tensor:
    """Multiply each of the sorted rows by its own expert's matrix. The stack's tensors must be contiguous."""
    count, columns, row_length = stack.weights.shape
    outputs = rows.new_empty((len(rows), columns))
    if len(rows) <= count:  # few experts then have a second row
        tile_rows, tile_columns, tile_depth = 1, 8, 512
    else:
        tile_rows, tile_columns = 16 if len(rows) <= 16 * count else 64, 64
        tile_depth = NF4_BLOCK if has_tensor_cores(rows.device, rows.dtype) else DEPTH_WITHOUT_TENSOR_CORES
    tiles = min(len(rows), len(rows) // tile_rows + count)  # enough for any routing
    # Triton launches on the current device. A compiled step has only one.
    with torch.cuda.device(rows.device) if rows.is_cuda and not torch.compiler.is_compiling() else nullcontext():
        multiply_experts[tiles, -(-columns // tile_columns)](
            rows.contiguous(), stack.weights, stack.scales, stack.levels, routing.bounds, outputs, count, columns,
            DEPTH=stack.in_features, ROW_LENGTH=row_length, BLOCK=NF4_BLOCK, EXPERTS=triton.next_power_of_2(count),
            TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns, TILE_DEPTH=tile_depth,
            num_warps=4 if tile_rows == 1 else 8, num_stages=2 if rows.dtype == torch.float32 else 3,
        )  # fmt: skip
    return outputs


@triton.jit  # type: ignore[untyped-decorator]
def multiply_experts(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    inputs, weights, scales, levels, bounds, outputs, count, columns,
    DEPTH: tl.constexpr, ROW_LENGTH: tl.constexpr, BLOCK: tl.constexpr, EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute some output columns for one tile of one expert's rows. The tiles are numbered expert by expert."""
    every = tl.arange(0, EXPERTS)
    starts = tl.load(bounds + every, mask=every < count, other=0).to(tl.int32)
    stops = tl.load(bounds + every + 1, mask=every < count, other=0).to(tl.int32)
    tiles = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= count:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)
    row = tl.load(bounds + expert) + tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    in_rows, in_columns = (row < tl.load(bounds + expert + 1))[:, None], (column < columns)[:, None]
    line = (expert.to(tl.int64) * columns + column)[:, None]  # a stack may have more than 2**31 weights
    # One row needs no tensor cores. Its lanes are summed at the end.
    if TILE_ROWS == 1:
        sums = tl.zeros([TILE_COLUMNS, TILE_DEPTH], tl.float32)
    else:
        sums = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        lanes = start + tl.arange(0, TILE_DEPTH)[None, :]
        given = tl.load(inputs + row[:, None] * DEPTH + lanes, mask=in_rows & (lanes < DEPTH), other=0.0)
        if levels is None:
            values = tl.load(weights + line * ROW_LENGTH + lanes, mask=in_columns & (lanes < DEPTH), other=0)
        else:
            values = _nf4_tile(weights, scales, levels, line, in_columns, start, ROW_LENGTH, BLOCK, TILE_DEPTH)
        if TILE_ROWS == 1:
            sums += values.to(tl.float32) * given.to(tl.float32)
        else:
            sums += tl.dot(given, tl.trans(values.to(given.dtype)), input_precision="ieee")
    totals = tl.sum(sums, 1)[None, :] if TILE_ROWS == 1 else sums
    if scales is not None and levels is None:
        totals *= tl.trans(tl.load(scales + line, mask=in_columns, other=0.0))
    at_outputs = outputs + row[:, None] * columns + column[None, :]
    tl.store(at_outputs, totals.to(outputs.dtype.element_ty), mask=in_rows & (column < columns)[None, :])


@triton.jit  # type: ignore[untyped-decorator]
def _nf4_tile(  # type: ignore[no-untyped-def]
    weights, scales, levels, line, in_columns, start,
    ROW_LENGTH: tl.constexpr, BLOCK: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Return `TILE_DEPTH` weights in float32, from the input `start` on, for each of the stack's rows in `line`."""
    pairs = start // 2 + tl.arange(0, TILE_DEPTH // 2)[None, :]
    inside = in_columns & (pairs < ROW_LENGTH)
    codes = tl.load(weights + line * ROW_LENGTH + pairs, mask=inside, other=0).to(tl.int32)
    at_scales = scales + line * (2 * ROW_LENGTH // BLOCK) + pairs // (BLOCK // 2)
    scale = tl.load(at_scales, mask=inside, other=0.0).to(tl.float32)
    return tl.interleave(tl.load(levels + (codes >> 4)) * scale, tl.load(levels + (codes & 15)) * scale)
