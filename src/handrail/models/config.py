"""The one description of a model, from which come its tensors' shapes, its memory needs and the `fused` program.

Each part carries the name that transformers gives its module.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Linear:
    name: str
    in_features: int
    out_features: int
    bias: bool = False

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        bias = {f"{self.name}.bias": (self.out_features,)} if self.bias else {}
        return {f"{self.name}.weight": (self.out_features, self.in_features), **bias}


@dataclass(frozen=True)
class RMSNorm:
    name: str
    size: int
    eps: float

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}.weight": (self.size,)}


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class RoPE:
    """Turns all of a head's dimensions, in pairs that lie half a head apart."""

    theta: float
    scaling: LinearScaling | Llama3Scaling | None = None


@dataclass(frozen=True)
class Attention:
    """Causal, with query heads in groups that share a key and a value head."""

    name: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # of the scores, before the softmax
    rope: RoPE | None
    sliding_window: int | None = None  # how many positions a token sees, its own included
    qkv_bias: bool = False
    o_bias: bool = False
    q_norm: RMSNorm | None = None  # of each head, before RoPE
    k_norm: RMSNorm | None = None

    @property
    def q_proj(self) -> Linear:
        return Linear(f"{self.name}.q_proj", self.hidden_size, self.num_heads * self.head_dim, self.qkv_bias)

    @property
    def k_proj(self) -> Linear:
        return Linear(f"{self.name}.k_proj", self.hidden_size, self.num_kv_heads * self.head_dim, self.qkv_bias)

    @property
    def v_proj(self) -> Linear:
        return Linear(f"{self.name}.v_proj", self.hidden_size, self.num_kv_heads * self.head_dim, self.qkv_bias)

    @property
    def o_proj(self) -> Linear:
        return Linear(f"{self.name}.o_proj", self.num_heads * self.head_dim, self.hidden_size, self.o_bias)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim

    def modules(self) -> list[Linear | RMSNorm]:
        norms = [norm for norm in (self.q_norm, self.k_norm) if norm]
        return [*norms, self.q_proj, self.k_proj, self.v_proj, self.o_proj]


@dataclass(frozen=True)
class MLP:
    """down_proj(silu(gate_proj(x)) * up_proj(x))"""

    name: str
    hidden_size: int
    intermediate_size: int
    bias: bool = False

    @property
    def gate_proj(self) -> Linear:
        return Linear(f"{self.name}.gate_proj", self.hidden_size, self.intermediate_size, self.bias)

    @property
    def up_proj(self) -> Linear:
        return Linear(f"{self.name}.up_proj", self.hidden_size, self.intermediate_size, self.bias)

    @property
    def down_proj(self) -> Linear:
        return Linear(f"{self.name}.down_proj", self.intermediate_size, self.hidden_size, self.bias)

    def modules(self) -> list[Linear | RMSNorm]:
        return [self.gate_proj, self.up_proj, self.down_proj]


@dataclass(frozen=True)
class DecoderLayer:
    """Attention and then the MLP each read a norm of the hidden state, and add their result to the hidden state."""

    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: MLP
    residual_multiplier: float = 1.0  # of each result, before it is added

    def modules(self) -> list[Linear | RMSNorm]:
        return [self.attention_norm, self.mlp_norm, *self.attention.modules(), *self.mlp.modules()]


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    embeddings: str  # the tensor's name
    layers: tuple[DecoderLayer, ...]
    norm: RMSNorm
    lm_head: Linear
    tie_word_embeddings: bool
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    # An option of the config that this description leaves out, so that it must not be run. Its shapes still hold.
    unsupported: str | None = None

    @property
    def output(self) -> str:
        """The name of the output layer's tensor, which a file leaves out if it is tied to the embeddings."""
        return f"{self.lm_head.name}.weight"

    @property
    def linears(self) -> frozenset[str]:
        return frozenset(module.name for module in self.modules() if isinstance(module, Linear))

    @property
    def kv_values_per_token(self) -> int:
        return sum(layer.attention.kv_values_per_token for layer in self.layers)

    def modules(self) -> list[Linear | RMSNorm]:
        return [*(module for layer in self.layers for module in layer.modules()), self.norm, self.lm_head]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """With the output layer, tied or not."""
        shapes = {name: shape for module in self.modules() for name, shape in module.tensor_shapes().items()}
        return shapes | {self.embeddings: (self.vocab_size, self.hidden_size)}
