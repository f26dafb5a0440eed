"""A model's description as a list of operations over packed weights."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import LoadError
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.plan import Quantize
from handrail.loading.repo import some
from handrail.models.config import MLP, Attention, Linear, LinearScaling, Llama3Scaling, RMSNorm, RoPE
from handrail.runners.fused.formats import FLOAT32, INT4, format_for
from handrail.runners.fused.jit import Record
from handrail.runners.fused.kernels import Kernel
from handrail.runners.fused.kernels.attention import HeadLayout, KVCache, PagedAttention
from handrail.runners.fused.kernels.forward import Op
from handrail.runners.fused.kernels.integer import QuantizeRows
from handrail.runners.fused.kernels.matmul import Epilogue, LoraShrink, Matmul, task_rows
from handrail.runners.fused.kernels.rowwise import GatherLogitRows, Normalize, RopeAndCache
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena, row_stride
from handrail.runners.fused.packer import Matrix, Packer, input_moments
from handrail.runners.fused.support import activation_stride, description_of

Rows = NDArray[np.float32]

_MAX_DEPTH = 2560  # a deeper product that adds to its target is cut into several, to leave the L2 cache room for rows


class _Projection(NamedTuple):
    """A linear layer, and what becomes of its result."""

    linear: Linear
    target: Rows
    epilogue: Epilogue = Epilogue.STORE
    multiplier: float = 1.0


class _LoraExpand(NamedTuple):
    """A layer's LoRA B matrix, and the columns of the shrunk rows that it multiplies."""

    source: Rows
    b: Matrix


class Program:
    """Reads and repacks one tensor at a time, so loading needs little more memory than the result.

    Its buffers have room for `rows` tokens. Without `calibrate`, int4 weights are rounded at once, and less well.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: Quantize,
        cache: KVCache,
        target: Target,
        rows: int,
        executor: Executor,
        calibrate: bool = True,
    ) -> None:
        self._config = config = description_of(checkpoint)
        self._weights, self._quantize, self._target = checkpoint.weights, quantize, target
        self._calibrate = calibrate
        self._lora = checkpoint.adapter.lora if checkpoint.adapter else {}
        self._unused = {*self._weights, *self._lora}
        self._arena = Arena()
        self._packer = Packer(target, self._arena, executor)
        self._stride, self._block_stride = activation_stride(config), cache.blocks.shape[1]
        self._hidden, self._normed, self._queries, self._keys, self._values, self._mixed, self._gated, self._shrunk = (
            self._arena.zeros((rows, self._stride)) for _ in range(8)
        )
        self._rounded = self._arena.zeros((rows, self._stride))  # the inputs of the latest integer product
        self._rotary: dict[tuple[RoPE, int], _RotaryTable] = {}
        self._ops: list[Record] = []
        self._logit_rows_only = False

        self.kernels: list[Kernel] = []  # the table that operations are dispatched by
        # By op: int4 matrices, which are to be filled once a sample's first rows have reached their inputs.
        self.unfilled: dict[int, Callable[[int], None]] = {}
        self.bytes_per_step = 0  # of weights, which every step reads once
        self.segment_rows = rows  # the most that the attention of every layer can take
        self.logits: Rows = Arena().zeros((rows, row_stride(config.vocab_size)))

        self._embeddings = self._pack_vocabulary(config.embeddings)
        self._model(cache)
        self.ops, self.num_ops = Op.array(self._ops), len(self._ops)
        if self._unused:
            raise LoadError(
                f"The runner fused does not hold these tensors: {some(self._unused)}. Set runner to packed."
            )

    def set_inputs(self, token_ids: list[int], positions: NDArray[np.int64]) -> None:
        embedded = self._embeddings.rows(token_ids) * np.float32(self._config.embedding_multiplier)
        self._hidden[: len(token_ids), : self._config.hidden_size] = embedded
        for table in self._rotary.values():
            table.fill(positions)

    def _model(self, cache: KVCache) -> None:
        config = self._config
        head = self._pack_vocabulary(config.output) if config.output in self._weights else self._embeddings
        for layer, pages in zip(config.layers, cache.layers, strict=True):
            self._norm(layer.attention_norm)
            self._attention(layer.attention, pages)
            o_proj = layer.attention.o_proj
            if layer is config.layers[-1]:  # all keys and values are cached now, so rows that need no logits are done
                self._add(GatherLogitRows(self._stride), buffer=self._hidden, width=config.hidden_size)
                self._add(GatherLogitRows(self._stride), waits=False, buffer=self._mixed, width=o_proj.in_features)
                self._logit_rows_only = True
            self._linears(self._mixed, _Projection(o_proj, self._hidden, Epilogue.ADD, layer.residual_multiplier))
            self._norm(layer.mlp_norm)
            self._mlp(layer.mlp, layer.residual_multiplier)
        self._norm(config.norm)
        lora = self._lora_shrink(self._normed, [config.lm_head]).get(config.lm_head)
        logits = _Projection(config.lm_head, self.logits, multiplier=config.logit_multiplier)
        self._matmul(self._inputs(self._normed, head), head, logits, self._bias(config.lm_head), lora, waits=True)

    def _norm(self, norm: RMSNorm) -> None:
        kernel = Normalize(norm.size, norm.eps, self._stride)
        self._add(kernel, source=self._hidden, weight=self._vector(f"{norm.name}.weight"), target=self._normed)

    def _attention(self, attention: Attention, pages: Rows) -> None:
        """Up to the output projection."""
        self._linears(
            self._normed,
            _Projection(attention.q_proj, self._queries),
            _Projection(attention.k_proj, self._keys),
            _Projection(attention.v_proj, self._values),
        )
        layout = HeadLayout(
            attention.num_heads, attention.num_kv_heads, attention.head_dim, self._stride, self._block_stride
        )
        self.segment_rows = min(self.segment_rows, layout.segment_rows)
        q_norm, k_norm = attention.q_norm, attention.k_norm
        self._add(
            RopeAndCache(layout, q_norm.eps if q_norm else None, k_norm.eps if k_norm else None),
            queries=self._queries,
            keys=self._keys,
            values=self._values,
            q_norm=self._vector(f"{q_norm.name}.weight") if q_norm else None,
            k_norm=self._vector(f"{k_norm.name}.weight") if k_norm else None,
            cos_sin=self._cos_sin(attention.rope, attention.head_dim) if attention.rope else None,
            cache=pages,
        )
        self._add(
            PagedAttention(layout, attention.scale),
            queries=self._queries,
            cache=pages,
            sliding_window=attention.sliding_window or 0,
            target=self._mixed,
        )

    def _mlp(self, mlp: MLP, residual_multiplier: float) -> None:
        self._linears(
            self._normed,
            _Projection(mlp.gate_proj, self._gated, Epilogue.SILU),
            _Projection(mlp.up_proj, self._gated, Epilogue.MULTIPLY),
        )
        self._linears(self._gated, _Projection(mlp.down_proj, self._hidden, Epilogue.ADD, residual_multiplier))

    def _linears(self, source: Rows, *projections: _Projection) -> None:
        """Linear layers that read the same rows."""
        loras = self._lora_shrink(source, [projection.linear for projection in projections])
        for place, projection in enumerate(projections):
            linear, inputs = projection.linear, projection.linear.in_features
            name = self._use(f"{linear.name}.weight")
            bias, lora = self._bias(linear), loras.get(linear)
            waits = place == 0 or projection.epilogue is not Epilogue.STORE
            pieces = -(-inputs // _MAX_DEPTH) if projection.epilogue is Epilogue.ADD else 1
            depth = -(-inputs // pieces // 64) * 64
            read = cache(partial(self._weights.read, name))  # once for all of its pieces
            for start in range(0, inputs, depth):
                columns = slice(start, min(inputs, start + depth))
                matrix = self._matrix(name, read, columns, source)
                rows = self._inputs(source[:, columns], matrix, again=place > 0 and pieces == 1)
                self._matmul(rows, matrix, projection, bias, lora, waits)
                bias = lora = None  # the first piece has added them

    def _matrix(self, name: str, read: Callable[[], NDArray[Any]], columns: slice, source: Rows) -> Matrix:
        weights, packer = self._weights, self._packer
        format = format_for(weights.dtype(name), self._quantize, vocabulary=False)
        if format is not INT4 or not self._calibrate:
            return packer.pack(read()[:, columns], format)
        matrix = packer.blank(weights.shape(name)[0], columns.stop - columns.start, format)

        def fill(rows: int) -> None:
            packer.fill(matrix, read()[:, columns], input_moments(source[:rows, columns]))

        self.unfilled[len(self._ops)] = fill
        return matrix

    def _inputs(self, source: Rows, matrix: Matrix, again: bool = False) -> Rows:
        """`source` as a product with `matrix` reads it. `again` if the product before it read the same."""
        if not matrix.format.group:
            return source
        if not again:
            kernel = QuantizeRows(matrix.format, self._stride)
            self._add(kernel, source=source, inputs=matrix.inputs, target=self._rounded)
        return self._rounded

    def _lora_shrink(self, source: Rows, linears: list[Linear]) -> dict[Linear, _LoraExpand]:
        """Multiply by the A matrices of those layers that have a LoRA, all at once.

        The adapter stays apart and in float32: merged into 16-bit weights, much of it would be rounded away.
        """
        adapted = {linear: self._lora[self._use(linear.name)] for linear in linears if linear.name in self._lora}
        if not adapted:
            return {}
        # An even rank fills both halves of B, which then reads no column but its own.
        factors = [np.pad(lora.a, ((0, len(lora.a) % 2), (0, 0))) for lora in adapted.values()]
        packed = self._packer.lora_a(np.concatenate(factors))
        self.bytes_per_step += packed.nbytes
        groups, vectors, _, lanes = packed.shape
        kernel = LoraShrink(self._stride)
        self._add(kernel, source=source, lora_a=packed, groups=groups, depth=vectors * lanes, target=self._shrunk)
        expands, start = {}, 0
        for (linear, lora), a in zip(adapted.items(), factors, strict=True):
            b = self._packer.pack(lora.b * np.float32(lora.scale), FLOAT32)
            expands[linear] = _LoraExpand(self._shrunk[:, start:], b)
            start += len(a)
        return expands

    def _matmul(
        self,
        source: Rows,
        matrix: Matrix,
        projection: _Projection,
        bias: Rows | None,
        lora: _LoraExpand | None,
        waits: bool,
    ) -> None:
        self.bytes_per_step += matrix.nbytes + (lora.b.nbytes if lora else 0)
        self._add(
            Matmul(matrix.format, self._stride, max(matrix.inputs, _MAX_DEPTH), lora is not None),
            waits=waits,
            source=source,
            weight=matrix.record(),
            bias=bias,
            lora_source=lora.source if lora else None,
            lora_b=lora.b.record() if lora else None,
            dora_scales=None,
            multiplier=projection.multiplier,
            epilogue=projection.epilogue,
            target=projection.target,
            target_stride=projection.target.shape[1],
            task_rows=task_rows(self._target, matrix.format, matrix.inputs),
        )

    def _add(self, kernel: Kernel, waits: bool = True, **args: object) -> None:
        if kernel not in self.kernels:
            self.kernels.append(kernel)
        index, record = self.kernels.index(kernel), kernel.Args.record(**args)
        self._ops.append(Op.record(kernel=index, args=record, waits=waits, logit_rows_only=self._logit_rows_only))

    def _cos_sin(self, rope: RoPE, head_dim: int) -> Rows:
        if (rope, head_dim) not in self._rotary:
            self._rotary[rope, head_dim] = _RotaryTable(rope, self._arena.zeros((len(self._hidden), head_dim)))
        return self._rotary[rope, head_dim].cos_sin

    def _bias(self, linear: Linear) -> Rows | None:
        return self._vector(f"{linear.name}.bias") if linear.bias else None

    def _vector(self, name: str) -> Rows:
        return self._packer.vector(self._weights.read(self._use(name)))

    def _pack_vocabulary(self, name: str) -> Matrix:
        weight = self._weights.read(self._use(name))
        return self._packer.pack(weight, format_for(self._weights.dtype(name), self._quantize, vocabulary=True))

    def _use(self, name: str) -> str:
        self._unused.discard(name)
        return name


class _RotaryTable:
    """RoPE's angles. They are rounded to float32 where transformers rounds them, or far positions would drift."""

    def __init__(self, rope: RoPE, cos_sin: Rows) -> None:
        self.cos_sin = cos_sin  # for each row of a step, the cosines and then the sines
        self._inv_freq = _inv_freq(rope, head_dim=cos_sin.shape[1])

    def fill(self, positions: NDArray[np.int64]) -> None:
        radians = (positions.astype(np.float32)[:, None] * self._inv_freq).astype(np.float64)
        self.cos_sin[: len(positions)] = np.concatenate([np.cos(radians), np.sin(radians)], axis=1)


def _inv_freq(rope: RoPE, head_dim: int) -> Rows:
    """Radians for each position, for each pair of a head's dimensions."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    # NumPy's float32 power is less exact than torch's, on some processors.
    plain: Rows = np.reciprocal(np.power(np.float32(rope.theta), exponents, dtype=np.float64).astype(np.float32))
    match rope.scaling:
        case None:
            return plain
        case LinearScaling(factor):
            return plain / factor
        case Llama3Scaling(factor, low, high, original_context):
            # It slows the pairs that turn little over the original context, keeps the fast ones, and blends the rest.
            turns: NDArray[Any] = original_context / (2 * math.pi / plain)
            kept: NDArray[Any] = ((turns - low) / (high - low)).clip(0, 1)
            blended: Rows = (1 - kept) * (plain / factor) + kept * plain
            return blended
