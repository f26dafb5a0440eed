"""Mistral: no biases, and the same sliding window, if any, in every layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from handrail.models.base import SLIDING, BaseModelArgs
from handrail.models.config import Attention


class ModelArgs(BaseModelArgs):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: int | None = 4096

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sliding_window=self.sliding_window)


def as_auto_config_reads(saved: Mapping[str, Any], has_ministral: bool) -> dict[str, Any]:
    """Return config.json's values as AutoConfig takes them: a Mistral that lists its layer types is a Ministral."""
    values = dict(saved)
    if values.get("model_type") != "mistral" or not isinstance(layer_types := values.get("layer_types"), list):
        return values
    if not has_ministral:  # an older transformers can still follow a list in which no layer slides
        return values | {"sliding_window": None} if layer_types and SLIDING not in layer_types else values
    hidden_size, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if not values.get("head_dim") and isinstance(hidden_size, int) and isinstance(heads, int) and heads:
        values["head_dim"] = hidden_size // heads  # Mistral's default, which Ministral's class lacks
    return values | {"model_type": "ministral"}
