"""LoRA and DoRA in Triton, for rows with different adapters: one launch applies A, and a second applies B.

Ranks and addresses are data, so nothing is compiled or captured for an adapter. Importing this module needs Triton.
"""

import math

import torch
import triton
import triton.language as tl

from handrail.hf.tensor_cores import has_tensor_cores
from handrail.runners.packed.adapters import TILE_ROWS, Columns
from handrail.runners.packed.triton_kernel import as_rows

_RANKS, _DEPTH, _COLUMNS = 16, 256, 128  # the ranks, inputs and outputs that a program takes at a time
_SHALLOW_DEPTH = 64  # without tensor cores, more inputs at a time would spill from the registers
_MOST_SPLITS, _MOST_RANK_PROGRAMS = 8, 4


def add_tiles(inputs: torch.Tensor, outputs: torch.Tensor, columns: Columns, tiles: torch.Tensor, rank: int) -> None:
    """Apply each tile's adapter to its rows of `outputs`, in place. This is the `LoraKernel` for CUDA.

    Dividing the work by rank alone would give the card too few programs, so the input features are split among several
    too. The splits' sums are kept apart and added in order, as atomics would vary the result.
    """
    inputs, parts, steps = as_rows(inputs), len(columns.widths), -(-inputs.shape[1] // _DEPTH)
    splits, rank_tiles = min(_MOST_SPLITS, steps), -(-rank // _RANKS)
    shrunk = inputs.new_empty((len(inputs), parts, splits, rank_tiles * _RANKS), dtype=torch.float32)
    depth = _DEPTH if has_tensor_cores(inputs.device, columns.like.dtype) else _SHALLOW_DEPTH
    shared = {"PARTS": parts, "SPLITS": splits, "ROWS": TILE_ROWS, "RANKS": _RANKS, "num_warps": 4, "num_stages": 1}
    shrink[len(tiles), parts * splits, min(_MOST_RANK_PROGRAMS, rank_tiles)](
        inputs, shrunk, columns.like, tiles, columns.parts, rank_tiles, inputs.stride(0),
        DEPTH=inputs.shape[1], SHARE=-(-steps // splits) * _DEPTH, TILE=depth, **shared,
    )  # fmt: skip
    expand[len(tiles), parts, -(-max(columns.widths) // _COLUMNS)](
        shrunk, outputs, columns.like, tiles, columns.parts, rank_tiles, outputs.stride(0),
        ALIGNMENT=math.gcd(16, *columns.widths), TILE=_COLUMNS, **shared,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rank_tiles"])  # type: ignore[untyped-decorator]
def shrink(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    inputs, shrunk, like, tiles, parts, rank_tiles, stride,
    DEPTH: tl.constexpr, SHARE: tl.constexpr, TILE: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """Multiply one tile of rows by one layer's A, for one split of the input features and some of the ranks."""
    tile, part, split = tiles + 3 * tl.program_id(0), tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    count = tl.load(tile + 2)
    if count == 0:
        return
    entry = tl.load(tile).to(tl.pointer_type(tl.int64)) + 4 * tl.load(parts + 3 * part)
    a = tl.multiple_of(tl.load(entry).to(tl.pointer_type(like.dtype.element_ty)), 16)
    rank = tl.load(entry + 3).to(tl.int32)
    rows, real = (tl.load(tile + 1) + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    target = shrunk + ((rows * PARTS + part) * SPLITS + split) * rank_tiles * RANKS
    for first in range(tl.program_id(2) * RANKS, rank, tl.num_programs(2) * RANKS):
        ranks = first + tl.arange(0, RANKS)
        sums = tl.zeros([ROWS, RANKS], tl.float32)
        for start in range(0, SHARE, TILE):
            at = (split * SHARE + start + tl.arange(0, TILE))[None, :]
            given = tl.load(inputs + rows * stride + at, mask=real & (at < DEPTH), other=0.0)
            down = tl.load(a + ranks[:, None] * DEPTH + at, mask=(ranks < rank)[:, None] & (at < DEPTH), other=0.0)
            sums += tl.dot(given.to(down.dtype), tl.trans(down), input_precision="ieee")
        tl.store(target + ranks[None, :], sums, mask=real)


@triton.jit(do_not_specialize=["rank_tiles"])  # type: ignore[untyped-decorator]
def expand(  # type: ignore[no-untyped-def]
    shrunk, outputs, like, tiles, parts, rank_tiles, stride,
    ALIGNMENT: tl.constexpr, TILE: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """Multiply one tile of `shrink`'s results by one layer's B, and add that to one tile of the layer's outputs."""
    tile, part = tiles + 3 * tl.program_id(0), tl.program_id(1)
    count = tl.load(tile + 2)
    # Both are multiples of ALIGNMENT already. Rounding them down shows that, and lets the compiler use wide loads.
    column = tl.load(parts + 3 * part + 1).to(tl.int32) // ALIGNMENT * ALIGNMENT
    width = tl.load(parts + 3 * part + 2).to(tl.int32) // ALIGNMENT * ALIGNMENT
    if (count == 0) | (tl.program_id(2) * TILE >= width):
        return
    entry = tl.load(tile).to(tl.pointer_type(tl.int64)) + 4 * tl.load(parts + 3 * part)
    rank = tl.load(entry + 3).to(tl.int32)
    if rank == 0:
        return
    b = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(like.dtype.element_ty)), 16)
    rows, real = (tl.load(tile + 1) + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    lanes = (tl.program_id(2) * TILE + tl.arange(0, TILE))[None, :]
    target, inside = outputs + rows * stride + column + lanes, lanes < width
    sums = tl.load(target, mask=real & inside, other=0.0).to(tl.float32)

    address = tl.load(entry + 2)
    dora, scaled = address.to(tl.pointer_type(tl.float32)) + lanes, inside & (address != 0)
    sums = sums * tl.load(dora, mask=scaled, other=1.0) + tl.load(dora + width, mask=scaled, other=0.0)

    source = shrunk + (rows * PARTS + part) * SPLITS * rank_tiles * RANKS
    for first in range(0, rank, RANKS):
        ranks = first + tl.arange(0, RANKS)
        low = tl.zeros([ROWS, RANKS], tl.float32)
        for split in tl.static_range(SPLITS):
            low += tl.load(source + split * rank_tiles * RANKS + ranks[None, :], mask=real, other=0.0)
        up = tl.load(b + ranks[:, None] * width + lanes, mask=(ranks < rank)[:, None] & inside, other=0.0)
        sums += tl.dot(low.to(up.dtype), up, input_precision="ieee")
    tl.store(target, sums.to(outputs.dtype.element_ty), mask=real & inside)
