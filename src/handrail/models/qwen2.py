"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a sliding window that the later layers may have."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveInt

from handrail.models.base import BaseModelArgs, Flag
from handrail.models.config import Attention


class ModelArgs(BaseModelArgs):
    known_layer_types: ClassVar[set[str]] = {"full_attention", "sliding_attention"}

    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: Flag = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28  # despite its name, the first layer that has the window

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self._slides(index) else None
        return replace(super().attention(index), qkv_bias=True, sliding_window=window)

    def _slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return self.use_sliding_window and index >= (self.max_window_layers or 0)
