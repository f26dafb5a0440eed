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


def int8_product(
    inputs: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Return the product of up to 64 rows with an 8-bit weight, plus any bias.

    Each program computes whole sums, so there is one launch, and no atomics to vary the result.
    """
    (rows, depth), columns = inputs.shape, len(weight)
    outputs = inputs.new_empty((rows, columns))
    if rows == 1:
        tile_rows, tile_columns, tile_depth = 1, 8, 1024
    else:  # a tile of inputs takes at most 16 KB, which leaves room in a T4's shared memory
        tile_rows, tile_columns = 16 if rows <= 16 else 32 if rows <= 32 else 64, 32
        tile_depth = min(512, 16384 // tile_rows) // inputs.element_size()
    # Triton launches on the current device. A compiled step has only one, and torch 2.5 cannot trace a change of it.
    with torch.cuda.device(inputs.device) if inputs.is_cuda and not torch.compiler.is_compiling() else nullcontext():
        multiply_int8[(-(-columns // tile_columns),)](
            inputs.contiguous(), weight, scale, scale if bias is None else bias, outputs, rows, columns,
            DEPTH=depth, HAS_BIAS=bias is not None, TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns,
            TILE_DEPTH=tile_depth, num_warps=4, num_stages=3,
        )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def multiply_int8(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    inputs, weight, scale, bias, outputs, rows, columns,
    DEPTH: tl.constexpr, HAS_BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output columns, for every row."""
    row, lanes = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DEPTH)
    column = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    in_rows, in_columns = row < rows, column < columns
    at_inputs = inputs + row[:, None] * DEPTH + lanes[None, :]
    at_weights = weight + column[:, None] * DEPTH + lanes[None, :]
    # One row needs no tensor cores, which Triton 3.3 and later do not use on a T4. Its lanes are summed at the end.
    if TILE_ROWS == 1:
        sums = tl.zeros([TILE_COLUMNS, TILE_DEPTH], tl.float32)
    else:
        sums = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        in_depth = lanes[None, :] < DEPTH - start
        given = tl.load(at_inputs + start, mask=in_rows[:, None] & in_depth, other=0.0)
        weights = tl.load(at_weights + start, mask=in_columns[:, None] & in_depth, other=0)
        if TILE_ROWS == 1:
            sums += weights.to(tl.float32) * given.to(tl.float32)
        else:
            sums += tl.dot(given, tl.trans(weights.to(given.dtype)), input_precision="ieee")
    totals = tl.sum(sums, 1)[None, :] if TILE_ROWS == 1 else sums
    totals *= tl.load(scale + column, mask=in_columns, other=0.0)[None, :]
    if HAS_BIAS:
        totals += tl.load(bias + column, mask=in_columns, other=0.0).to(tl.float32)[None, :]
    at_outputs = outputs + row[:, None] * columns + column[None, :]
    tl.store(at_outputs, totals.to(outputs.dtype.element_ty), mask=in_rows[:, None] & in_columns[None, :])
