"""OLMo 2: a norm after each part and none before it, and norms on all heads' queries and keys together."""

from dataclasses import replace

from handrail.models.base import BaseModelArgs, Flag
from handrail.models.config import Attention, DecoderLayer
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(BaseModelArgs):
    rms_norm_eps: float = 1e-5
    attention_bias: Flag = False

    def layer(self, index: int) -> DecoderLayer:
        return replace(
            super().layer(index),
            attention_norm=None,
            mlp_norm=None,
            post_attention_norm=self.norm(self.name(index, "post_attention_layernorm")),
            post_mlp_norm=self.norm(self.name(index, "post_feedforward_layernorm")),
        )

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return replace(
            attention,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
            q_norm=self.norm(f"{attention.name}.q_norm", attention.num_heads * attention.head_dim),
            k_norm=self.norm(f"{attention.name}.k_norm", attention.num_kv_heads * attention.head_dim),
        )


FACTS = Facts(gguf=GGUFFacts(architecture="olmo2", never_tied=True, whole_heads=True))
