"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and clamped gates."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from handrail.models.base import FULL, SLIDING, BaseModelArgs, Flag, NumExperts
from handrail.models.config import Attention, ClampedSwiGLU, Mixture, Tensor
from handrail.models.facts import Facts

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class ModelArgs(BaseModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, SLIDING}

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150_000.0
    sliding_window: int | None = 128
    attention_bias: Flag = True
    num_local_experts: NumExperts = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            sliding_window=self.sliding_window if self.layer_type(index) == SLIDING else None,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
            sinks=Tensor(self.name(index, "self_attn.sinks"), (self.num_attention_heads,)),
        )

    def feed_forward(self, index: int) -> Mixture:
        names = self.name(index, "mlp.router"), self.name(index, "mlp.experts")
        mixture = self.mixture(*names, self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
        clamped = ClampedSwiGLU(self.swiglu_alpha, self.swiglu_limit)
        experts = replace(mixture.experts, bias=True, transposed=True, interleaved=True, clamped=clamped)
        return replace(mixture, router=replace(mixture.router, bias=True), experts=experts)

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        return super().given_rope(layer_type) or _YARN


FACTS = Facts(overflows_float16=True)
