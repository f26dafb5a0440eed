"""Granite 3: Llama with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from dataclasses import replace

from pydantic import PositiveFloat

from handrail.models import llama
from handrail.models.config import Attention, DecoderLayer, ModelConfig
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(llama.ModelArgs):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # in place of 1 / sqrt(head_dim), not on top of it
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0  # a divisor

    def describe(self) -> ModelConfig:
        return replace(
            super().describe(), embedding_multiplier=self.embedding_multiplier, logit_multiplier=1 / self.logits_scaling
        )

    def layer(self, index: int) -> DecoderLayer:
        return replace(super().layer(index), residual_multiplier=self.residual_multiplier)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.attention_multiplier)


FACTS = Facts(gguf=GGUFFacts(architecture="granite", adjacent_rope=True, biases=True, multipliers=True))
