"""Llama 1 to 3, and the many models that keep its architecture."""

from dataclasses import replace

from handrail.models.base import BaseModelArgs, Flag
from handrail.models.config import MLP, Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(BaseModelArgs):
    attention_bias: Flag = False
    mlp_bias: Flag = False

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=self.attention_bias, o_bias=self.attention_bias)

    def mlp(self, index: int) -> MLP:
        return replace(super().mlp(index), bias=self.mlp_bias)


FACTS = Facts(gguf=GGUFFacts(architecture="llama", adjacent_rope=True, rope_factors=True, biases=True))
