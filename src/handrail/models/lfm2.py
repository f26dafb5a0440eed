"""LFM2: most layers have a short gated convolution in place of attention."""

from dataclasses import replace
from typing import ClassVar

from pydantic import AliasChoices, Field, PositiveInt

from handrail.models.base import FULL, BaseModelArgs, Flag
from handrail.models.config import MLP, Attention, DecoderLayer, ModelConfig, ShortConv
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts

_CONV = "conv"


class ModelArgs(BaseModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, _CONV}

    intermediate_size: int = Field(validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128_000
    rms_norm_eps: float = Field(1e-5, validation_alias="norm_eps")
    rope_theta: float = 1_000_000.0
    tie_word_embeddings: Flag = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    conv_bias: Flag = False
    conv_size: int = Field(3, validation_alias="conv_L_cache", ge=2)
    block_auto_adjust_ff_dim: Flag = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: PositiveInt = 256
    full_attn_idxs: list[int] | None = None  # the older form of layer_types

    def describe(self) -> ModelConfig:
        return replace(super().describe(), norm=self.norm("model.embedding_norm"))

    def layer(self, index: int) -> DecoderLayer:
        conv = ShortConv(self.name(index, "conv"), self.hidden_size, self.conv_size, self.conv_bias)
        return DecoderLayer(
            attention_norm=self.norm(self.name(index, "operator_norm")),
            attention=conv if self.layer_type(index) == _CONV else self.attention(index),
            mlp_norm=self.norm(self.name(index, "ffn_norm")),
            mlp=self.mlp(index),
        )

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        q_norm, k_norm = (self.norm(f"{attention.name}.{each}_layernorm", attention.head_dim) for each in "qk")
        return replace(attention, q_norm=q_norm, k_norm=k_norm, o_name="out_proj")

    def mlp(self, index: int) -> MLP:
        size = int(2 * self.intermediate_size / 3) if self.block_auto_adjust_ff_dim else self.intermediate_size
        if self.block_auto_adjust_ff_dim and self.block_ffn_dim_multiplier is not None:
            size = -(-int(self.block_ffn_dim_multiplier * size) // self.block_multiple_of) * self.block_multiple_of
        return MLP(self.name(index, "feed_forward"), self.hidden_size, size, "silu", names=("w1", "w3", "w2"))

    def default_layer_type(self, index: int) -> str:
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else _CONV


FACTS = Facts(gguf=GGUFFacts(architecture="lfm2", whole_heads=True, final_norm="token_embd_norm"))
