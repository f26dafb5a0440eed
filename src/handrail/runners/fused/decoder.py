"""The translation of a `ModelConfig` into a `Program`, layer by layer, and the inputs that it needs for each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.models.config import (
    MLP,
    Attention,
    DecoderLayer,
    GatedDeltaNet,
    Linear,
    Mixture,
    ModelConfig,
    PerLayerEmbeddings,
    PerLayerInput,
    RMSNorm,
    ShortConv,
)
from handrail.models.rope import QueryScaling, RoPE
from handrail.runners.fused.cache import FusedCache, Slots
from handrail.runners.fused.kernels.attention import SPAN, HeadLayout, MergeAttention, PagedAttention, Pages
from handrail.runners.fused.kernels.delta_net import DeltaRule
from handrail.runners.fused.kernels.experts import ClampedGate, Combine, Dispatch
from handrail.runners.fused.kernels.matmul import Epilogue
from handrail.runners.fused.kernels.rowwise import (
    AddDeepstack,
    GatherLogitRows,
    Multiply,
    Normalize,
    NormalizeAndAdd,
    RopeAndCache,
    SoftCap,
)
from handrail.runners.fused.kernels.short_conv import GatedConv
from handrail.runners.fused.memory import reserve
from handrail.runners.fused.program import Program, Projection, Rows

_ACTIVATIONS = {"silu": Epilogue.SILU, "gelu": Epilogue.GELU}
_PARTIALS_BYTES = 32 << 20
_TASKS_PER_THREAD = 4  # with fewer, some threads would stand idle for much of an operation


class ImageRows(NamedTuple):
    """The rows of a step that belong to one image span, with their embeddings and DeepStack features."""

    rows: slice
    embeddings: Rows
    deepstack: Rows | None


class StepTokens(NamedTuple):
    """The tokens of one step, with an entry for each row."""

    ids: list[int]
    positions: Sequence[int]
    # [row, axis] for multi-axis RoPE, or None if no request in the step uses it.
    rope_positions: NDArray[np.int64] | None
    long: list[bool]  # whether each row's sequence is longer than `RoPE.switch`
    images: list[ImageRows]


class Decoder:
    """Adds a decoder's operations to a program, and fills in the program's inputs before each step.

    All layers pass their results through the same few buffers.
    """

    def __init__(self, config: ModelConfig, program: Program, cache: FusedCache) -> None:
        self._config, self._program, self._stride = config, program, program.stride
        self._kv_dtype = cache.dtype
        self._hidden, self._normed, self._queries, self._keys, self._values, self._mixed, self._gated, self._result = (
            program.buffer() for _ in range(8)
        )
        if config.mixtures:
            self._routed_inputs, self._routed_gated = program.buffer(routed=True), program.buffer(routed=True)
            self._routed_results = program.buffer(routed=True)
        self._partials = reserve(_PARTIALS_BYTES).view(np.float32)
        self._inputs: list[tuple[Rows, Callable[[StepTokens], NDArray[Any]]]] = []
        self._tables: dict[RoPE | QueryScaling, Rows] = {}  # the input buffers that depend on each row's position
        self._layouts = {self._layout(attention) for attention in config.attentions}
        # The most rows that a `Segment` may have, which must suit every layer's attention.
        self.segment_rows = min((layout.segment_rows for layout in self._layouts), default=len(self._hidden))

        self._read_as = dict(config.read_as)
        embeddings = program.embed(config.embeddings, config.embedding_multiplier, self._hidden, skips_images=True)
        if config.per_layer_embeddings:
            self._per_layer_inputs = self._embed_per_layer(config.per_layer_embeddings)
        # After the last layer with a cache of its own has filled it, only the rows that need logits go on.
        last = max(index for index, layer in enumerate(config.layers) if not _shares_kv(layer))
        for index, (layer, slots) in enumerate(zip(config.layers, cache.layers, strict=True)):
            self._layer(index, layer, slots, gathers=index == last)
            if index < config.deepstack_layers:
                kernel = AddDeepstack(config.hidden_size, self._stride)
                program.add(kernel, layer=index, gathered=program.logit_rows_only, target=self._hidden)
        program.output(self._norm(config.norm), embeddings)
        if config.logit_soft_cap:
            program.add(SoftCap(config.logit_soft_cap, program.logits.shape[1]), logits=program.logits)
        program.finish()

    def set_inputs(self, tokens: StepTokens) -> None:
        """Fill the buffers that the program reads: the embeddings of images, and what depends on the positions."""
        for image in tokens.images:
            self._hidden[image.rows, : self._config.hidden_size] = image.embeddings
        for buffer, compute in self._inputs:
            values = compute(tokens)
            buffer[: len(values), : values.shape[1]] = values

    def ids_to_embed(self, tokens: StepTokens) -> tuple[list[int], list[int]]:
        """Return `ForwardBatch.token_ids` and `text_ids`. Check their bounds, as the kernels do not."""
        ids = [self._read_as.get(token, token) for token in tokens.ids] if self._read_as else tokens.ids
        text_ids = list(ids)
        for image in tokens.images:  # the image token's id may lie outside the vocabulary
            text_ids[image.rows] = [-1] * len(image.embeddings)
        if min(ids) < 0 or max(ids if self._config.per_layer_embeddings else text_ids) >= self._config.vocab_size:
            raise IndexError("a token lies outside the vocabulary")
        return ids, text_ids

    def deepstack(self, tokens: StepTokens) -> Rows | None:
        """Return the step's DeepStack image features as [layer, row, hidden], or None if it has none."""
        config, images = self._config, [(rows, own) for rows, _, own in tokens.images if own is not None]
        if not images:
            return None
        # Adding -0.0 leaves every number as it is, even -0.0.
        features = np.full((config.deepstack_layers, len(tokens.ids), config.hidden_size), -0.0, np.float32)
        for rows, own in images:
            features[:, rows] = own
        return features

    def num_splits(self, rows: int, segments: int, longest: int, threads: int) -> int:
        """Return how many tasks share each sequence's history in attention.

        It is one for each span of the longest history if there would otherwise be too few tasks for the threads, and if
        the partial results fit their buffer. Otherwise it is 1.
        """
        spans, layouts = -(-longest // SPAN), self._layouts
        few = threads > 1 and any(segments * each.num_kv_heads < _TASKS_PER_THREAD * threads for each in layouts)
        fits = all(spans * rows * each.num_heads * each.partial_size <= len(self._partials) for each in layouts)
        return spans if few and fits else 1

    def _layer(self, index: int, layer: DecoderLayer, slots: Slots, gathers: bool) -> None:
        attention, source = layer.attention, self._norm(layer.attention_norm)
        if isinstance(attention, GatedDeltaNet):
            self._delta_net(attention, source, slots)
        elif isinstance(attention, ShortConv):
            self._short_conv(attention, source, slots)
        else:
            self._attention(attention, source, slots)
        if gathers:
            self._gather(attention.o_proj.in_features)
        self._add_result(self._mixed, attention.o_proj, layer.residual_multiplier, layer.post_attention_norm)

        scalar = self._program.read(layer.scalar.name).item() if layer.scalar else 1.0
        last, source = 1.0 if layer.per_layer_input else scalar, self._norm(layer.mlp_norm)
        if isinstance(layer.mlp, MLP):
            self._gate(layer.mlp, source, self._gated)
            self._add_result(self._gated, layer.mlp.down_proj, layer.residual_multiplier, layer.post_mlp_norm, last)
        else:
            self._mixture(layer, layer.mlp, source)
            if layer.post_mlp_norm:
                self._normalize_and_add(layer.post_mlp_norm, self._result, self._hidden, last)
        if layer.per_layer_input:
            self._per_layer_input(index, layer.per_layer_input, scalar)

    def _gate(self, mlp: MLP, source: Rows, target: Rows) -> None:
        """Add the operations of an MLP, up to but not including its down projection."""
        gate = Projection(mlp.gate_proj, target, _ACTIVATIONS[mlp.activation])
        self._program.linears(source, gate, Projection(mlp.up_proj, target, Epilogue.MULTIPLY))

    def _mixture(self, layer: DecoderLayer, mixture: Mixture, source: Rows) -> None:
        """Add the operations of a mixture. They add to the hidden state, or leave in `_result` what a norm takes."""
        program, branch, size, stride = self._program, mixture.branch, self._config.hidden_size, self._stride
        scores, shared, shared_gates = self._queries, self._values, self._keys
        if mixture.shared:
            self._gate(mixture.shared, source, self._gated)
            program.linears(self._gated, Projection(mixture.shared.down_proj, self._result if branch else shared))
        if mixture.shared_gate:
            program.linears(source, Projection(mixture.shared_gate, shared_gates))
        if branch:
            self._normalize(branch.shared_post_norm, self._result, self._result)
            weight = program.vector(program.read(branch.router_scale.name) * np.float32(size**-0.5))
            program.add(Normalize(size, branch.norm.eps, stride), source=self._hidden, weight=weight, target=source)
        program.linears(source, Projection(mixture.router, scores))
        expert_scales = program.vector(program.read(branch.expert_scales.name)) if branch else None
        source = self._norm(branch.norm) if branch else source
        with program.routed(mixture, scores, expert_scales) as routing:
            program.add(Dispatch(size, stride), source=source, routing=routing, target=self._routed_inputs)
            self._experts(mixture)
        program.add(
            Combine(size, mixture.top_k, stride),
            results=self._routed_results,
            routing=routing,
            shared=shared if mixture.shared and not branch else None,
            shared_gates=shared_gates if mixture.shared_gate else None,
            multiplier=layer.residual_multiplier,
            adds=not layer.post_mlp_norm,
            target=shared if branch else self._result if layer.post_mlp_norm else self._hidden,
        )
        if branch:
            self._normalize_and_add(branch.post_norm, shared, self._result, 1.0)

    def _experts(self, mixture: Mixture) -> None:
        program, experts, gated, results = self._program, mixture.experts, self._routed_gated, self._routed_results
        if experts.clamped:
            gate, up = Projection(experts.gate_proj, gated), Projection(experts.up_proj, results)
            program.linears(self._routed_inputs, gate, up)
            kernel = ClampedGate(experts.clamped, experts.intermediate_size, self._stride)
            program.add(kernel, gates=gated, values=results)
        else:
            self._gate(experts, self._routed_inputs, gated)
        program.linears(gated, Projection(experts.down_proj, results))

    def _attention(self, attention: Attention, source: Rows, slots: Slots) -> None:
        """Add the operations of an attention layer, up to but not including its output projection."""
        program, layout, rope = self._program, self._layout(attention), attention.rope
        outputs = ((attention.q_proj, self._queries), (attention.k_proj, self._keys), (attention.v_proj, self._values))
        program.linears(source, *(Projection(linear, target) for linear, target in outputs if linear))
        q_norm = self._head_norm(attention.q_norm, self._queries, attention.head_dim)
        k_norm = self._head_norm(attention.k_norm, self._keys, attention.head_dim)
        pages = Pages.record(
            first=slots.view(np.uint8),
            block_bytes=slots.strides[0],
            sliding_window=attention.sliding_window or 0,
            bidirectional=attention.bidirectional,
            window_spares_spans=attention.window_spares_spans,
        )
        epsilons = (q_norm.eps if q_norm else None, k_norm.eps if k_norm else None, attention.v_norm_eps)
        program.add(
            RopeAndCache(layout, rope.dim if rope else 0, *epsilons),
            queries=self._queries,
            keys=self._keys if attention.k_proj else None,
            values=self._values if attention.v_proj else self._keys,
            q_norm=self._weight(q_norm) if q_norm else None,
            k_norm=self._weight(k_norm) if k_norm else None,
            cos_sin=self._table(rope) if rope else None,
            query_scales=self._table(attention.query_scaling) if attention.query_scaling else None,
            pages=pages,
        )
        sinks = program.vector(program.read(attention.sinks.name)) if attention.sinks else None
        for kernel in (PagedAttention(layout, attention.scale, attention.soft_cap), MergeAttention(layout)):
            program.add(
                kernel,
                queries=self._queries,
                pages=pages,
                gathered=program.logit_rows_only,
                partials=self._partials,
                sinks=sinks,
                target=self._mixed,
            )

    def _head_norm(self, norm: RMSNorm | None, heads: Rows, head_dim: int) -> RMSNorm | None:
        """Return `norm` if it is per head, for `RopeAndCache` to apply. If it spans all heads, add it here instead."""
        if norm is None or norm.size == head_dim:
            return norm
        self._normalize(norm, heads, heads)
        return None

    def _delta_net(self, net: GatedDeltaNet, source: Rows, slots: Slots) -> None:
        """Add the operations of a Gated DeltaNet layer, up to but not including its output projection."""
        program, qkv, z, a, b = self._program, self._queries, self._values, self._keys, self._result
        program.linears(source, Projection(net.in_proj_a, a), Projection(net.in_proj_b, b))
        program.linears(source, Projection(net.in_proj_qkv, qkv), Projection(net.in_proj_z, z))
        sizes = (net.num_key_heads, net.num_value_heads, net.key_dim, net.value_dim, net.conv_size)
        program.add(
            DeltaRule(*sizes, net.eps, self._stride),
            qkv=qkv,
            z=z,
            a=a,
            b=b,
            conv=program.vector(program.read(net.conv.name)[:, 0].T.ravel()),
            decay_rates=program.vector(-np.exp(program.read(net.a_log.name))),
            dt_bias=program.vector(program.read(net.dt_bias.name)),
            norm=self._weight(net.norm),
            states=slots,
            state_stride=slots.strides[0] // 4,
            target=self._mixed,
        )

    def _short_conv(self, conv: ShortConv, source: Rows, slots: Slots) -> None:
        """Add the operations of a short convolution, up to but not including its output projection."""
        program = self._program
        bias = program.read(conv.conv_bias.name) if conv.conv_bias else np.zeros(conv.hidden_size, np.float32)
        program.linears(source, Projection(conv.in_proj, self._queries))
        program.add(
            GatedConv(conv.hidden_size, conv.conv_size, self._stride),
            source=self._queries,
            conv=program.vector(program.read(conv.conv.name)[:, 0].T.ravel()),
            bias=program.vector(bias),
            states=slots,
            state_stride=slots.strides[0] // 4,
            target=self._mixed,
        )

    def _embed_per_layer(self, embeddings: PerLayerEmbeddings) -> Rows:
        """Add the operations that compute the per-layer embeddings. Return the buffer that has them side by side."""
        inputs, size = self._program.buffer(), embeddings.norm.size
        self._program.embed(embeddings.table.name, math.sqrt(size), inputs, skips_images=False)
        projection = Projection(embeddings.projection, self._result, multiplier=self._config.hidden_size**-0.5)
        self._program.linears(self._hidden, projection)
        self._normalize_and_add(embeddings.norm, self._result, inputs, math.sqrt(0.5), groups=len(self._config.layers))
        return inputs

    def _per_layer_input(self, index: int, part: PerLayerInput, scalar: float) -> None:
        size = part.gate.out_features
        self._program.linears(self._hidden, Projection(part.gate, self._gated, _ACTIVATIONS[part.activation]))
        own = self._per_layer_inputs[:, index * size :]
        self._program.add(Multiply(size, self._stride), source=own, target=self._gated)
        self._add_result(self._gated, part.projection, 1.0, part.norm, scalar)

    def _gather(self, mixed_width: int) -> None:
        config = self._config
        buffers = [(self._hidden, config.hidden_size), (self._mixed, mixed_width)]
        if config.per_layer_embeddings:
            buffers.append((self._per_layer_inputs, config.per_layer_embeddings.projection.out_features))
        if _shares_kv(config.layers[-1]):
            buffers += [(table, key.dim if isinstance(key, RoPE) else 1) for key, table in self._tables.items()]
        for place, (buffer, width) in enumerate(buffers):
            self._program.add(GatherLogitRows(self._stride), waits=place == 0, buffer=buffer, width=width)
        self._program.logit_rows_only = True

    def _add_result(
        self, source: Rows, linear: Linear, multiplier: float, norm: RMSNorm | None, scalar: float = 1.0
    ) -> None:
        """Add the operations that project `source` through `linear`, apply any `norm` and add to the hidden state."""
        if norm is None:
            self._program.linears(source, Projection(linear, self._hidden, Epilogue.ADD, multiplier))
        else:
            self._program.linears(source, Projection(linear, self._result, Epilogue.STORE, multiplier))
            self._normalize_and_add(norm, self._result, self._hidden, scalar)

    def _normalize_and_add(self, norm: RMSNorm, source: Rows, target: Rows, multiplier: float, groups: int = 1) -> None:
        kernel, weight = NormalizeAndAdd(norm.size, norm.eps, self._stride), self._weight(norm)
        self._program.add(kernel, source=source, weight=weight, groups=groups, multiplier=multiplier, target=target)

    def _norm(self, norm: RMSNorm | None) -> Rows:
        """Add an operation that normalises the hidden state, unless `norm` is None. Return the result's buffer."""
        if norm is None:
            return self._hidden
        self._normalize(norm, self._hidden, self._normed)
        return self._normed

    def _normalize(self, norm: RMSNorm, source: Rows, target: Rows) -> None:
        kernel = Normalize(norm.size, norm.eps, self._stride)
        self._program.add(kernel, source=source, weight=self._weight(norm), target=target)

    def _weight(self, norm: RMSNorm) -> Rows:
        return self._program.vector(self._program.read(f"{norm.name}.weight") + np.float32(norm.offset))

    def _layout(self, attention: Attention) -> HeadLayout:
        heads = attention.num_heads, attention.num_kv_heads, attention.head_dim
        return HeadLayout(*heads, self._stride, attention.gated, self._kv_dtype)

    def _table(self, key: RoPE | QueryScaling) -> Rows:
        if key not in self._tables:
            self._tables[key] = table = self._program.buffer()
            if isinstance(key, RoPE):
                self._inputs.append((table, _cos_sin(key)))
            else:
                self._inputs.append((table, lambda tokens: key.factors(np.array(tokens.positions))[:, None]))
        return self._tables[key]


def _shares_kv(layer: DecoderLayer) -> bool:
    return isinstance(layer.attention, Attention) and layer.attention.kv_layer is not None


def _cos_sin(rope: RoPE) -> Callable[[StepTokens], NDArray[np.float64]]:
    short, long, amplitude, axes = rope.inv_freq(), rope.inv_freq(long=True), rope.amplitude(), rope.axes()

    def compute(tokens: StepTokens) -> NDArray[np.float64]:
        inv_freq = np.where(np.array(tokens.long)[:, None], long, short) if any(tokens.long) else short
        positions = np.array(tokens.positions, np.float32)[:, None]
        if tokens.rope_positions is not None:
            positions = tokens.rope_positions[:, axes].astype(np.float32)
        radians = (positions * inv_freq).astype(np.float64)
        return np.concatenate([np.cos(radians) * amplitude, np.sin(radians) * amplitude], axis=1)

    return compute
