"""The paged KV cache, and what each attention layer asks of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.runners.packed.recurrent.state import StateCache
from handrail.runners.transfers import upload


class AttentionParams(NamedTuple):
    """The options with which an attention layer scores its keys."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # for each head, a logit that takes weight and gives no value


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """The shapes and options of one attention layer, which decide its part of the cache."""

    query_heads: int
    heads: int  # of keys and values
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    params: AttentionParams
    slides: bool = False  # it keeps its keys and values in window blocks, where the cache has those
    source: int | None = None  # an earlier layer whose keys and values it reads, as it has none of its own

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.itemsize


class KVCache:
    """The keys and values of every layer, each of shape [slots, heads, size] and on that layer's device.

    The cache is never zeroed, so on a CPU a page becomes resident only when a token lands in it. A kernel must
    therefore read no slot that its sequence has not written, even under a mask: the slot may hold NaN, and 0 * NaN is
    NaN.
    """

    def __init__(
        self, layers: Sequence[AttentionLayer], blocks: int, window_blocks: int = 0, states: StateCache | None = None
    ) -> None:
        self.layers = [it if window_blocks else replace(it, slides=False) for it in layers]
        self.states = states
        self.spare_block = blocks
        self.spare_window_block = window_blocks if any(it.slides for it in self.layers) else None
        self.keys: list[torch.Tensor] = []
        self.values: list[torch.Tensor] = []
        for it in self.layers:
            slots = ((window_blocks if it.slides else blocks) + 1) * BLOCK_SIZE
            for parts, size in ((self.keys, it.key_size), (self.values, it.value_size)):
                if it.source is None:
                    parts.append(torch.empty(slots, it.heads, size, dtype=it.dtype, device=it.device))
                else:
                    parts.append(parts[it.source])

    def copy_blocks(self, works: Sequence[Work]) -> None:
        """Make the copies of blocks that the works ask for before they run."""
        self._copy([work.copy for work in works if work.copy], slides=False)
        self._copy([work.window_copy for work in works if work.window_copy], slides=True)

    def _copy(self, pairs: Sequence[tuple[int, int]], slides: bool) -> None:
        """Copy each (source, target) pair of blocks, in the sliding layers if `slides` and otherwise in the rest."""
        if not pairs:
            return
        ends = list(zip(*pairs, strict=True))
        placed = {device: upload(ends, device) for device in {keys.device for keys in self.keys}}
        for layer, *parts in zip(self.layers, self.keys, self.values, strict=True):
            if layer.slides == slides and layer.source is None:
                sources, targets = placed[parts[0].device]
                for slots in parts:
                    blocks = slots.view(len(slots) // BLOCK_SIZE, -1)
                    blocks.index_copy_(0, targets, blocks.index_select(0, sources))
