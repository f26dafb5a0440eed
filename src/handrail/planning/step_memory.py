"""The memory that the steps of `packed` take on a GPU, from a model's config alone. The plan and the runner share it.

The factors here count the tensors that transformers' layers and the sampler hold at once.
`tests/planning/test_step_memory.py` runs both at real sizes, and fails if a factor is too small or far too large.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import describe_model
from handrail.core.runner import MAX_DRAFT, MAX_DRAFTED_ROWS, MAX_SCORED_ROWS, MEAN_DRAFT
from handrail.core.settings import Settings
from handrail.models.config import MLP, Attention, GatedDeltaNet, ModelConfig

SLAB_ROWS = 16  # the rows of logits that the sampler widens, scores or sorts at once
LIGHT_SLAB_ROWS = 64  # the rows that it draws from at once, if they need none of that
STEP_TOKENS = 2048  # the most in one step
GRAPH_TOKENS = 1024  # the most in one CUDA graph
GRAPH_ROWS = 64  # graphs give logits for this many rows, or for `max_batch_size` if that is more
MOST_EXPERT_COPIES = 512 << 20  # the bytes of experts' weights that a graph may copy in one layer; more is slower
GROUPING_CAPABILITIES = (9, 10)  # the cards on which torch needs no such copies for bfloat16
# For each logit of a slab that is sorted: five arrays of 4 bytes, the order in 8, and what CUDA's sort takes besides.
_SORT_BYTES = 60
_DRAW_BYTES = 128 << 20  # with a small vocabulary, a light slab's many draws for a low top_p take more than a sort
_WIDENED_WEIGHTS = 1 << 26  # two slabs of an 8-bit layer's dense product
_EXPLICIT_SCORES = 4 * 4 << 24  # four arrays of scores in float32, where torch has no fused attention for a chunk
_SMALL_TENSORS = 32 << 20  # indices, rotary angles and the parts of split attention


class StepMode(NamedTuple):
    """How a model is run, as far as that changes what a step takes."""

    width: int  # the bytes of each value that it computes with
    quantized: bool
    graphs: bool
    gathers: bool  # prompts go through torch's attention, as the Triton kernel does not take them
    copies_experts: bool  # its graphs copy the weights of each token's experts


class StepBytes(NamedTuple):
    """The bytes to keep free for steps."""

    forward: int  # the peak of the largest forward pass outside a graph
    sampler: int  # the peak of sampling, with the logits that it reads
    graphs: int  # the graphs' own pool and their buffer of logits, which are held all the time

    @property
    def total(self) -> int:
        """The forward pass and the sampler never run together, so only the larger counts."""
        return max(self.forward, self.sampler) + self.graphs


@dataclass(frozen=True, slots=True)
class StepShape:
    """The widths of a model that decide what a step takes. Each is the largest of any layer, in values for a token."""

    vocab_size: int = 0
    hidden: int = 0
    queries: int = 0  # with any gates
    keys_and_values: int = 0
    mlp: int = 0
    delta_rule: int = 0  # the values of Gated DeltaNet
    top_k: int = 0  # the experts that a token takes
    expert_mlp: int = 0
    per_layer_inputs: int = 0  # of all layers together
    sliding_window: int = 0
    explicit_scores: bool = False  # its attention has a soft cap or sinks

    @classmethod
    def of(cls, config: CheckpointConfig, trusted: bool) -> Self:
        model = describe_model(config, trusted)
        return cls._described(model) if model else cls._guessed(config)

    @classmethod
    def _described(cls, model: ModelConfig) -> Self:
        attentions = model.attentions
        mlps = [layer.mlp if isinstance(layer.mlp, MLP) else layer.mlp.shared for layer in model.layers]
        deltas = [layer.attention for layer in model.layers if isinstance(layer.attention, GatedDeltaNet)]
        return cls(
            vocab_size=model.lm_head.out_features,
            hidden=model.hidden_size,
            queries=max((len(each.q_proj.outputs) for each in attentions), default=0),
            keys_and_values=max((each.kv_values_per_token for each in attentions), default=0),
            mlp=max((each.intermediate_size for each in mlps if each), default=0),
            delta_rule=max((each.num_value_heads * max(each.key_dim, each.value_dim) for each in deltas), default=0),
            top_k=model.top_k if model.mixtures else 0,
            expert_mlp=max((each.experts.intermediate_size for each in model.mixtures), default=0),
            per_layer_inputs=model.per_layer_embeddings.table.shape[1] if model.per_layer_embeddings else 0,
            sliding_window=model.sliding_window,
            explicit_scores=any(map(_needs_explicit_scores, attentions)),
        )

    @classmethod
    def _guessed(cls, config: CheckpointConfig) -> Self:
        """Return the widths of a family that `models` does not describe, by transformers' usual names for them."""

        def most(*names: str) -> int:
            found: list[Any] = [value for name in names for value in config.per_layer(name)]
            flat = (each for value in found for each in (value if isinstance(value, list) else [value]))
            return max((each for each in flat if isinstance(each, int)), default=0)

        hidden, heads = most("hidden_size"), most("num_attention_heads")
        head_dim = most("head_dim") or hidden // max(1, heads)
        mlp = most("intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
        return cls(
            vocab_size=config.num_scores or config.vocab_size,
            hidden=hidden,
            queries=heads * head_dim,
            keys_and_values=2 * (most("num_key_value_heads") or heads) * head_dim,
            mlp=mlp,
            delta_rule=most("linear_num_value_heads") * most("linear_key_head_dim", "linear_value_head_dim"),
            top_k=most("num_experts_per_tok"),
            expert_mlp=most("moe_intermediate_size") or mlp,
            per_layer_inputs=most("num_hidden_layers") * most("hidden_size_per_layer_input"),
            sliding_window=most("sliding_window"),
        )

    def step_bytes(self, settings: Settings, context_length: int, mode: StepMode) -> StepBytes:
        width = mode.width
        row, batch = self.vocab_size * width, settings.max_batch_size
        drafts = max(MAX_DRAFT, MEAN_DRAFT * batch) if settings.speculation else 0
        logits = row * max(batch + MAX_SCORED_ROWS, min(batch + MAX_SCORED_ROWS + drafts, MAX_DRAFTED_ROWS))
        tokens = min(STEP_TOKENS, batch * context_length)
        forward = self._forward_bytes(tokens, logits, mode)
        sampler = 2 * logits + max(SLAB_ROWS * _SORT_BYTES * self.vocab_size, _DRAW_BYTES)
        if not mode.graphs:
            return StepBytes(forward, sampler, 0)
        rows = GRAPH_ROWS if batch <= GRAPH_ROWS else batch + batch // 4  # a graph's size is rounded up
        buffer, tokens = row * rows, min(GRAPH_TOKENS, tokens)
        copies = tokens * self.top_k * 3 * self.hidden * self.expert_mlp * width if mode.copies_experts else 0
        pool = self._forward_bytes(tokens, buffer, mode._replace(gathers=False)) + min(copies, MOST_EXPERT_COPIES)
        # A model that drafts for itself captures a second set of graphs, after the cache has been sized.
        return StepBytes(forward, sampler, (pool + buffer) * (2 if settings.draft_model == "self" else 1))

    def _forward_bytes(self, tokens: int, logits: int, mode: StepMode) -> int:
        """Return the peak of a forward pass: that of its widest block, or of its `logits` and a scaled copy of them."""
        width = mode.width
        attention = tokens * (self.queries + self.keys_and_values) * (2 * width + 8)
        if mode.gathers:  # a sliding layer's mask, and its keys and values repeated for each query head
            seen = self.sliding_window + tokens if self.sliding_window else 0
            attention += seen * (tokens * (1 + width) + 2 * self.queries * width)
            attention += _EXPLICIT_SCORES if self.explicit_scores else 0
        mlp = tokens * self.mlp * 4 * width
        routed = max(self.hidden * (3 * width + 4), (2 * self.hidden + 7 * self.expert_mlp) * width)
        experts = tokens * self.top_k * routed
        delta_rule = tokens * self.delta_rule * max(4 * width + 48, 22 * width)  # in chunks, or token by token
        widened = 0
        if mode.quantized:  # a product widens a whole matrix of 4 bits, or slabs of one of 8
            matrix = self.hidden * max(self.mlp, self.queries, self.expert_mlp, 3 * self.delta_rule)
            widened = width * max(matrix + matrix // 8, min(4 * matrix, _WIDENED_WEIGHTS))
        stream = tokens * (self.hidden + self.per_layer_inputs) * 4 * width
        return stream + max(max(attention, mlp, experts, delta_rule) + widened, 2 * logits) + _SMALL_TENSORS


def _needs_explicit_scores(attention: Attention) -> bool:
    return bool(attention.soft_cap or attention.sinks)
