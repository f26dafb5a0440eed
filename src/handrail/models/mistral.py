"""Mistral: no biases, and the same sliding window, if any, in every layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from handrail.models import llama
from handrail.models.base import SLIDING, BaseModelArgs
from handrail.models.config import Attention
from handrail.models.facts import Facts


class ModelArgs(BaseModelArgs):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: int | None = 4096

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sliding_window=self.sliding_window)


def _auto_config(saved: Mapping[str, Any], installed: Callable[[str], bool]) -> dict[str, Any]:
    """Return config.json's values as AutoConfig takes them: a Mistral that lists its layer types is a Ministral."""
    values = dict(saved)
    if not isinstance(layer_types := values.get("layer_types"), list):
        return values
    if not installed("ministral"):  # an older transformers can still follow a list in which no layer slides
        return values | {"sliding_window": None} if layer_types and SLIDING not in layer_types else values
    hidden_size, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if not values.get("head_dim") and isinstance(hidden_size, int) and isinstance(heads, int) and heads:
        values["head_dim"] = hidden_size // heads  # Mistral's default, which Ministral's class lacks
    return values | {"model_type": "ministral"}


FACTS = Facts(auto_config=_auto_config, gguf=llama.FACTS.gguf)
