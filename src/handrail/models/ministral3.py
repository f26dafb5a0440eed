"""Ministral 3: Mistral with YaRN, and with queries that grow beyond the original context."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from handrail.models import mistral
from handrail.models.config import Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts
from handrail.models.rope import QueryScaling

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class ModelArgs(mistral.ModelArgs):
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262_144
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None

    def attention(self, index: int) -> Attention:
        options = self.rope_options(index)
        beta, period = options.get("llama_4_scaling_beta", 0), options["original_max_position_embeddings"]
        return replace(super().attention(index), query_scaling=QueryScaling(float(beta), int(period)) if beta else None)

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        return super().given_rope(layer_type) or _ROPE


FACTS = Facts(gguf=GGUFFacts(architecture="mistral3", adjacent_rope=True))
