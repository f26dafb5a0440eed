"""Attention in plain torch: for a prefill chunk, and the portable kernel for rows. Tensors are [tokens, heads, size].

The kernel for rows is the reference for the Triton one. Each row's context is cut into tiles, all tiles are scored in
one product, and a row's tiles share one softmax. So a row costs its own length, whatever the others' are, and shapes
depend only on the numbers of rows and of tiles.

Scores are computed in float32. With biases as large as Qwen2.5's they reach thousands, where 16 bits cannot tell them
apart.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from handrail.core.runner import Work
from handrail.runners.packed.batch import LONGEST_DRAFT, TILE_TOKENS, Batch
from handrail.runners.packed.kv_cache import AttentionParams

# Not cuDNN's, which builds a plan for every new length.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SCORES_AT_ONCE = 1 << 24
# On a CPU, tiles pay only where they save many small calls: they are a copy, and a chunk often needs none.
_CPU_TILED_CONTEXT, _CPU_TILED_ROWS = 384, 4


def attend_chunk(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    params: AttentionParams,
    last_visible: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return attention's output for one sequence's queries, which belong to the last of the `keys`.

    The caller must leave out the keys before the first query's sliding window. `last_visible` has the index of the last
    key that each query sees, if that is not always its own.
    """
    size, length = len(query), len(keys)
    # [key heads, queries that share one, tokens, size]. Every fused kernel takes a head that is repeated by stride
    # alone, while `enable_gqa` falls back to the unfused one on a T4.
    grouped = torch.unflatten(query, 1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = keys.transpose(0, 1)[:, None], values.transpose(0, 1)[:, None]
    if params.softcap or params.sinks is not None or keys.shape[-1] != values.shape[-1]:
        return _unfused(grouped, keys, values, params, last_visible).permute(2, 0, 1, 3).flatten(1, 2)
    if size == 1:  # the group's heads stand in for tokens, so each key is read once
        return _fused(grouped.transpose(1, 2), keys, values, None, params).flatten(0, 2)[None]
    keys, values = (part.expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
    if last_visible is not None or (params.window and length > params.window):
        mask = _visible(length - size, length, length, params.window, last_visible, query.device)
        # Given heads of stride 0, CUDA's memory-efficient kernel reads the mask's first row for the last query when
        # that query is alone in its block, as in a chunk of 33 or 65.
        keys, values = keys.contiguous(), values.contiguous()
    else:
        mask = causal_lower_right(size, length)
    return _fused(grouped, keys, values, mask, params).permute(2, 0, 1, 3).flatten(1, 2)


def capped(scores: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def _fused(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, params: AttentionParams
) -> torch.Tensor:
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, keys, values, mask, scale=params.scale)


def _unfused(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    params: AttentionParams,
    last_visible: torch.Tensor | None,
) -> torch.Tensor:
    """Compute attention from explicit scores, for soft caps, sinks, and keys and values of different sizes."""
    heads, group, size, _ = query.shape
    length = keys.shape[2]
    parts, position = [], length - size
    query, keys = query.float() * params.scale, keys.float()
    for part in torch.split(query, max(1, _SCORES_AT_ONCE // (heads * group * length)), dim=2):
        count = part.shape[2]
        scores = (part.flatten(1, 2) @ keys[:, 0].mT).view(heads, group, count, length)
        scores = capped(scores, params.softcap)
        own = None if last_visible is None else last_visible[position - length + size :][:count]
        scores.masked_fill_(~_visible(position, position + count, length, params.window, own, query.device), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if params.sinks is not None:
            total = total.logaddexp(params.sinks.float().view(heads, group, 1, 1))
        weights = (scores - total).exp_().to(values.dtype)
        parts.append((weights.flatten(1, 2) @ values[:, 0]).view(heads, group, count, -1))
        position += count
    return torch.cat(parts, dim=2)


def _visible(
    first: int, stop: int, length: int, window: int | None, last_visible: torch.Tensor | None, device: torch.device
) -> torch.Tensor:
    """Return the mask of which of `length` keys each query sees, for the queries at the keys `first` to `stop`."""
    last_visible = torch.arange(first, stop, device=device) if last_visible is None else last_visible
    mask = torch.arange(length, device=device) <= last_visible[:, None]
    return mask.triu_(first - window + 1) if window else mask


class Tiling(NamedTuple):
    """The division of the rows' contexts into tiles of `TILE_TOKENS` positions."""

    rows: torch.Tensor  # [tiles]: the row that each tile belongs to
    entries: torch.Tensor  # [tiles * heads * TILE_TOKENS]: indices into a cache flattened to [slots * heads, size]
    hidden: torch.Tensor  # [tiles, 1, 1, TILE_TOKENS]: True for the positions that the row must not see


class TileKernel:
    """The portable `AttentionKernel`. An instance serves one forward pass, and keeps the tilings that layers share."""

    needs_tiles = True

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tilings: dict[tuple[int, int | None], Tiling] = {}

    @staticmethod
    def takes(works: Sequence[Work], device: torch.device) -> list[bool]:
        if device.type != "cpu":
            return [work.size <= LONGEST_DRAFT for work in works]
        rows = [work.size == 1 and work.stop <= _CPU_TILED_CONTEXT for work in works]
        return rows if sum(rows) >= _CPU_TILED_ROWS else [False] * len(works)

    def __call__(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        count, heads = query.shape[0], keys.shape[1]
        if (heads, params.window) not in self._tilings:
            self._tilings[heads, params.window] = self._tile(count, heads, params.window)
        rows, entries, hidden = self._tilings[heads, params.window]
        keys = keys.flatten(0, 1).index_select(0, entries).view(-1, heads, TILE_TOKENS, keys.shape[-1])
        values = values.flatten(0, 1).index_select(0, entries).view(-1, heads, TILE_TOKENS, values.shape[-1])
        query = torch.unflatten(query.float() * params.scale, 1, (heads, -1))
        scores = capped(query.index_select(0, rows) @ keys.float().mT, params.softcap)
        scores = scores.masked_fill(hidden, -torch.inf)

        # A sink is one more score, so it is where each row's maximum and sum begin.
        floor = scores.new_full(query.shape[:-1], -torch.inf)
        if params.sinks is not None:
            floor = params.sinks.float().view(1, heads, -1).repeat(count, 1, 1)
        highest = scores.amax(-1)
        top = floor.scatter_reduce(0, rows[:, None, None].expand_as(highest), highest, "amax")
        weights = (scores - top.index_select(0, rows)[..., None]).exp()
        totals = (floor - top).exp().index_add(0, rows, weights.sum(-1))
        weights = weights / totals.index_select(0, rows)[..., None]
        parts = (weights.to(values.dtype) @ values).float()
        return parts.new_zeros(count, *parts.shape[1:]).index_add(0, rows, parts).flatten(1, 2).to(values.dtype)

    def _tile(self, count: int, heads: int, window: int | None) -> Tiling:
        batch = self._batch
        last = batch.last_visible[:count]
        first = (batch.positions[:count] - window + 1).clamp_min(0) if window else torch.zeros_like(last)
        tiles = (last - first) // TILE_TOKENS + 1
        ends = tiles.cumsum(0)
        # Spare tiles fall to the last row, beyond its end, where they are hidden.
        rows = torch.searchsorted(ends, batch.tiles, right=True).clamp_max(count - 1)
        starts = first[rows] + (batch.tiles - (ends - tiles)[rows]) * TILE_TOKENS
        positions = starts[:, None] + torch.arange(TILE_TOKENS, device=last.device)
        limit = last[rows, None]
        slots = batch.slots_at(batch.tables[rows, None], positions.minimum(limit))
        entries = slots[:, None] * heads + torch.arange(heads, device=last.device)[:, None]
        return Tiling(rows, entries.flatten(), (positions > limit)[:, None, None])
