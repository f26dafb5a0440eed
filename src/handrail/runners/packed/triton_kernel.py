"""Paged attention in Triton: a launch for a step's decodes, one for its prompts, and after each, one to merge splits.

The kernel reads keys and values where they lie in the cache. Its grids depend only on the batch's number of tokens, and
its programs divide the work among themselves, so a CUDA graph can hold it. Importing this module needs Triton, which
torch's CUDA builds for Linux bring.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.hf.tensor_cores import DEPTH_WITHOUT_TENSOR_CORES, has_tensor_cores
from handrail.runners.packed.attention import RowAttention
from handrail.runners.packed.batch import LONGEST_DRAFT, Batch
from handrail.runners.packed.kv_cache import AttentionParams

_SMALLEST_DOT = 16
_TALL = 64  # the queries that share one reading of a prompt's history
_MOST_SPLITS = 64
_MERGED_LANES = 128  # of a head's values, for each program that merges
_NO_WINDOW = 1 << 30
_LONGEST_WITHOUT_TENSOR_CORES = 64  # torch's own attention is then faster on a longer work


class Selection(NamedTuple):
    """The tokens that one launch serves. They are found on the device, so a graph finds them anew at each replay."""

    order: torch.Tensor  # the selected tokens' places in the batch, and then the batch's size
    counts: torch.Tensor  # for each token, how many are selected up to and including it
    prompts: bool


def _selection(selected: torch.Tensor, prompts: bool) -> Selection:
    """Return the selection of the tokens for which `selected` is true, without waiting for the device."""
    counts = selected.cumsum(0)
    order = torch.searchsorted(counts, torch.arange(len(counts), device=counts.device), right=True)
    return Selection(order, counts, prompts)


class Tiles(NamedTuple):
    """What one program of `attend_split` holds at a time."""

    height: int  # queries, which are the heads of a group for some consecutive tokens
    positions: int  # of the context
    depth: int  # of a key
    lanes: int  # of a value. Other programs compute the other lanes.
    warps: int


@dataclass(frozen=True, slots=True)
class TritonKernel:
    """The `AttentionKernel` for CUDA, with the facts about the card that decide its tiles and splits."""

    multiprocessors: int
    tensor_cores: bool
    needs_tiles = False

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype) -> Self:
        return cls(torch.cuda.get_device_properties(device).multi_processor_count, has_tensor_cores(device, dtype))

    def takes(self, works: Sequence[Work], device: torch.device) -> list[bool]:
        return [self.tensor_cores or work.size <= _LONGEST_WITHOUT_TENSOR_CORES for work in works]

    def __call__(self, batch: Batch) -> RowAttention:
        sizes = batch.sizes[: batch.chunks[0].first] if batch.chunks else batch.sizes
        if not batch.prefill:
            return partial(self._attend, batch, [_selection(sizes > 0, prompts=False)])
        long = sizes > LONGEST_DRAFT
        selections = [_selection((sizes > 0) & ~long, prompts=False), _selection(long, prompts=True)]
        return partial(self._attend, batch, selections)

    def _tiles(self, group: int, key_size: int, value_size: int, prompts: bool) -> Tiles:
        """Return the largest tiles that fit a thread's registers and a T4's 64 KB of shared memory."""
        depth, lanes = padded(key_size, _SMALLEST_DOT), padded(value_size, _SMALLEST_DOT)
        height, wide = padded(group, _SMALLEST_DOT), max(depth, lanes) > 128
        if not self.tensor_cores:
            depth = depth if height * depth <= 4096 else DEPTH_WITHOUT_TENSOR_CORES
            positions = 16 if wide or height > _SMALLEST_DOT else 32
            return Tiles(height, positions, depth, min(lanes, max(_SMALLEST_DOT, 4096 // height)), warps=4)
        height = max(height, _TALL) if prompts else height
        if not wide:
            return Tiles(height, 32, depth, lanes, warps=4 if height <= _TALL else 8)
        if height < _TALL:
            return Tiles(height, 16, depth if depth <= 256 else 128, lanes, warps=4 if height * lanes <= 4096 else 8)
        # On an H100, Triton 3.1 aborts the process if 8 warps share a tall product that is under 32 wide.
        return Tiles(height, 32, min(depth, 128), min(max(lanes, 32), 256), warps=8)

    def _attend(
        self,
        batch: Batch,
        selections: Sequence[Selection],
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        params: AttentionParams,
    ) -> torch.Tensor:
        (count, query_heads, key_size), (_, heads, value_size) = query.shape, values.shape
        query, group = query.contiguous(), query_heads // heads
        output = query.new_empty((count, query_heads, value_size))
        for order, counts, prompts in selections:
            tiles = self._tiles(group, key_size, value_size, prompts)
            slices = -(-value_size // tiles.lanes)
            # Few programs would leave the card idle, so the selected tokens share `room` splits of their contexts.
            # Decoding waits for memory, which more programs hide. Prefill computes, and its parts cost more to merge.
            room = self.multiprocessors * (2 * (tiles.height // group) if prompts else 8) // (heads * slices)
            room = max(1, min(room, count * _MOST_SPLITS))
            totals = query.new_empty((room, query_heads), dtype=torch.float32)
            parts = query.new_empty((room, query_heads, value_size), dtype=torch.float32)
            # One stage: Triton 3.1 cannot pipeline loads whose addresses are themselves loaded.
            attend_split[max(count, room), heads, slices](
                query, keys, values, params.sinks, output, parts, totals, order, counts,
                batch.positions, batch.last_visible, batch.offsets, batch.sizes, batch.tables, batch.blocks,
                count, room, params.window or _NO_WINDOW,
                SCALE=params.scale, SOFTCAP=params.softcap or 0.0, HEADS=heads, GROUP=group, KEY=key_size,
                VALUE=value_size, HEIGHT=tiles.height, TILE=tiles.positions, DEPTH=tiles.depth, LANES=tiles.lanes,
                PAGE=BLOCK_SIZE, MOST_SPLITS=_MOST_SPLITS, num_warps=tiles.warps, num_stages=1,
            )  # fmt: skip
            if room > 1:
                lanes = min(padded(value_size), _MERGED_LANES)
                merge_splits[min(count, room // 2), query_heads, -(-value_size // lanes)](
                    parts, totals, output, order, counts, count, room,
                    QUERY_HEADS=query_heads, VALUE=value_size, LANES=lanes, MOST_SPLITS=_MOST_SPLITS,
                )  # fmt: skip
        return output


def padded(size: int, least: int = 1) -> int:
    """Return the smallest power of two that is at least `size` and `least`, as the sides of Triton's tiles must be."""
    while least < size:
        least *= 2
    return least


def rows_at_once(size: int) -> int:
    """Return how many rows of `size` values one program of a row-wise kernel takes. Short rows share a program."""
    return max(1, 1024 // padded(size))


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as [rows, last dimension] with each row dense. Columns of a wider matrix are not copied."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


# The integers are not specialised on, so that no step meets a form that the self-check has not compiled and tried.
@triton.jit(do_not_specialize=["count", "room", "window"])  # type: ignore[untyped-decorator]
def attend_split(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    query, keys, values, sinks, output, parts, totals, order, counts,
    positions, last_visible, offsets, sizes, tables, blocks, count, room, window,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, HEIGHT: tl.constexpr, TILE: tl.constexpr,
    DEPTH: tl.constexpr, LANES: tl.constexpr, PAGE: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """Compute attention for one key head and one split of the context, for up to `HEIGHT` queries of one work.

    The grid has a program for every split of every selected token, whatever the works' sizes. One program serves
    several consecutive tokens, and the programs of the tokens that it covers return at once.
    """
    program, head = tl.program_id(0), tl.program_id(1)
    value_lanes = (tl.program_id(2) * LANES + tl.arange(0, LANES))[None, :]
    in_value = value_lanes < VALUE
    if tl.load(sizes + program, mask=program < count, other=1) == 0:  # padding gets zeros, as later layers read it
        for member in range(GROUP):
            at_padding = output + ((program * HEADS + head) * GROUP + member) * VALUE + value_lanes
            tl.store(at_padding, tl.zeros([1, LANES], output.dtype.element_ty), mask=in_value)
    selected, splits = _splits(counts, count, room, MOST_SPLITS)
    rank, split = program // splits, program % splits
    if rank >= selected:
        return
    leader = tl.load(order + rank).to(tl.int32)
    offset = tl.load(offsets + leader).to(tl.int32)
    if offset % (HEIGHT // GROUP) != 0:
        return
    steps, members = tl.arange(0, HEIGHT) // GROUP, head * GROUP + tl.arange(0, HEIGHT) % GROUP
    real = (steps < HEIGHT // GROUP) & (leader + steps < count)
    real &= tl.load(offsets + leader + steps, mask=real, other=-1) == offset + steps  # the next work counts from 0
    position = tl.load(positions + leader).to(tl.int32)
    own = (position + steps)[:, None]
    last_seen = tl.load(last_visible + leader + steps, mask=real, other=0).to(tl.int32)

    # A short context takes fewer splits than there are, and the rest stay empty.
    first, stop = tl.maximum(position - window + 1, 0), tl.max(last_seen, 0) + 1
    share = tl.maximum(tl.cdiv(stop - first, splits * TILE) * TILE, 4 * HEIGHT)
    first += split * share
    stop = tl.minimum(stop, first + share)
    queries = (leader + steps) * (HEADS * GROUP) + members
    places = ((rank + steps) * (HEADS * GROUP) + members) * splits + split
    leads = real & (tl.program_id(2) == 0)  # every slice of the lanes finds the same totals
    if first >= stop:
        tl.store(totals + places, float("-inf"), mask=leads)
        return
    table = blocks + tl.load(tables + leader)

    key_lanes = tl.arange(0, DEPTH)[None, :]
    at_query = query + queries[:, None] * KEY + key_lanes
    if DEPTH >= KEY:
        asked = tl.load(at_query, mask=real[:, None] & (key_lanes < KEY), other=0.0)

    top = tl.full([HEIGHT], float("-inf"), tl.float32)
    if sinks is not None:  # a sink is one more score, which the first split counts
        top = tl.where(split == 0, tl.load(sinks + members).to(tl.float32), top)
    total = tl.where(top > float("-inf"), 1.0, 0.0)
    summed = tl.zeros([HEIGHT, LANES], tl.float32)
    for start in range(first, stop, TILE):
        at = start + tl.arange(0, TILE)
        stored = at < stop
        entries = (tl.load(table + at // PAGE, mask=stored, other=0) * PAGE + at % PAGE) * HEADS + head  # 64 bits
        at_key = keys + entries[:, None] * KEY + key_lanes
        if DEPTH >= KEY:
            key = tl.load(at_key, mask=stored[:, None] & (key_lanes < KEY), other=0.0)
        value = tl.load(values + entries[:, None] * VALUE + value_lanes, mask=stored[:, None] & in_value, other=0.0)
        if DEPTH >= KEY:
            scores = tl.dot(asked, tl.trans(key), input_precision="ieee")
        else:  # the queries are too wide to be held, so they are read again for each tile
            scores = tl.zeros([HEIGHT, TILE], tl.float32)
            for lane in range(0, KEY, DEPTH):
                some = tl.load(at_query + lane, mask=real[:, None] & (key_lanes < KEY - lane), other=0.0)
                key = tl.load(at_key + lane, mask=stored[:, None] & (key_lanes < KEY - lane), other=0.0)
                scores += tl.dot(some, tl.trans(key), input_precision="ieee")
        scores *= SCALE
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # tanh
        scores = tl.where((at[None, :] <= last_seen[:, None]) & (at[None, :] > own - window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top > float("-inf"), new_top, 0.0)  # a query may have seen nothing yet
        fade, weights = tl.exp(top - base), tl.exp(scores - base[:, None])
        summed = summed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1.0)  # only a query that saw nothing has less, and its top of -inf gives it no weight
    summed /= total[:, None]
    if splits == 1:
        at_output = output + queries[:, None] * VALUE + value_lanes
        tl.store(at_output, summed.to(output.dtype.element_ty), mask=real[:, None] & in_value)
    else:
        tl.store(totals + places, top + tl.log(total), mask=leads)
        tl.store(parts + places[:, None] * VALUE + value_lanes, summed, mask=real[:, None] & in_value)


@triton.jit(do_not_specialize=["count", "room"])  # type: ignore[untyped-decorator]
def merge_splits(  # type: ignore[no-untyped-def]
    parts, totals, output, order, counts, count, room,
    QUERY_HEADS: tl.constexpr, VALUE: tl.constexpr, LANES: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """Merge some lanes of the splits' results for one query, weighting each split by its share of the softmax.

    `totals` holds the logarithm of each split's sum of exponentials.
    """
    rank, head = tl.program_id(0), tl.program_id(1)
    selected, splits = _splits(counts, count, room, MOST_SPLITS)
    if (splits == 1) | (rank >= selected):
        return
    split, lanes = tl.arange(0, MOST_SPLITS), tl.program_id(2) * LANES + tl.arange(0, LANES)
    places = (rank * QUERY_HEADS + head) * splits + split
    total = tl.load(totals + places, mask=split < splits, other=float("-inf"))
    filled = (total > float("-inf"))[:, None] & (lanes < VALUE)[None, :]
    part = tl.load(parts + places[:, None] * VALUE + lanes[None, :], mask=filled, other=0.0)
    weights = tl.exp(total - tl.max(total, 0))
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    at_output = output + (tl.load(order + rank) * QUERY_HEADS + head) * VALUE + lanes
    tl.store(at_output, merged.to(output.dtype.element_ty), mask=lanes < VALUE)


@triton.jit  # type: ignore[untyped-decorator]
def _splits(counts, count, room, MOST_SPLITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return how many tokens the launch serves, and into how many splits the context of each is cut."""
    selected = tl.load(counts + count - 1).to(tl.int32)
    return selected, tl.minimum(tl.maximum(room // tl.maximum(selected, 1), 1), MOST_SPLITS)
