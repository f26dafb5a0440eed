"""Gemma 4: Gemma 3 with larger heads in its full layers, and later layers that may borrow keys and values.

The small models also give each layer an embedding of its own, and the mixture has experts beside each layer's MLP.
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from handrail.models import gemma3_text
from handrail.models.base import FULL, SLIDING, Flag
from handrail.models.config import (
    MLP,
    Attention,
    DecoderLayer,
    ExpertBranch,
    Linear,
    Mixture,
    ModelConfig,
    PerLayerEmbeddings,
    PerLayerInput,
    Tensor,
)

_ROPE: dict[str, Any] = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


class ModelArgs(gemma3_text.ModelArgs):
    norm_offset: ClassVar[float] = 0.0

    vocab_size: int = 262_144
    num_hidden_layers: int = 30
    sliding_window: int | None = 512
    global_head_dim: PositiveInt = 512  # this and the next are the older form of per_layer_config
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: Flag = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: Flag = False
    vocab_size_per_layer_input: int = 262_144
    hidden_size_per_layer_input: int | None = 256
    enable_moe_block: Flag = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_per_layer_config(self) -> Self:
        for options in (self.per_layer_config or {}).values():
            for name, size in options.items():
                if name not in ("head_dim", "num_key_value_heads") or not isinstance(size, int) or size < 1:
                    raise ValueError("some layers have options of their own, beside the sizes of their heads")
        return self

    def describe(self) -> ModelConfig:
        described = super().describe()
        borrowers = (attention.name for attention in described.attentions if attention.kv_layer is not None)
        return replace(
            described,
            per_layer_embeddings=self._per_layer_embeddings(),
            spare=tuple(
                f"{name}.{module}" for name in borrowers for module in ("k_proj", "v_proj", "k_norm", "v_norm")
            ),
        )

    def layer(self, index: int) -> DecoderLayer:
        layer = replace(super().layer(index), scalar=Tensor(self.name(index, "layer_scalar"), (1,)))
        if not (size := self.hidden_size_per_layer_input):
            return layer
        per_layer_input = PerLayerInput(
            gate=Linear(self.name(index, "per_layer_input_gate"), self.hidden_size, size),
            activation=self.activation(),
            projection=Linear(self.name(index, "per_layer_projection"), size, self.hidden_size),
            norm=self.norm(self.name(index, "post_per_layer_input_norm")),
        )
        return replace(layer, per_layer_input=per_layer_input)

    def attention(self, index: int) -> Attention:
        attention, kv_layer = super().attention(index), self._kv_layer(index)
        return replace(
            attention,
            num_kv_heads=self._own_sizes(index).get("num_key_value_heads", attention.num_kv_heads),
            scale=1.0,
            k_norm=attention.k_norm if kv_layer is None else None,
            v_norm_eps=self.rms_norm_eps,
            k_eq_v=self.attention_k_eq_v and self.layer_type(index) == FULL,
            kv_layer=kv_layer,
        )

    def feed_forward(self, index: int) -> MLP | Mixture:
        if not self.enable_moe_block:
            return self.mlp(index)
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("the sizes of the mixture are missing")
        names = self.name(index, "router.proj"), self.name(index, "experts")
        mixture = self.mixture(*names, self.num_experts, self.top_k_experts, self.moe_intermediate_size)
        branch = ExpertBranch(
            router_scale=Tensor(self.name(index, "router.scale"), (self.hidden_size,)),
            expert_scales=Tensor(self.name(index, "router.per_expert_scale"), (self.num_experts,)),
            norm=self.norm(self.name(index, "pre_feedforward_layernorm_2")),
            post_norm=self.norm(self.name(index, "post_feedforward_layernorm_2")),
            shared_post_norm=self.norm(self.name(index, "post_feedforward_layernorm_1")),
        )
        return replace(mixture, router=replace(mixture.router, is_bare=False), shared=self.mlp(index), branch=branch)

    def mlp(self, index: int) -> MLP:
        wide = self.use_double_wide_mlp and self._kv_layer(index) is not None
        return replace(super().mlp(index), intermediate_size=self.intermediate_size * (2 if wide else 1))

    def head_size(self, index: int) -> int:
        return self._own_sizes(index).get("head_dim", super().head_size(index))

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        return dict((self.rope_parameters or _ROPE).get(layer_type) or {"rope_type": "none"})

    def _own_sizes(self, index: int) -> dict[str, int]:
        """Return the head size and the number of key heads of a layer, where they differ from the model's."""
        if "per_layer_config" in self.model_fields_set:
            return (self.per_layer_config or {}).get(index, {})
        if self.layer_type(index) != FULL:
            return {}
        if self.attention_k_eq_v and self.num_global_key_value_heads:
            return {"head_dim": self.global_head_dim, "num_key_value_heads": self.num_global_key_value_heads}
        return {"head_dim": self.global_head_dim}

    def _kv_layer(self, index: int) -> int | None:
        """Return the layer whose keys and values this layer reads, or None if it has its own.

        That is the last layer of the same type that has keys and values.
        """
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if index in owners:
            return None
        alike = [owner for owner in owners if self.layer_type(owner) == self.layer_type(index)]
        if not alike or self._own_sizes(alike[-1]) != self._own_sizes(index):
            raise ValueError("a layer has none to borrow keys and values from")
        return alike[-1]

    def _per_layer_embeddings(self) -> PerLayerEmbeddings | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        width = self.num_hidden_layers * size
        return PerLayerEmbeddings(
            table=Tensor("model.embed_tokens_per_layer.weight", (self.vocab_size_per_layer_input, width)),
            projection=Linear("model.per_layer_model_projection", self.hidden_size, width),
            norm=self.norm("model.per_layer_projection_norm", size),
        )
