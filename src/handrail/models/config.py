"""The one description of a model, from which come its tensors' shapes, its memory needs and the `fused` program.

Each part carries the name that transformers gives its module.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from handrail.models.rope import QueryScaling, RoPE

Shapes = dict[str, tuple[int, ...]]
Activation = Literal["silu", "gelu"]  # GELU in its form with tanh

SCORE = "score.weight"  # a classifier's output layer
SCORE_BIAS = "score.bias"  # which only a reward model's value head has


@dataclass(frozen=True)
class Linear:
    name: str
    in_features: int
    out_features: int
    bias: bool = False
    part: range | None = None  # this projection's outputs, where one layer holds several projections
    sensitive: bool = False  # rounding harms the layer more than most, so it keeps at least 8 bits

    @property
    def outputs(self) -> range:
        return self.part or range(self.out_features)

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight"

    @property
    def bias_name(self) -> str:
        return f"{self.name}.bias"

    @property
    def num_matrices(self) -> int:
        return 1

    @property
    def is_module(self) -> bool:
        """Return whether transformers 5 builds it as one of torch's linear layers, and not as a bare parameter."""
        return True

    def tensor_shapes(self) -> Shapes:
        bias = {self.bias_name: (self.out_features,)} if self.bias else {}
        return {self.weight_name: (self.out_features, self.in_features), **bias}


@dataclass(frozen=True, kw_only=True)
class Router(Linear):
    """The projection that scores a mixture's experts. It is never rounded, as a small error picks another expert."""

    is_bare: bool = True

    @property
    def is_module(self) -> bool:
        return not self.is_bare


@dataclass(frozen=True, kw_only=True)
class ExpertLinear(Linear):
    """The same projection of all of a layer's experts, stacked in one parameter called `name`."""

    num_experts: int
    own_name: str  # the layer's name within one expert, in a file that stores each expert by itself
    transposed: bool = False  # the parameter is [expert, input, output]

    @property
    def weight_name(self) -> str:
        return self.name

    @property
    def bias_name(self) -> str:
        return f"{self.name}_bias"

    @property
    def num_matrices(self) -> int:
        return self.num_experts

    @property
    def is_module(self) -> bool:
        return False

    def of_expert(self, expert: int) -> Linear:
        """Return one expert's layer, as it is in a file that stores each expert by itself."""
        name = f"{self.name.rpartition('.')[0]}.{expert}.{self.own_name}"
        return Linear(name, self.in_features, len(self.outputs), self.bias)

    def tensor_shapes(self) -> Shapes:
        sides = (self.in_features, self.out_features) if self.transposed else (self.out_features, self.in_features)
        bias = {self.bias_name: (self.num_experts, self.out_features)} if self.bias else {}
        return {self.name: (self.num_experts, *sides), **bias}


@dataclass(frozen=True)
class RMSNorm:
    name: str
    size: int
    eps: float
    offset: float = 0.0  # added to the stored weights

    def tensor_shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.size,)}


@dataclass(frozen=True)
class Tensor:
    """A tensor that belongs to no linear layer or norm."""

    name: str
    shape: tuple[int, ...]

    def tensor_shapes(self) -> Shapes:
        return {self.name: self.shape}


Module = Linear | RMSNorm | Tensor


def _present(*modules: Module | None) -> list[Module]:
    return [module for module in modules if module]


@dataclass(frozen=True)
class Attention:
    """A layer's causal attention, in which each group of query heads shares one key head and one value head."""

    name: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores, before the softmax
    rope: RoPE | None
    sliding_window: int | None = None  # how many positions a token sees, its own included
    qkv_bias: bool = False
    o_bias: bool = False
    q_norm: RMSNorm | None = None  # applied before RoPE, to each head or to all heads together, as its size says
    k_norm: RMSNorm | None = None
    v_norm_eps: float | None = None  # if set, each head's value passes a norm without weights, with this epsilon
    query_scaling: QueryScaling | None = None
    soft_cap: float | None = None  # the limit to which tanh squeezes the scores
    gated: bool = False  # a gate follows each head's query, and its sigmoid multiplies the head's result
    joined: bool = False  # q_proj, k_proj and v_proj are parts of qkv_proj
    k_eq_v: bool = False  # k_proj gives the values too
    kv_layer: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    bidirectional: bool = False  # an image's tokens also see the later tokens of the same image
    window_spares_spans: bool = False  # an image's tokens see all of their span, even behind the sliding window
    sinks: Tensor | None = None  # a further score for each head, which takes part in the softmax and has no value
    o_name: str = "o_proj"

    @property
    def q_proj(self) -> Linear:
        return self._projection(0)

    @property
    def k_proj(self) -> Linear | None:
        return self._projection(1) if self.kv_layer is None else None

    @property
    def v_proj(self) -> Linear | None:
        return self._projection(2) if self.kv_layer is None and not self.k_eq_v else None

    @property
    def o_proj(self) -> Linear:
        return Linear(f"{self.name}.{self.o_name}", self.num_heads * self.head_dim, self.hidden_size, self.o_bias)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim if self.kv_layer is None else 0

    def modules(self) -> list[Module]:
        return _present(self.q_norm, self.k_norm, self.q_proj, self.k_proj, self.v_proj, self.o_proj, self.sinks)

    def _projection(self, index: int) -> Linear:
        query_heads = 2 * self.num_heads if self.gated else self.num_heads
        widths = [heads * self.head_dim for heads in (query_heads, self.num_kv_heads, self.num_kv_heads)]
        if self.joined:
            part = range(sum(widths[:index]), sum(widths[: index + 1]))
            return Linear(f"{self.name}.qkv_proj", self.hidden_size, sum(widths), self.qkv_bias, part)
        return Linear(f"{self.name}.{'qkv'[index]}_proj", self.hidden_size, widths[index], self.qkv_bias)


@dataclass(frozen=True)
class GatedDeltaNet:
    """A layer's linear attention. In place of a KV cache, each value head has a matrix that maps keys to values.

    Queries, keys and values pass through a short causal convolution. Each token then decays the matrix, corrects the
    value that the matrix gives for the token's key, and reads the matrix with its query. The result is normalized, and
    gated by `in_proj_z`.
    """

    name: str
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int  # the size of one head's key
    value_dim: int
    conv_size: int
    eps: float

    @property
    def channels(self) -> int:
        """Return the number of the convolution's channels, which hold all queries, then all keys, then all values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def in_proj_qkv(self) -> Linear:
        return Linear(f"{self.name}.in_proj_qkv", self.hidden_size, self.channels)

    @property
    def in_proj_z(self) -> Linear:
        return Linear(f"{self.name}.in_proj_z", self.hidden_size, self.num_value_heads * self.value_dim)

    @property
    def in_proj_a(self) -> Linear:
        """Return the projection that sets how much each head's matrix decays at a token."""
        return Linear(f"{self.name}.in_proj_a", self.hidden_size, self.num_value_heads, sensitive=True)

    @property
    def in_proj_b(self) -> Linear:
        """Return the projection that sets how strongly a token corrects each head's matrix."""
        return Linear(f"{self.name}.in_proj_b", self.hidden_size, self.num_value_heads, sensitive=True)

    @property
    def o_proj(self) -> Linear:
        return Linear(f"{self.name}.out_proj", self.num_value_heads * self.value_dim, self.hidden_size)

    @property
    def conv(self) -> Tensor:
        return Tensor(f"{self.name}.conv1d.weight", (self.channels, 1, self.conv_size))

    @property
    def a_log(self) -> Tensor:
        return Tensor(f"{self.name}.A_log", (self.num_value_heads,))

    @property
    def dt_bias(self) -> Tensor:
        return Tensor(f"{self.name}.dt_bias", (self.num_value_heads,))

    @property
    def norm(self) -> RMSNorm:
        return RMSNorm(f"{self.name}.norm", self.value_dim, self.eps)

    @property
    def state_values(self) -> int:
        """Return the number of values in a sequence's state: the convolution's last inputs, and the matrices."""
        return (self.conv_size - 1) * self.channels + self.num_value_heads * self.key_dim * self.value_dim

    def modules(self) -> list[Module]:
        linears = (self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b, self.o_proj)
        return [*linears, self.conv, self.a_log, self.dt_bias, self.norm]


@dataclass(frozen=True)
class ShortConv:
    """A layer's gated causal convolution, which stands in place of attention.

    `in_proj` gives b, c and x. The result is c * convolution(b * x), and each channel is convolved by itself.
    """

    name: str
    hidden_size: int
    conv_size: int
    bias: bool = False

    @property
    def in_proj(self) -> Linear:
        return Linear(f"{self.name}.in_proj", self.hidden_size, 3 * self.hidden_size, self.bias)

    @property
    def o_proj(self) -> Linear:
        return Linear(f"{self.name}.out_proj", self.hidden_size, self.hidden_size, self.bias)

    @property
    def conv(self) -> Tensor:
        return Tensor(f"{self.name}.conv.weight", (self.hidden_size, 1, self.conv_size))

    @property
    def conv_bias(self) -> Tensor | None:
        return Tensor(f"{self.name}.conv.bias", (self.hidden_size,)) if self.bias else None

    @property
    def state_values(self) -> int:
        """Return the number of values in a sequence's state, which holds the convolution's last inputs."""
        return (self.conv_size - 1) * self.hidden_size

    def modules(self) -> list[Module]:
        return _present(self.in_proj, self.o_proj, self.conv, self.conv_bias)


@dataclass(frozen=True)
class MLP:
    """A gated feed-forward block, which computes down_proj(activation(gate_proj(x)) * up_proj(x))."""

    name: str
    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False
    joined: bool = False  # gate_proj and up_proj are parts of gate_up_proj
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def gate_proj(self) -> Linear:
        return self._projection(0)

    @property
    def up_proj(self) -> Linear:
        return self._projection(1)

    @property
    def down_proj(self) -> Linear:
        return Linear(f"{self.name}.{self.names[2]}", self.intermediate_size, self.hidden_size, self.bias)

    def modules(self) -> list[Module]:
        return [self.gate_proj, self.up_proj, self.down_proj]

    def _projection(self, index: int) -> Linear:
        size = self.intermediate_size
        if self.joined:
            part = range(index * size, (index + 1) * size)
            return Linear(f"{self.name}.gate_up_proj", self.hidden_size, 2 * size, self.bias, part)
        return Linear(f"{self.name}.{self.names[index]}", self.hidden_size, size, self.bias)


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The gating g * sigmoid(alpha * g) * (u + 1), where g is at most `limit`, and u is within `limit` of 0."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """A layer's experts, each of which is an `MLP`. Their weights are stacked in gate_up_proj and down_proj.

    `names` are those that an expert's layers have in a file that stores each expert by itself.
    """

    num_experts: int
    transposed: bool = False
    interleaved: bool = False  # the outputs of gate_up_proj alternate between the two projections
    clamped: ClampedSwiGLU | None = None  # takes the place of `activation`

    @property
    def down_proj(self) -> ExpertLinear:
        return self._stacked("down_proj", self.intermediate_size, self.hidden_size, None, self.names[2])

    def _projection(self, index: int) -> ExpertLinear:
        size = self.intermediate_size
        part = range(index, 2 * size, 2) if self.interleaved else range(index * size, (index + 1) * size)
        return self._stacked("gate_up_proj", self.hidden_size, 2 * size, part, self.names[index])

    def _stacked(self, name: str, inputs: int, outputs: int, part: range | None, own_name: str) -> ExpertLinear:
        return ExpertLinear(
            *(f"{self.name}.{name}", inputs, outputs, self.bias, part),
            num_experts=self.num_experts,
            own_name=own_name,
            transposed=self.transposed,
        )


@dataclass(frozen=True)
class ExpertBranch:
    """The norms and scales of a mixture whose router and experts read the hidden state, and not the MLP's input."""

    router_scale: Tensor  # the weights of the router's own norm, which are divided by the root of the hidden size
    expert_scales: Tensor  # multiplies each expert's result
    norm: RMSNorm  # applied to the experts' input
    post_norm: RMSNorm  # applied to the sum of the experts' results
    shared_post_norm: RMSNorm  # applied to the shared MLP's result

    def modules(self) -> list[Module]:
        return [self.router_scale, self.expert_scales, self.norm, self.post_norm, self.shared_post_norm]


@dataclass(frozen=True)
class Mixture:
    """A feed-forward block that sends each token to the `top_k` experts that the router scores highest.

    Their results are weighted by the softmax of the scores, and added to the result of any `shared` MLP.
    """

    router: Router
    experts: Experts
    top_k: int
    renormalize: bool = True  # the softmax is over the chosen experts only
    shared: MLP | None = None  # every token passes through it
    shared_gate: Linear | None = None  # its sigmoid multiplies the shared MLP's result
    branch: ExpertBranch | None = None

    def modules(self) -> list[Module]:
        parts = (self.experts, self.shared, self.branch)
        return _present(self.router, self.shared_gate) + [module for part in parts if part for module in part.modules()]


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """The weights that give a token a short extra input for each layer.

    The input is the sum of the token's row in `table` and a projection of its embedding. Before they are added, the row
    is multiplied by the square root of an input's size and the projection is normalized. The sum is divided by the
    square root of 2.
    """

    table: Tensor
    projection: Linear
    norm: RMSNorm

    def modules(self) -> list[Module]:
        return [self.table, self.projection, self.norm]


@dataclass(frozen=True)
class PerLayerInput:
    """The block that feeds a layer its input `p` from `PerLayerEmbeddings`.

    It computes norm(projection(activation(gate(x)) * p)).
    """

    gate: Linear
    activation: Activation
    projection: Linear
    norm: RMSNorm

    def modules(self) -> list[Module]:
        return [self.gate, self.projection, self.norm]


@dataclass(frozen=True)
class DecoderLayer:
    """One layer. Its attention, MLP and any per-layer input each read the hidden state and add their result to it."""

    attention_norm: RMSNorm | None  # applied to the attention's input
    attention: Attention | GatedDeltaNet | ShortConv
    mlp_norm: RMSNorm | None
    mlp: MLP | Mixture
    post_attention_norm: RMSNorm | None = None  # applied to the attention's result
    post_mlp_norm: RMSNorm | None = None
    per_layer_input: PerLayerInput | None = None
    residual_multiplier: float = 1.0  # multiplies the result of each part, before any norm
    scalar: Tensor | None = None  # multiplies the hidden state at the end, in a layer whose last result has a norm

    def modules(self) -> list[Module]:
        own = _present(self.attention_norm, self.mlp_norm, self.post_attention_norm, self.post_mlp_norm, self.scalar)
        parts = (self.attention, self.mlp, self.per_layer_input)
        return own + [module for part in parts if part for module in part.modules()]


@dataclass(frozen=True)
class ModelConfig:
    """A text model's layers and sizes, in terms that are the same for every family."""

    vocab_size: int
    hidden_size: int
    embeddings: str  # the tensor's name
    layers: tuple[DecoderLayer, ...]
    norm: RMSNorm
    lm_head: Linear
    tie_word_embeddings: bool
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    logit_soft_cap: float | None = None
    per_layer_embeddings: PerLayerEmbeddings | None = None
    read_as: tuple[tuple[int, int], ...] = ()  # pairs of a token and the token whose embedding it takes
    deepstack_layers: int = 0  # how many of the first layers get further image features added to their outputs
    max_span: int = 0  # the most tokens in an image whose span is bidirectional
    spare: tuple[str, ...] = ()  # modules whose tensors a file may hold, though the model has no use for them
    renamings: tuple[tuple[str, str], ...] = ()  # pairs of a part of a name in older files, and what it now is
    # An option of the config that this description cannot express. If set, `fused` must not run it, but shapes hold.
    unsupported: str | None = None

    @property
    def output(self) -> str:
        """Return the name of the output layer's tensor, which a file leaves out if it is tied to the embeddings."""
        return self.lm_head.weight_name

    @property
    def projections(self) -> list[Linear]:
        """Return every linear projection. A layer that joins several, such as qkv_proj, is listed once for each."""
        return [module for module in self.modules() if isinstance(module, Linear)]

    @property
    def linears(self) -> frozenset[str]:
        """Return the names of the modules that transformers builds as torch's linear layers."""
        return frozenset(linear.name for linear in self.projections if linear.is_module)

    @property
    def mixtures(self) -> list[Mixture]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, Mixture)]

    @property
    def top_k(self) -> int:
        """Return the most experts that a token takes in one layer, or 1 if the model has none."""
        return max((mixture.top_k for mixture in self.mixtures), default=1)

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if isinstance(layer.attention, Attention)]

    @property
    def kv_values_per_token(self) -> int:
        """Return the number of values in one token's keys and values, over all layers."""
        return sum(attention.kv_values_per_token for attention in self.attentions)

    @property
    def window_values_per_token(self) -> int:
        """Return the part of `kv_values_per_token` that is in sliding layers."""
        return sum(attention.kv_values_per_token for attention in self.attentions if attention.sliding_window)

    @property
    def sliding_window(self) -> int:
        """Return the most positions that a token sees in any sliding layer, its own included, or 0 if none slides."""
        sliding = [each for each in self.attentions if each.sliding_window]
        spans = [self.max_span for each in sliding if each.window_spares_spans]
        return max([0, *spans, *(each.sliding_window or 0 for each in sliding)])

    @property
    def state_values(self) -> int:
        """Return the number of values in one sequence's state, over all recurrent layers."""
        return sum(layer.attention.state_values for layer in self.layers if not isinstance(layer.attention, Attention))

    @property
    def rope_switch(self) -> int | None:
        """Return the length beyond which a sequence uses other RoPE angles, or None if the angles never change."""
        return next((each.rope.switch for each in self.attentions if each.rope and each.rope.switch), None)

    def with_attentions(self, change: Callable[[Attention], Attention]) -> Self:
        """Return this config with `change` applied to each layer's `Attention`."""
        layers = (
            replace(layer, attention=change(layer.attention)) if isinstance(layer.attention, Attention) else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def as_classifier(self, num_labels: int, bias: bool = False) -> Self:
        """Return this config with a classification head as its output layer, whose logits are not scaled or capped."""
        head = Linear(SCORE.removesuffix(".weight"), self.hidden_size, num_labels, bias)
        return replace(self, lm_head=head, tie_word_embeddings=False, logit_multiplier=1.0, logit_soft_cap=None)

    def modules(self) -> list[Module]:
        parts = (self.per_layer_embeddings, *self.layers)
        return [*(module for part in parts if part for module in part.modules()), self.norm, self.lm_head]

    def tensor_shapes(self) -> Shapes:
        """Return the shape of every tensor by name. The output layer is included even if it is tied."""
        shapes = {name: shape for module in self.modules() for name, shape in module.tensor_shapes().items()}
        return shapes | {self.embeddings: (self.vocab_size, self.hidden_size)}
