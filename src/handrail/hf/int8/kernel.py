"""The product of a few rows with 8-bit weights, which are read once and widened in registers.

Handrail has its own kernel because no library's serves a T4 under the default container's torch 2.5.1 and Triton 3.1.
LLM.int8 waits for the GPU in every layer, which rules out CUDA graphs. GemLite 0.6 needs Triton 3.6, and torchao 0.18's
compiled kernels need torch 2.11.

Importing this needs Triton, which torch's CUDA builds for Linux bring.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from handrail.hf.tensor_cores import DEPTH_WITHOUT_TENSOR_CORES, has_tensor_cores

_MOST_ROWS_BY_LANES = 8  # without tensor cores; `tl.dot` pays for 16 rows however few there are


def int8_product(
    inputs: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Return the product of the rows with an 8-bit weight, plus any bias.

    Each program computes whole sums, so there is one launch, and no atomics to vary the result.
    """
    (rows, depth), columns = inputs.shape, len(weight)
    outputs = inputs.new_empty((rows, columns))
    tile_rows, tile_columns, tile_depth = _tiles(rows, has_tensor_cores(inputs.device, inputs.dtype))
    # Triton launches on the current device. A compiled step has only one, and torch 2.5 cannot trace a change of it.
    with torch.cuda.device(inputs.device) if inputs.is_cuda and not torch.compiler.is_compiling() else nullcontext():
        multiply_int8[-(-rows // tile_rows), -(-columns // tile_columns)](
            inputs.contiguous(), weight, scale, scale if bias is None else bias, outputs, rows, columns,
            DEPTH=depth, HAS_BIAS=bias is not None, TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns,
            TILE_DEPTH=tile_depth, num_warps=4, num_stages=3,
        )  # fmt: skip
    return outputs


def _tiles(rows: int, tensor_cores: bool) -> tuple[int, int, int]:
    """Return the rows, the columns and the depth that one program takes at a time."""
    if rows == 1:
        return 1, 8, 1024
    if tensor_cores:  # a tile of inputs takes at most 16 KB, which leaves room in a T4's shared memory
        return (16, 32, 256) if rows <= 16 else (32, 32, 256) if rows <= 32 else (64, 32, 128)
    if rows <= _MOST_ROWS_BY_LANES:
        return 2 if rows == 2 else 4, 8, 512
    return 16, 64, DEPTH_WITHOUT_TENSOR_CORES


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def multiply_int8(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    inputs, weight, scale, bias, outputs, rows, columns,
    DEPTH: tl.constexpr, HAS_BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the outputs. Neighbouring programs read the same weights, which L2 then holds."""
    row, lanes = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DEPTH)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    in_rows, in_columns = row < rows, column < columns
    at_inputs = inputs + row[:, None] * DEPTH + lanes[None, :]
    at_weights = weight + column[:, None] * DEPTH + lanes[None, :]
    # A few rows need no `tl.dot`. Each lane keeps a sum of its own, and the lanes are summed at the end.
    if TILE_ROWS == 1:  # with a third axis, the weights would pass through shared memory
        sums = tl.zeros([TILE_COLUMNS, TILE_DEPTH], tl.float32)
    elif TILE_ROWS < 16:
        sums = tl.zeros([TILE_ROWS, TILE_COLUMNS, TILE_DEPTH], tl.float32)
    else:
        sums = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        in_depth = lanes[None, :] < DEPTH - start
        given = tl.load(at_inputs + start, mask=in_rows[:, None] & in_depth, other=0.0)
        weights = tl.load(at_weights + start, mask=in_columns[:, None] & in_depth, other=0)
        if TILE_ROWS == 1:
            sums += weights.to(tl.float32) * given.to(tl.float32)
        elif TILE_ROWS < 16:
            sums += weights.to(tl.float32)[None, :, :] * given.to(tl.float32)[:, None, :]
        else:
            sums += tl.dot(given, tl.trans(weights.to(given.dtype)), input_precision="ieee")
    if TILE_ROWS == 1:
        totals = tl.sum(sums, 1)[None, :]
    elif TILE_ROWS < 16:
        totals = tl.sum(sums, 2)
    else:
        totals = sums
    totals *= tl.load(scale + column, mask=in_columns, other=0.0)[None, :]
    if HAS_BIAS:
        totals += tl.load(bias + column, mask=in_columns, other=0.0).to(tl.float32)[None, :]
    at_outputs = outputs + row[:, None] * columns + column[None, :]
    tl.store(at_outputs, totals.to(outputs.dtype.element_ty), mask=in_rows[:, None] & in_columns[None, :])
