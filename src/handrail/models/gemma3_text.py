"""Gemma 3: Gemma 2 with norms on queries and keys in place of the cap on scores, and RoPE by the type of layer."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from handrail.models import gemma2
from handrail.models.base import FULL, SLIDING
from handrail.models.config import Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(gemma2.ModelArgs):
    vocab_size: int = 262_208
    max_position_embeddings: PositiveInt = 131_072
    final_logit_softcapping: PositiveFloat | None = None
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    sliding_window_pattern: PositiveInt = 6

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return replace(
            attention,
            soft_cap=None,  # transformers ignores the config's cap in this family
            q_norm=self.norm(f"{attention.name}.q_norm", attention.head_dim),
            k_norm=self.norm(f"{attention.name}.k_norm", attention.head_dim),
        )

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        return self.given_rope_by_layer_type(layer_type, self.rope_local_base_freq)


FACTS = Facts(
    overflows_float16=True,
    context_is_scaled=True,
    gguf=GGUFFacts(architecture="gemma3", gelu=True, sliding_period=6, wide_scale_layers=62),
)
