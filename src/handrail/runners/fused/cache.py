"""The memory of the engine's KV blocks, window blocks and recurrent states. It is float32, and resident once used."""

import numpy as np
from numpy.typing import NDArray

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.models.config import Attention, ModelConfig
from handrail.planning.cache_layout import CacheLayout, CacheSize
from handrail.runners.fused.memory import reserve

Slots = NDArray[np.float32]  # [block or state slot, value]


class FusedCache:
    def __init__(self, config: ModelConfig, size: CacheSize) -> None:
        layout = cache_layout(config)
        self.blocks = _slots(size.num_blocks, BLOCK_SIZE * layout.token_bytes)
        self.window_blocks = _slots(size.num_window_blocks, BLOCK_SIZE * layout.window_token_bytes)
        self.states = _slots(size.num_states + 1, layout.state_bytes)
        self.empty_state = size.num_states  # a slot that stays zero

        self.layers: list[Slots] = []  # for each layer, a view of its columns in every block or state
        used: dict[int, int] = {}
        for attention in (layer.attention for layer in config.layers):
            if not isinstance(attention, Attention):
                slots, width = self.states, attention.state_values
            elif attention.kv_layer is None:
                slots = self.window_blocks if attention.sliding_window else self.blocks
                width = BLOCK_SIZE * attention.kv_values_per_token
            else:
                self.layers.append(self.layers[attention.kv_layer])
                continue
            start = used.get(id(slots), 0)
            self.layers.append(slots[:, start : start + width])
            used[id(slots)] = start + width

    def prepare(self, work: Work) -> None:
        """Check the bounds of the work's blocks and states, as the kernels do not, and make its block copies."""
        blocks = -(-(work.start + work.size) // BLOCK_SIZE)
        for slots, table, copy in (
            (self.blocks, work.block_table, work.copy),
            (self.window_blocks, work.window_table, work.window_copy),
        ):
            if slots.size and (len(table) < blocks or not 0 <= min(table) <= max(table) < len(slots)):
                raise IndexError("a block lies outside the cache")
            if copy:
                slots[copy[1]] = slots[copy[0]]
        states = (work.state_source or 0, *(slot for _, slot in work.state_targets))
        if self.states.size and not 0 <= min(states) <= max(states) < self.empty_state:
            raise IndexError("a state lies outside the cache")


def cache_layout(config: ModelConfig) -> CacheLayout:
    return CacheLayout(
        token_bytes=_token_bytes([each for each in config.attentions if not each.sliding_window]),
        window_token_bytes=_token_bytes([each for each in config.attentions if each.sliding_window]),
        sliding_window=config.sliding_window,
        state_bytes=4 * config.state_values,
    )


def _token_bytes(attentions: list[Attention]) -> int:
    """Return the bytes that one token's keys and values take in these layers, with padding.

    A page is one head's keys and values in one block. A block is padded to an odd number of pages, so that one head's
    pages in successive blocks fall into different sets of the processor's cache.
    """
    if not attentions:
        return 0
    page = 2 * max(attention.head_dim for attention in attentions)
    return 4 * page * (-(-sum(attention.kv_values_per_token for attention in attentions) // page) | 1)


def _slots(count: int, size: int) -> Slots:
    return reserve(count * size).view(np.float32).reshape(count, size // 4)
