"""An adapter as the kernels read it, and the rows of a step that each adapter applies to."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.layout import TOWER
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError
from handrail.models.config import Linear, ModelConfig
from handrail.repo.folder import some
from handrail.repo.stored import Stored, as_float32, numpy_dtype
from handrail.runners.fused.formats import DTYPES, FLOAT16, FLOAT32, WeightFormat, plain_format
from handrail.runners.fused.jit import Record, compile_kernel
from handrail.runners.fused.kernels import LoraBatch, LoraGroup, LoraLayer
from handrail.runners.fused.kernels.lora import GROUP_ROWS, MAX_PLACES, RANK_BLOCK, expand, shrink
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import ArraySpec, zeros_together

_A, _B, _MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
_SHARD_VALUES = 1 << 20  # how many of a layer's weights are read at a time to compute DoRA's scales
_NOT_ADAPTED = LoraLayer.record(rank=0, scale=0.0, a=None, b=None, dora_scales=None, shrink=0, expand=0)


class FusedAdapter:
    """A LoRA or DoRA adapter, packed for the kernels.

    It takes about as much memory as its stored tensors, and works with the base weights in any format.
    """

    def __init__(self, adapter: Adapter, config: ModelConfig, base: Weights, target: Target) -> None:
        _check_modules(adapter, config)
        stored, projections = adapter.weights.stored, config.projections
        linears = [linear for linear in projections if linear.name + _A in stored]
        arrays = zeros_together(_shapes(adapter, linears, target))
        layers, kernels, self.max_rank = {}, [], 0
        for linear in linears:
            name, scale = linear.name, adapter.config.scale(linear.name)
            a, b = stored[name + _A].read(), stored[name + _B].read(linear.outputs)
            _pack_a(a, arrays[name, _A])
            _pack_b(b, arrays[linear, _B])
            if (dora_scales := arrays.get((linear, _MAGNITUDE))) is not None:
                weight = base.stored.get(f"{name}.weight") or base.stored[config.embeddings]
                lengths = _row_lengths(weight, linear, as_float32(a), as_float32(b) * np.float32(scale))
                dora_scales[: len(b)] = as_float32(stored[name + _MAGNITUDE].read(linear.outputs)) / lengths
            kernels.append(shrinks := compile_kernel(target, shrink, _format(stored[name + _A], target)))
            kernels.append(expands := compile_kernel(target, expand, _format(stored[name + _B], target)))
            layers[linear] = LoraLayer.record(
                rank=len(a),
                scale=scale,
                a=arrays[name, _A].view(np.uint8),
                b=arrays[linear, _B].view(np.uint8),
                dora_scales=dora_scales,
                shrink=shrinks.address,
                expand=expands.address,
            )
            self.max_rank = max(self.max_rank, len(a))
        table = LoraLayer.array([layers.get(linear, _NOT_ADAPTED) for linear in projections])
        # Keep alive only the arrays and the code, not the per-layer records.
        self.layers = replace(table, referents=(list(arrays.values()), kernels))
        self.nbytes = table.words.nbytes + sum(array.nbytes for array in arrays.values())


def lora_batch(adapters: Sequence[FusedAdapter | None]) -> Record:
    """Build a step's `LoraBatch` from each row's adapter.

    Consecutive rows with the same adapter form groups of up to `GROUP_ROWS`, which share a pass over its weights.
    """
    groups, stop, max_rank = [], 0, 0
    for adapter, run in groupby(adapters):
        start, stop = stop, stop + len(list(run))
        if adapter:
            max_rank = max(max_rank, adapter.max_rank)
            for first in range(start, stop, GROUP_ROWS):
                groups.append(LoraGroup.record(start=first, stop=min(first + GROUP_ROWS, stop), layers=adapter.layers))
    shrunk = np.empty((stop, MAX_PLACES, max_rank), np.float32)
    return LoraBatch.record(num_groups=len(groups), groups=LoraGroup.array(groups), max_rank=max_rank, shrunk=shrunk)


def _check_modules(adapter: Adapter, config: ModelConfig) -> None:
    others = {name.removesuffix(_A) for name in adapter.weights if name.endswith(_A)} - config.linears
    if strays := [module for module in others if not any(map(TOWER.search, module.split(".")))]:
        raise LoadError(
            f"The runner fused cannot adapt these layers of {adapter.base}: {some(strays)}. Set runner to packed."
        )


def _shapes(adapter: Adapter, linears: list[Linear], target: Target) -> dict[object, ArraySpec]:
    """Return the shape and dtype of each packed array: all A factors, then all B factors, then DoRA's scales.

    Each kind is in the order in which a step reads it. The parts of a joined layer, such as `qkv_proj`, share one A.
    """
    lanes, width = target.lanes, panel_width(target)
    a_shapes, b_shapes, dora_shapes = (dict[object, ArraySpec]() for _ in range(3))
    for linear in linears:
        a, b = (adapter.weights.stored[linear.name + end] for end in (_A, _B))
        a_type, b_type = (numpy_dtype(DTYPES[_format(factor, target)]) for factor in (a, b))
        (rank, inputs), outputs = a.shape, len(linear.outputs)
        a_shapes[linear.name, _A] = (rank * -(-inputs // lanes), lanes), a_type
        b_shapes[linear, _B] = (-(-outputs // width), rank, width), b_type
        if adapter.config.use_dora:
            dora_shapes[linear, _MAGNITUDE] = (outputs + width,), np.dtype(np.float32)
    return a_shapes | b_shapes | dora_shapes


def _format(factor: Stored, target: Target) -> WeightFormat:
    format = plain_format(factor.dtype)
    return FLOAT32 if format is FLOAT16 and not target.reads_float16 else format


def _pack_a(a: NDArray[Any], packed: NDArray[Any]) -> None:
    lanes = packed.shape[1]
    vectors = np.pad(a, ((0, 0), (0, -a.shape[1] % lanes))).reshape(len(a), -1, lanes)
    blocks = (vectors[first : first + RANK_BLOCK] for first in range(0, len(a), RANK_BLOCK))
    packed[:] = np.concatenate([block.swapaxes(0, 1).reshape(-1, lanes) for block in blocks])


def _pack_b(b: NDArray[Any], packed: NDArray[Any]) -> None:
    panels, ranks, width = packed.shape
    packed[:] = np.pad(b, ((0, -len(b) % width), (0, 0))).reshape(panels, width, ranks).swapaxes(1, 2)


def _row_lengths(weight: Stored, linear: Linear, a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the L2 norm of each row of `weight + b @ a`, by which DoRA divides its trained magnitudes.

    The base weights are read from their file, so quantisation does not change the norms.
    """
    size, lengths = max(1, _SHARD_VALUES // linear.in_features), []
    for start in range(0, len(b), size):
        adapted = b[start : start + size] @ a
        try:
            adapted += as_float32(weight.read(linear.outputs[start : start + size]))
        except LoadError as error:
            raise LoadError(f"A DoRA needs the base's files as they were at the start. {error}") from error
        lengths.append(np.linalg.norm(adapted, axis=1))
    return np.concatenate(lengths)
