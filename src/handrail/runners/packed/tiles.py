"""The portable kernel for rows, and the reference for the Triton one.

Each row's history is cut into tiles, all tiles are scored in one product, and a row's tiles share one softmax. So a
row costs its own length, whatever the others' are, and shapes depend only on the numbers of rows and of tiles.
"""

from typing import NamedTuple

import torch

from handrail.runners.packed.batch import TILE_TOKENS, Batch
from handrail.runners.packed.cache import Scoring
from handrail.runners.packed.spans import capped


class Tiling(NamedTuple):
    rows: torch.Tensor  # [tiles]: whose tile each is
    entries: torch.Tensor  # [tiles * heads * TILE_TOKENS]: indices into a cache flattened to [slots * heads, size]
    hidden: torch.Tensor  # [tiles, 1, 1, TILE_TOKENS]


class TileKernel:
    """Made anew for each pass, since it keeps the tilings that the layers share."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tilings: dict[tuple[int, int | None], Tiling] = {}

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        count, heads = query.shape[0], keys.shape[1]
        if (heads, scoring.window) not in self._tilings:
            self._tilings[heads, scoring.window] = self._tile(count, heads, scoring.window)
        rows, entries, hidden = self._tilings[heads, scoring.window]
        keys = keys.flatten(0, 1).index_select(0, entries).view(-1, heads, TILE_TOKENS, keys.shape[-1])
        values = values.flatten(0, 1).index_select(0, entries).view(-1, heads, TILE_TOKENS, values.shape[-1])
        query = torch.unflatten(query * scoring.scale, 1, (heads, -1))
        scores = capped((query.index_select(0, rows) @ keys.mT).float(), scoring.softcap)
        scores = scores.masked_fill(hidden, -torch.inf)

        # A sink is one more score, so it is where each row's maximum and sum begin.
        floor = scores.new_full(query.shape[:-1], -torch.inf)
        if scoring.sinks is not None:
            floor = scoring.sinks.float().view(1, heads, -1).repeat(count, 1, 1)
        highest = scores.amax(-1)
        top = floor.scatter_reduce(0, rows[:, None, None].expand_as(highest), highest, "amax")
        weights = (scores - top.index_select(0, rows)[..., None]).exp()
        totals = (floor - top).exp().index_add(0, rows, weights.sum(-1))
        weights = weights / totals.index_select(0, rows)[..., None]
        parts = (weights.to(values.dtype) @ values).float()
        return parts.new_zeros(count, *parts.shape[1:]).index_add(0, rows, parts).flatten(1, 2).to(values.dtype)

    def _tile(self, count: int, heads: int, window: int | None) -> Tiling:
        batch = self._batch
        last = batch.positions[:count]
        first = (last - window + 1).clamp_min(0) if window else torch.zeros_like(last)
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
