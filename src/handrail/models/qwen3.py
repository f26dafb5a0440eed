"""Qwen3: Qwen2 with a norm on each head's query and key, and biases only if the config asks for them."""

from dataclasses import replace

from pydantic import PositiveInt

from handrail.models import qwen2
from handrail.models.base import Flag
from handrail.models.config import Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(qwen2.ModelArgs):
    head_dim: PositiveInt | None = 128
    attention_bias: Flag = False

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return replace(
            attention,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
            q_norm=self.norm(f"{attention.name}.q_norm", attention.head_dim),
            k_norm=self.norm(f"{attention.name}.k_norm", attention.head_dim),
        )


FACTS = Facts(gguf=GGUFFacts(architecture="qwen3"))
