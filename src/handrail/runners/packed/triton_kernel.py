"""Paged attention in Triton: one launch for all of a step's sequences, and a second to merge split contexts.

The kernel reads keys and values where they lie in the cache, and its grid does not depend on their number, so a CUDA
graph can hold it. Importing this module needs Triton, which torch's CUDA builds for Linux bring.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import triton
import triton.language as tl
from packaging.version import Version

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.runners.packed.attention import RowAttention
from handrail.runners.packed.batch import Batch
from handrail.runners.packed.kv_cache import AttentionParams

_SMALLEST_DOT = 16
_MOST_SPLITS = 64
_NO_WINDOW = 1 << 30
_WIDEST_TALL_HEAD = 256
_LONGEST_WITHOUT_TENSOR_CORES = 64  # torch's own attention is then faster on a longer work


@dataclass(frozen=True, slots=True)
class TritonKernel:
    """The `AttentionKernel` for CUDA, with the facts about the card that decide its tiles and splits."""

    multiprocessors: int
    tensor_cores: bool
    needs_tiles = False

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype) -> Self:
        card = torch.cuda.get_device_properties(device)
        # Triton 3.3 dropped the tensor cores of cards before Ampere.
        supported = card.major >= 8 or Version(triton.__version__).release < (3, 3)
        return cls(card.multi_processor_count, supported and dtype != torch.float32)

    def takes(self, works: Sequence[Work], device: torch.device) -> list[bool]:
        return [self.tensor_cores or work.size <= _LONGEST_WITHOUT_TENSOR_CORES for work in works]

    def __call__(self, batch: Batch) -> RowAttention:
        return partial(self._attend, batch)

    def _attend(
        self, batch: Batch, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        (count, query_heads, key_size), (_, heads, value_size) = query.shape, values.shape
        group = query_heads // heads
        # A T4 has 64 KB of shared memory for a tile of queries, one of keys and one of values.
        tile = 32 if padded(max(key_size, value_size)) * values.element_size() <= 256 else 16
        tall = batch.prefill and self.tensor_cores and max(key_size, value_size) <= _WIDEST_TALL_HEAD
        height = max(2 * tile if tall else _SMALLEST_DOT, padded(group))
        # Few programs would leave the card idle, so each context may be split among several. Decoding waits for
        # memory, which more programs hide. Prefill computes, and its larger parts cost more to merge.
        programs = heads * (-(-count // (height // group)) if batch.prefill else count)
        splits = max(1, min(_MOST_SPLITS, self.multiprocessors * (2 if tall else 8) // programs))

        output = query.new_empty((count, query_heads, value_size))
        totals = query.new_empty((count * query_heads * splits if splits > 1 else 1,), dtype=torch.float32)
        parts = query.new_empty((len(totals), value_size), dtype=torch.float32)
        # One stage: Triton 3.1 cannot pipeline loads whose addresses are themselves loaded.
        attend_split[count, heads, splits](
            query.contiguous(), keys, values, params.sinks, output, parts, totals,
            batch.positions, batch.last_visible, batch.offsets, batch.tables, batch.blocks,
            count, splits, params.window or _NO_WINDOW,
            SCALE=params.scale, SOFTCAP=params.softcap or 0.0, HEADS=heads, GROUP=group, KEY=key_size, VALUE=value_size,
            KEY_PAD=padded(key_size, _SMALLEST_DOT), VALUE_PAD=padded(value_size, _SMALLEST_DOT),
            HEIGHT=height, TILE=tile, PAGE=BLOCK_SIZE, num_warps=4, num_stages=1,
        )  # fmt: skip
        if splits > 1:
            merge_splits[(count * query_heads,)](
                parts, totals, output, splits, VALUE=value_size, VALUE_PAD=padded(value_size), SPLITS_PAD=_MOST_SPLITS
            )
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
@triton.jit(do_not_specialize=["count", "splits", "window"])  # type: ignore[untyped-decorator]
def attend_split(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    query, keys, values, sinks, output, parts, totals,
    positions, last_visible, offsets, tables, blocks, count, splits, window,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
    HEIGHT: tl.constexpr, TILE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Compute attention for one key head and one split of the context, for up to `HEIGHT` queries of one work.

    The grid has a program for every token, whatever the works' sizes. One program serves several consecutive tokens,
    and the programs of the tokens that it covers return at once.
    """
    leader, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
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
    places = queries * splits + split
    if first >= stop:
        tl.store(totals + places, float("-inf"), mask=real)
        return
    table = blocks + tl.load(tables + leader)

    key_lanes, value_lanes = tl.arange(0, KEY_PAD)[None, :], tl.arange(0, VALUE_PAD)[None, :]
    in_key, in_value = key_lanes < KEY, value_lanes < VALUE
    asked = tl.load(query + queries[:, None] * KEY + key_lanes, mask=real[:, None] & in_key, other=0.0)

    top = tl.full([HEIGHT], float("-inf"), tl.float32)
    if sinks is not None:  # a sink is one more score, which the first split counts
        top = tl.where(split == 0, tl.load(sinks + members).to(tl.float32), top)
    total = tl.where(top > float("-inf"), 1.0, 0.0)
    summed = tl.zeros([HEIGHT, VALUE_PAD], tl.float32)
    for start in range(first, stop, TILE):
        at = start + tl.arange(0, TILE)
        stored = at < stop
        entries = (tl.load(table + at // PAGE, mask=stored, other=0) * PAGE + at % PAGE) * HEADS + head  # 64 bits
        key = tl.load(keys + entries[:, None] * KEY + key_lanes, mask=stored[:, None] & in_key, other=0.0)
        value = tl.load(values + entries[:, None] * VALUE + value_lanes, mask=stored[:, None] & in_value, other=0.0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * SCALE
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
        tl.store(totals + places, top + tl.log(total), mask=real)
        tl.store(parts + places[:, None] * VALUE + value_lanes, summed, mask=real[:, None] & in_value)


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def merge_splits(  # type: ignore[no-untyped-def]
    parts, totals, output, splits, VALUE: tl.constexpr, VALUE_PAD: tl.constexpr, SPLITS_PAD: tl.constexpr
):
    """Merge the splits' results for one query, weighting each by its share of the softmax.

    `totals` holds the logarithm of each split's sum of exponentials.
    """
    query, split, lanes = tl.program_id(0), tl.arange(0, SPLITS_PAD), tl.arange(0, VALUE_PAD)
    places = query * splits + split
    total = tl.load(totals + places, mask=split < splits, other=float("-inf"))
    filled = (total > float("-inf"))[:, None] & (lanes < VALUE)[None, :]
    part = tl.load(parts + places[:, None] * VALUE + lanes[None, :], mask=filled, other=0.0)
    weights = tl.exp(total - tl.max(total, 0))
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + query * VALUE + lanes, merged.to(output.dtype.element_ty), mask=lanes < VALUE)
