"""The paged KV cache, and what each attention layer asks of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from handrail.core.runner import BLOCK_SIZE


class AttentionParams(NamedTuple):
    """How a layer scores keys."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # for each head, a logit that takes weight and gives no value


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    query_heads: int
    heads: int  # of keys and values
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    params: AttentionParams

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.itemsize


class KVCache:
    """For each layer, keys and values of shape [slots, heads, size], on that layer's device.

    Never zeroed, so on a CPU a page becomes resident only when a token lands in it. A kernel must therefore read no
    slot that its sequence has not written, even under a mask: the slot may hold NaN, and 0 * NaN is NaN.
    """

    def __init__(self, layers: Sequence[AttentionLayer], blocks: int) -> None:
        self.spare_block = blocks
        slots = (blocks + 1) * BLOCK_SIZE
        self.keys = [torch.empty(slots, it.heads, it.key_size, dtype=it.dtype, device=it.device) for it in layers]
        self.values = [torch.empty(slots, it.heads, it.value_size, dtype=it.dtype, device=it.device) for it in layers]

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Each pair is (source, target)."""
        if not pairs:
            return
        ends = torch.tensor(pairs).T.contiguous()
        placed = {device: ends.to(device) for device in {keys.device for keys in self.keys}}
        for slots in (*self.keys, *self.values):
            sources, targets = placed[slots.device]
            blocks = slots.view(len(slots) // BLOCK_SIZE, -1)
            blocks.index_copy_(0, targets, blocks.index_select(0, sources))
