"""The KV cache: float32, block by block, so that only blocks that have been used take memory."""

from dataclasses import dataclass

import numpy as np

from handrail.core.runner import BLOCK_SIZE
from handrail.runners.fused.memory import address, reserve
from handrail.runners.fused.shape import Shape


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """In floats. A block has a page for each layer and head: keys[dimension, slot], then values[slot, dimension]."""

    shape: Shape

    @property
    def values(self) -> int:
        return BLOCK_SIZE * self.shape.head_size

    @property
    def page(self) -> int:
        return 2 * self.values

    @property
    def block_stride(self) -> int:
        """An odd number of pages, so that one head's pages spread over the processor's cache sets."""
        return (self.shape.layers * self.shape.kv_heads | 1) * self.page

    @property
    def bytes_per_token(self) -> int:
        return 4 * self.block_stride // BLOCK_SIZE


class Cache:
    def __init__(self, layout: CacheLayout, blocks: int) -> None:
        self._layout = layout
        self._blocks = reserve(4 * blocks * layout.block_stride).view(np.float32).reshape(blocks, -1)

    def layer_address(self, layer: int) -> int:
        return address(self._blocks) + 4 * layer * self._layout.shape.kv_heads * self._layout.page

    def copy(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]
