"""Qwen3.5: three layers in four are Gated DeltaNets, and the fourth is Qwen3's attention with a gate."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveInt

from handrail.models import qwen3
from handrail.models.base import FULL
from handrail.models.config import Attention, DecoderLayer, GatedDeltaNet
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts

_LINEAR = "linear_attention"


class ModelArgs(qwen3.ModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, _LINEAR}
    partial_rotary: ClassVar[bool] = True
    norm_offset: ClassVar[float] = 1.0
    mrope_section: ClassVar[tuple[int, ...]] = (11, 11, 10)
    mrope_interleaved: ClassVar[bool] = True

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    def layer(self, index: int) -> DecoderLayer:
        if self.layer_type(index) != _LINEAR:
            return super().layer(index)
        delta_net = GatedDeltaNet(
            name=self.name(index, "linear_attn"),
            hidden_size=self.hidden_size,
            num_key_heads=self.linear_num_key_heads,
            num_value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )
        return replace(super().layer(index), attention=delta_net)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), gated=True)

    def default_layer_type(self, index: int) -> str:
        return _LINEAR if (index + 1) % self.full_attention_interval else FULL

    def unsupported(self) -> str | None:
        if self.hidden_act not in ("silu", "swish"):  # the convolution uses this activation too
            return f"hidden_act {self.hidden_act}"
        if self.linear_num_value_heads % self.linear_num_key_heads:
            return "value heads that do not divide among the key heads"
        return super().unsupported()


FACTS = Facts(gguf=GGUFFacts(architecture="qwen35", mlp_norm="post_attention_norm"))
