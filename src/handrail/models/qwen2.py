"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a sliding window that the later layers may have."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveInt

from handrail.models.base import FULL, SLIDING, BaseModelArgs, Flag
from handrail.models.config import Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(BaseModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, SLIDING}

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: Flag = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28  # despite its name, the first layer that has the window

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self.layer_type(index) == SLIDING else None
        return replace(super().attention(index), qkv_bias=True, sliding_window=window)

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.use_sliding_window and index >= (self.max_window_layers or 0) else FULL


FACTS = Facts(gguf=GGUFFacts(architecture="qwen2", biases=True, whole_heads=True))
