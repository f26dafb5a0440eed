"""The memory of the engine's KV blocks, window blocks and recurrent states. It is resident once used."""

import numpy as np
from numpy.typing import NDArray

from handrail.core.runner import BLOCK_SIZE, Work, blocks_for
from handrail.models.config import Attention, ModelConfig
from handrail.planning.cache_layout import CacheSize, KvDtype, fused_layout, page_bytes
from handrail.runners.fused.memory import reserve

Slots = NDArray[np.float32]  # [block or state slot, word]; `kernels.pages` says what the words of a block mean


class FusedCache:
    def __init__(self, config: ModelConfig, size: CacheSize, dtype: KvDtype) -> None:
        self.dtype, layout = dtype, fused_layout(config, dtype)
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
                width = attention.num_kv_heads * page_bytes(dtype, attention.head_dim) // 4
            else:
                self.layers.append(self.layers[attention.kv_layer])
                continue
            start = used.get(id(slots), 0)
            self.layers.append(slots[:, start : start + width])
            used[id(slots)] = start + width

    def prepare(self, work: Work) -> None:
        """Check the bounds of the work's blocks and states, as the kernels do not, and make its block copies."""
        blocks = blocks_for(work.start + work.size)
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


def _slots(count: int, size: int) -> Slots:
    return reserve(count * size).view(np.float32).reshape(count, size // 4)
