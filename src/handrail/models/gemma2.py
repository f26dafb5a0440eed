"""Gemma 2: a norm before and after each part, GELU, soft caps, and a sliding window in every other layer."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from handrail.models.base import FULL, SLIDING, BaseModelArgs, Flag
from handrail.models.config import Attention, DecoderLayer, ModelConfig
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(BaseModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, SLIDING}
    norm_offset: ClassVar[float] = 1.0

    vocab_size: int = 256_000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 8192
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: Flag = True
    attention_bias: Flag = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: int | None = 4096
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    use_bidirectional_attention: bool | str | None = None

    def describe(self) -> ModelConfig:
        return replace(
            super().describe(), embedding_multiplier=self.hidden_size**0.5, logit_soft_cap=self.final_logit_softcapping
        )

    def layer(self, index: int) -> DecoderLayer:
        return replace(
            super().layer(index),
            post_attention_norm=self.norm(self.name(index, "post_attention_layernorm")),
            mlp_norm=self.norm(self.name(index, "pre_feedforward_layernorm")),
            post_mlp_norm=self.norm(self.name(index, "post_feedforward_layernorm")),
        )

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            scale=self.query_pre_attn_scalar**-0.5,
            sliding_window=self.sliding_window if self.layer_type(index) == SLIDING else None,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
            soft_cap=self.attn_logit_softcapping,
        )

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def unsupported(self) -> str | None:
        if self.use_bidirectional_attention not in (None, False, "vision"):
            return "attention that is not causal"
        return super().unsupported()


def _not_in_gguf(model: ModelConfig) -> str | None:
    if not model.tie_word_embeddings:
        return "an output layer that differs from the embeddings"
    has_caps = model.logit_soft_cap and all(each.soft_cap for each in model.attentions)
    return None if has_caps else "scores or logits without a soft cap"


FACTS = Facts(
    overflows_float16=True,
    gguf=GGUFFacts(architecture="gemma2", gelu=True, sliding_period=2, wide_scale_layers=46, unsupported=_not_in_gguf),
)
