"""The config values that families share, and the plain decoder that they describe."""

from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt, TypeAdapter, model_validator

from handrail.models.config import (
    MLP,
    Activation,
    Attention,
    DecoderLayer,
    Experts,
    Linear,
    Mixture,
    ModelConfig,
    RMSNorm,
    Router,
)
from handrail.models.rope import ROPE_TYPES, RoPE

Flag = Annotated[bool, BeforeValidator(lambda value: value or False)]  # transformers 4.51 takes null as false
# transformers takes the number of experts under either name.
NumExperts = Annotated[PositiveInt, Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))]

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}


@cache
def _rope_validator(rope_type: str) -> TypeAdapter[RoPE]:
    return TypeAdapter(ROPE_TYPES.get(rope_type, RoPE))


class BaseModelArgs(BaseModel):
    """The config values of a plain decoder, from which `describe` builds its `ModelConfig`.

    Fields have config.json's names, in either version of transformers, and transformers' defaults. A family adds its
    own fields, and overrides the methods for the parts in which it differs.
    """

    known_layer_types: ClassVar[set[str]] = {FULL}
    partial_rotary: ClassVar[bool] = False  # whether the family follows partial_rotary_factor
    norm_offset: ClassVar[float] = 0.0
    renamings: ClassVar[tuple[tuple[str, str], ...]] = ()
    mrope_section: ClassVar[tuple[int, ...]] = ()  # the default, in a family whose images have positions on three axes
    mrope_interleaved: ClassVar[bool] = False  # fixed for the family, whatever the config says

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: Flag = False
    layer_types: list[str] | None = None
    per_layer_config: dict[int, dict[str, Any]] | None = None
    is_causal: bool | None = True
    rope_parameters: dict[str, Any] | None = None  # transformers 5 keeps the next four in here
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types leaves out some layers")
        if not self.head_dim and self.hidden_size < self.num_attention_heads:
            raise ValueError("there are more heads than hidden dimensions")
        return self

    @model_validator(mode="after")
    def _check_per_layer_config(self) -> Self:
        if self.per_layer_config:
            raise ValueError("some layers have options of their own")
        return self

    def describe(self) -> ModelConfig:
        return ModelConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            embeddings="model.embed_tokens.weight",
            layers=tuple(self.layer(index) for index in range(self.num_hidden_layers)),
            norm=self.norm("model.norm"),
            lm_head=Linear("lm_head", self.hidden_size, self.vocab_size, sensitive=True),
            tie_word_embeddings=self.tie_word_embeddings,
            renamings=self.renamings,
            unsupported=self.unsupported(),
        )

    def layer(self, index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(self.name(index, "input_layernorm")),
            attention=self.attention(index),
            mlp_norm=self.norm(self.name(index, "post_attention_layernorm")),
            mlp=self.feed_forward(index),
        )

    def attention(self, index: int) -> Attention:
        head_dim = self.head_size(index)
        return Attention(
            name=self.name(index, "self_attn"),
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=self.rope(index),
        )

    def feed_forward(self, index: int) -> MLP | Mixture:
        return self.mlp(index)

    def mlp(self, index: int) -> MLP:
        return MLP(self.name(index, "mlp"), self.hidden_size, self.intermediate_size, self.activation())

    def mixture(self, router: str, experts: str, num_experts: int, top_k: int, size: int) -> Mixture:
        """Return a plain mixture, given the names of its two modules and the intermediate size of one expert."""
        if top_k > num_experts:
            raise ValueError("a token takes more experts than there are")
        stack = Experts(experts, self.hidden_size, size, self.activation(), num_experts=num_experts)
        return Mixture(Router(router, self.hidden_size, num_experts), stack, top_k)

    def activation(self) -> Activation:
        return _ACTIVATIONS.get(self.hidden_act, "silu")

    def norm(self, name: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, size or self.hidden_size, self.rms_norm_eps, self.norm_offset)

    def name(self, index: int, module: str) -> str:
        return f"model.layers.{index}.{module}"

    def head_size(self, index: int) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> str:
        """Return a layer's type for a config that has no `layer_types`."""
        return FULL

    def rope(self, index: int) -> RoPE:
        options = self.rope_options(index)
        share = options["partial_rotary_factor"] if self.partial_rotary else 1
        dim = int(self.head_size(index) * float(share))
        return _rope_validator(str(options["rope_type"])).validate_python(options | {"dim": dim})

    def rope_options(self, index: int) -> dict[str, Any]:
        """Return a layer's RoPE options in one flat dict, with the defaults that several types of RoPE share."""
        given = {name: value for name, value in self.given_rope(self.layer_type(index)).items() if value is not None}
        original = self.original_max_position_embeddings or given.get("original_max_position_embeddings")
        original = original or self.max_position_embeddings
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "mrope_section": self.mrope_section,
        }
        if given.get("rope_type", defaults["rope_type"]) in ("yarn", "longrope"):
            defaults["factor"] = self.max_position_embeddings / float(original)
        fixed = {"original_max_position_embeddings": original, "mrope_interleaved": self.mrope_interleaved}
        return defaults | given | fixed

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        """Return the RoPE options that the config gives for a type of layer, without defaults."""
        options = self.rope_parameters or self.rope_scaling or {}
        return options.get(FULL) or options

    def given_rope_by_layer_type(self, layer_type: str, sliding_theta: float) -> dict[str, Any]:
        """Return a layer type's RoPE options, where `rope_theta` and `rope_scaling` apply only to full attention.

        Sliding layers get `sliding_theta`, unless `rope_parameters` has a value for them.
        """
        options = (self.rope_parameters or {}).get(layer_type) or {"rope_type": "default"}
        if layer_type == SLIDING:
            return {"rope_theta": sliding_theta, **options}
        return {**options, **(self.rope_scaling or {})}

    def unsupported(self) -> str | None:
        """Return the name of an option in the config that the description cannot express, or None."""
        if self.hidden_act not in _ACTIVATIONS:
            return f"hidden_act {self.hidden_act}"
        if unknown := set(self.layer_types or ()) - self.known_layer_types:
            return f"layer_types {sorted(unknown)}"
        for rope in map(self.rope_options, range(self.num_hidden_layers)):
            if rope["rope_type"] not in ROPE_TYPES:
                return f"RoPE of type {rope['rope_type']}"
            if rope["partial_rotary_factor"] != 1 and not self.partial_rotary and rope["rope_type"] != "proportional":
                return "partial_rotary_factor"
        if self.is_causal is False:
            return "attention that is not causal"
        return None


class WrapperArgs(BaseModel):
    """The config values of a multimodal model. Only its text model is described."""

    text_args: ClassVar[type[BaseModelArgs]]

    text_config: dict[str, Any]
    tie_word_embeddings: Flag = False

    def text(self) -> BaseModelArgs:
        return self.text_args.model_validate(self.text_config)

    def text_of(self, **families: type[BaseModelArgs]) -> BaseModelArgs:
        """Parse the text model's values as the family that its `model_type` names, or else as the first family."""
        if not (text_args := families.get(self.text_config.get("model_type", next(iter(families))))):
            raise ValueError("the text part is of another family")
        return text_args.model_validate(self.text_config)

    def describe(self) -> ModelConfig:
        return replace(self.text().describe(), tie_word_embeddings=self.tie_word_embeddings)
