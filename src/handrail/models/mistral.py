"""Mistral: no biases, and the same sliding window, if any, in every layer."""

from dataclasses import replace

from pydantic import PositiveInt

from handrail.models.base import BaseModelArgs
from handrail.models.config import Attention


class ModelArgs(BaseModelArgs):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: int | None = 4096

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sliding_window=self.sliding_window)
