"""The config values that families share, and the plain decoder that they describe."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, PositiveInt, TypeAdapter, model_validator

from handrail.models.config import (
    MLP,
    Attention,
    DecoderLayer,
    Linear,
    LinearScaling,
    Llama3Scaling,
    ModelConfig,
    RMSNorm,
    RoPE,
)

Flag = Annotated[bool, BeforeValidator(lambda value: value or False)]  # transformers 4.51 takes null as false

_ROPE_SCALINGS: dict[str, TypeAdapter[Any]] = {
    "linear": TypeAdapter(LinearScaling),
    "llama3": TypeAdapter(Llama3Scaling),
}


class BaseModelArgs(BaseModel):
    """Fields have config.json's names, in either version of transformers, and transformers' defaults.

    A family adds its own fields, and overrides the methods for the parts in which it differs.
    """

    known_layer_types: ClassVar[set[str]] = {"full_attention"}

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: Flag = False
    layer_types: list[str] | None = None
    is_causal: bool | None = True
    rope_parameters: dict[str, Any] | None = None  # transformers 5 keeps the next three in here
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types leaves out some layers")
        if not self.head_dim and self.hidden_size < self.num_attention_heads:
            raise ValueError("there are more heads than hidden dimensions")
        return self

    def describe(self) -> ModelConfig:
        return ModelConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            embeddings="model.embed_tokens.weight",
            layers=tuple(self.layer(index) for index in range(self.num_hidden_layers)),
            norm=self.norm("model.norm"),
            lm_head=Linear("lm_head", self.hidden_size, self.vocab_size),
            tie_word_embeddings=self.tie_word_embeddings,
            unsupported=self.unsupported(),
        )

    def layer(self, index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(f"model.layers.{index}.input_layernorm"),
            attention=self.attention(index),
            mlp_norm=self.norm(f"model.layers.{index}.post_attention_layernorm"),
            mlp=self.mlp(index),
        )

    def attention(self, index: int) -> Attention:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return Attention(
            name=f"model.layers.{index}.self_attn",
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=self.rope(),
        )

    def mlp(self, index: int) -> MLP:
        return MLP(f"model.layers.{index}.mlp", self.hidden_size, self.intermediate_size)

    def norm(self, name: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, size or self.hidden_size, self.rms_norm_eps)

    def rope(self) -> RoPE:
        options = self._rope_options()
        scaling = _ROPE_SCALINGS.get(options["rope_type"])
        return RoPE(options["rope_theta"], scaling.validate_python(options) if scaling else None)

    def unsupported(self) -> str | None:
        rope = self._rope_options()
        if self.hidden_act not in ("silu", "swish"):
            return f"hidden_act {self.hidden_act}"
        if rope["rope_type"] not in ("default", *_ROPE_SCALINGS):
            return f"RoPE of type {rope['rope_type']}"
        if (rope.get("partial_rotary_factor") or self.partial_rotary_factor or 1) != 1:
            return "partial_rotary_factor"
        if unknown := set(self.layer_types or ()) - self.known_layer_types:
            return f"layer_types {sorted(unknown)}"
        if self.is_causal is False:
            return "attention that is not causal"
        return None

    def _rope_options(self) -> dict[str, Any]:
        """In one flat dict, which always has `rope_type` and `rope_theta`."""
        options = self.rope_parameters or self.rope_scaling or {}
        options = options.get("full_attention") or options
        return {"rope_type": options.get("type", "default"), "rope_theta": self.rope_theta, **options}
