"""A checkpoint as a list of operations over packed weights: the model's architecture is written down here."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from handrail.core.errors import LoadError
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.repo import some
from handrail.runners.fused.cache import Cache
from handrail.runners.fused.calibration import input_moments
from handrail.runners.fused.formats import FLOAT32, INT4, Format, format_for
from handrail.runners.fused.jit import Target
from handrail.runners.fused.kernels.matmul import DEEPEST
from handrail.runners.fused.kernels.records import Ending, Kind, Op
from handrail.runners.fused.kernels.tiles import tile_rows
from handrail.runners.fused.matrices import Matrix
from handrail.runners.fused.memory import Arena, address
from handrail.runners.fused.packer import Packer
from handrail.runners.fused.shape import Shape
from handrail.runners.fused.support import EMBEDDINGS, HEAD

Rows = NDArray[np.float32]

_L2_SHARE = 400_000  # bytes of a product's input that stay in the L2 cache while panels stream through it


class Program:
    """Reads and repacks one tensor at a time, so loading needs little more memory than the result."""

    def __init__(
        self, checkpoint: Checkpoint, quantize: str, cache: Cache, target: Target, rows: int, pool: Executor
    ) -> None:
        shape = Shape.of(checkpoint.config)
        self._weights, self._quantize, self._target = checkpoint.weights, quantize, target
        self._lora = checkpoint.adapter.lora if checkpoint.adapter else {}
        self._unused = {*self._weights, *self._lora}
        self._arena = Arena()
        self._packer = Packer(target, self._arena, pool)
        self._ops: list[Op] = []
        self._logit_rows_only = False
        # By op: int4 matrices, which are to be filled once a sample's first rows have reached their inputs.
        self.unfilled: dict[int, Callable[[int], None]] = {}
        self.formats: list[Format] = []
        self.bytes_per_step = 0  # of weights, which every step reads once

        self.hidden, self._normed, self._queries, self._keys, self._values, self._mixed, self._gated, self._low_rank = (
            self._arena.zeros((rows, shape.row_stride)) for _ in range(8)
        )
        self.logits: Rows = Arena().zeros((rows, -(-checkpoint.vocab_size // 128) * 128 + 16))

        self.embeddings = self._pack_vocabulary(EMBEDDINGS)
        head = self._pack_vocabulary(HEAD) if f"{HEAD}.weight" in self._weights else self.embeddings
        for layer in range(shape.layers):
            self._layer(
                f"model.layers.{layer}", cache.layer_address(layer), shape.windows[layer], layer == shape.layers - 1
            )
        self._norm("model.norm")
        self._matmul(head, address(self._normed), self.logits, **self._lower_rank(self._normed, HEAD).get(HEAD, {}))
        self.ops = np.array(self._ops, np.int64)
        if self._unused:
            raise LoadError(
                f"The runner fused does not hold these tensors: {some(self._unused)}. Set runner to packed."
            )

    def _layer(self, name: str, cache: int, window: int | None, last: bool) -> None:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self._norm(f"{name}.input_layernorm")
        heads = {"q": self._queries, "k": self._keys, "v": self._values}
        self._linear(self._normed, {f"{attention}.{part}_proj": (rows, Ending.STORE) for part, rows in heads.items()})
        self._add(
            Kind.ROTATE,
            address(self._queries),
            keys=address(self._keys),
            values=address(self._values),
            cache=cache,
            weights=self._vector(f"{attention}.q_norm.weight"),
            key_weights=self._vector(f"{attention}.k_norm.weight"),
        )
        self._add(Kind.ATTEND, address(self._queries), target=address(self._mixed), cache=cache, window=window or 0)
        if last:  # every key and value is in the cache now, so rows that need no logits are done
            self._add(Kind.GATHER, address(self.hidden), target=address(self._mixed))
            self._logit_rows_only = True
        self._linear(self._mixed, {f"{attention}.o_proj": (self.hidden, Ending.ADD)})
        self._norm(f"{name}.post_attention_layernorm")
        gated = {f"{mlp}.gate_proj": (self._gated, Ending.SILU), f"{mlp}.up_proj": (self._gated, Ending.MULTIPLY)}
        self._linear(self._normed, gated)
        self._linear(self._gated, {f"{mlp}.down_proj": (self.hidden, Ending.ADD)})

    def _norm(self, name: str) -> None:
        self._add(Kind.NORM, address(self.hidden), target=address(self._normed), weights=self._vector(f"{name}.weight"))

    def _linear(self, source: Rows, layers: Mapping[str, tuple[Rows, Ending]]) -> None:
        """Linear layers that read the same rows."""
        adapters = self._lower_rank(source, *layers)
        for place, (name, (target, ending)) in enumerate(layers.items()):
            once = {"bias": self._vector(f"{name}.bias"), **adapters.get(name, {})}
            waits = place == 0 or ending is not Ending.STORE
            inputs = self._weights.shape(self._use(f"{name}.weight"))[1]
            pieces = -(-inputs // DEEPEST) if ending is Ending.ADD else 1
            depth = -(-inputs // pieces // 64) * 64
            read = lru_cache(partial(self._weights.read, f"{name}.weight"))  # once for all of its pieces
            for start in range(0, inputs, depth):
                matrix = self._matrix(f"{name}.weight", read, slice(start, min(inputs, start + depth)), source)
                self._matmul(matrix, address(source) + 4 * start, target, ending=ending, waits=waits, **once)
                once = {}

    def _matrix(self, name: str, read: Callable[[], torch.Tensor], columns: slice, source: Rows) -> Matrix:
        weights, packer = self._weights, self._packer
        format = format_for(weights.dtype(name), self._quantize, vocabulary=False)
        if format is not INT4:
            return packer.pack(read()[:, columns], format)
        matrix = packer.blank(weights.shape(name)[0], columns.stop - columns.start, format)

        def fill(rows: int) -> None:
            packer.fill(matrix, read()[:, columns], input_moments(source[:rows, columns]))

        self.unfilled[len(self._ops)] = fill
        return matrix

    def _lower_rank(self, source: Rows, *names: str) -> dict[str, dict[str, int]]:
        """Multiply by the layers' LoRA A matrices. Returns, for each, the fields that add B's share to its product.

        The adapter stays apart and in float32: merged into 16-bit weights, much of it would be rounded away.
        """
        adapted = {name: self._lora[self._use(name)] for name in names if name in self._lora}
        if not adapted:
            return {}
        # An even rank fills both halves of B, which then reads no column but its own.
        factors = [pad(lora.a.float(), (0, 0, 0, len(lora.a) % 2)) for lora in adapted.values()]
        packed = self._packer.low_rank(torch.cat(factors))
        self.bytes_per_step += packed.nbytes
        groups, vectors, _, lanes = packed.shape
        sizes = {"groups": groups, "depth": vectors * lanes}
        self._add(Kind.LOWER, address(source), target=address(self._low_rank), weights=address(packed), **sizes)
        fields, start = {}, address(self._low_rank)
        for (name, lora), a in zip(adapted.items(), factors, strict=True):
            b = self._packer.pack(lora.b.float() * lora.scale, FLOAT32)
            fields[name] = {"lora_weights": self._record(b), "lora_source": start}
            start += 4 * len(a)
        return fields

    def _matmul(self, matrix: Matrix, source: int, target: Rows, **fields: Any) -> None:
        tile = tile_rows(self._target)
        self._add(
            Kind.MATMUL,
            source,
            target=address(target),
            target_stride=target.shape[1],
            weights=self._record(matrix),
            block_rows=max(24, _L2_SHARE // (4 * matrix.inputs) // tile * tile),
            **fields,
        )

    def _record(self, matrix: Matrix) -> int:
        if matrix.format not in self.formats:
            self.formats.append(matrix.format)
        self.bytes_per_step += matrix.nbytes
        return address(self._arena.keep(np.array(matrix.record(self.formats.index(matrix.format)), np.int64)))

    def _add(self, kind: Kind, source: int, **fields: int) -> None:
        self._ops.append(Op(kind, source, logit_rows_only=self._logit_rows_only, **fields))

    def _use(self, name: str) -> str:
        self._unused.discard(name)
        return name

    def _vector(self, name: str) -> int:
        return self._packer.vector(self._weights.read(self._use(name))) if name in self._weights else 0

    def _pack_vocabulary(self, name: str) -> Matrix:
        weight = self._weights.read(self._use(f"{name}.weight"))
        return self._packer.pack(weight, format_for(weight.dtype, self._quantize, vocabulary=True))
