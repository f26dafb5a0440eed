"""An adapter as the kernels read it, and the rows of a step that each adapter applies to."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.expert_lora import MixtureAdapter, ParameterLora, as_plain_lora
from handrail.checkpoint.layout import TOWER
from handrail.core.errors import LoadError
from handrail.models.config import ExpertLinear, Linear, ModelConfig
from handrail.repo.folder import some
from handrail.repo.stored import Stored, as_float32, numpy_dtype
from handrail.runners.fused.disk_cache import DiskCache
from handrail.runners.fused.formats import DTYPES, FLOAT16, FLOAT32, plain_format
from handrail.runners.fused.jit import compile_kernel
from handrail.runners.fused.kernels import LoraBatch, LoraGroup, LoraLayer
from handrail.runners.fused.kernels.lora import GROUP_ROWS, MAX_PLACES, RANK_BLOCK, expand, shrink
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.language.arguments import Record
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import ArraySpec, zeros_together
from handrail.runners.fused.sources import Sources, Unread
from handrail.runners.fused.support import why_not_applied

_A, _B, _MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
_SHARD_VALUES = 1 << 20  # how many of a layer's weights are read at a time to compute DoRA's scales
_FORMATS = {numpy_dtype(name): format for format, name in DTYPES.items()}


def lora_indices(config: ModelConfig) -> dict[Linear, int]:
    """Return the index of each projection's first `LoraLayer` in an adapter's table."""
    projections = config.projections
    return dict(zip(projections, accumulate((each.num_matrices for each in projections), initial=0), strict=False))


class FusedAdapter:
    """A LoRA or DoRA adapter, packed for the kernels.

    It takes about as much memory as its stored tensors, and works with the base weights in any format.
    """

    def __init__(self, adapter: Adapter, config: ModelConfig, base: Sources, target: Target, disk: DiskCache) -> None:
        if (plain := as_plain_lora(adapter, config)) is None:
            raise LoadError(f"The runner fused declines: {why_not_applied(adapter, config)}. Set runner to packed.")
        self._target, self._disk, self._indices = target, disk, lora_indices(config)
        self._referents: list[object] = []  # the arrays and the code that the table points to
        self.layers = LoraLayer.blank(sum(each.num_matrices for each in self._indices))
        self.layers.referents = self._referents
        self.nbytes, self.max_rank, self.adapts_experts = 8 * len(self.layers.words), 0, False
        if isinstance(plain, MixtureAdapter):
            for lora in plain.on_parameters():
                self._add_parameter(lora)
            plain = plain.on_linear_layers()
        self._add_linear_layers(plain, base)

    def _add_linear_layers(self, adapter: Adapter, base: Sources) -> None:
        stored = adapter.weights.stored
        linears = [linear for linear in self._indices if linear.name + _A in stored]
        _check_modules(adapter, {linear.name for linear in linears})
        # All A factors come first, then all B factors, then DoRA's scales, each in the order in which a step reads it.
        # The parts of a joined layer, such as `qkv_proj`, share one A.
        a_shapes = {(each.name, _A): self._a_spec(stored[each.name + _A]) for each in linears}
        b_shapes = {(each, _B): self._b_spec(stored[each.name + _B], each) for each in linears}
        sizes = {(each, _MAGNITUDE): (len(each.outputs) + panel_width(self._target),) for each in linears}
        dora_shapes = {key: (size, np.dtype(np.float32)) for key, size in sizes.items() if adapter.config.use_dora}
        arrays = self._allocate({**a_shapes, **b_shapes, **dora_shapes})
        for linear in linears:
            name, scale = linear.name, adapter.config.scale(linear.name)
            a, b = stored[name + _A].read(), stored[name + _B].read(linear.outputs)
            _pack_a(a, arrays[name, _A])
            _pack_b(b, arrays[linear, _B])
            if (dora_scales := arrays.get((linear, _MAGNITUDE))) is not None:
                lengths = _row_lengths(base.matrix(linear), as_float32(a), as_float32(b) * np.float32(scale))
                dora_scales[: len(b)] = as_float32(stored[name + _MAGNITUDE].read(linear.outputs)) / lengths
            self._enter(self._indices[linear], scale, arrays[name, _A], arrays[linear, _B], dora_scales)

    def _add_parameter(self, lora: ParameterLora) -> None:
        """Add the LoRA of a router or of stacked experts, to each projection whose outputs it changes."""
        linears = [linear for linear in self._indices if linear.weight_name == lora.parameter]
        first = linears[0]
        a, b = lora.factors(transposed=isinstance(first, ExpertLinear) and first.transposed)
        if a.shape[2] != first.in_features or lora.start + b.shape[1] > first.out_features:
            raise LoadError(
                f"The adapter's factors for {lora.parameter} have its inputs and outputs the other way round."
            )
        linears = [
            each for each in linears if lora.start <= each.outputs[0] and each.outputs[-1] < lora.start + b.shape[1]
        ]
        rank, lanes, width, dtype = a.shape[1], self._target.lanes, panel_width(self._target), np.dtype(np.float32)
        shapes: dict[object, ArraySpec] = {_A: ((len(a), rank * -(-first.in_features // lanes), lanes), dtype)}
        shapes |= {each: ((len(a), -(-len(each.outputs) // width), rank, width), dtype) for each in linears}
        arrays = self._allocate(shapes)
        for expert in range(len(a)):
            _pack_a(a[expert], arrays[_A][expert])
            for linear in linears:
                rows = linear.outputs
                _pack_b(b[expert, rows.start - lora.start : rows.stop - lora.start : rows.step], arrays[linear][expert])
                self._enter(self._indices[linear] + expert, 1.0, arrays[_A][expert], arrays[linear][expert], None)
        self.adapts_experts |= isinstance(first, ExpertLinear)

    def _enter(self, index: int, scale: float, a: NDArray[Any], b: NDArray[Any], dora_scales: object) -> None:
        """Enter packed factors in the table, with the code that reads their types."""
        kernels = [
            compile_kernel(self._target, kernel, _FORMATS[each.dtype], disk=self._disk)
            for kernel, each in ((shrink, a), (expand, b))
        ]
        self.layers[index] = LoraLayer.record(
            rank=b.shape[1],
            scale=scale,
            a=a.view(np.uint8),
            b=b.view(np.uint8),
            dora_scales=dora_scales,
            shrink=kernels[0].address,
            expand=kernels[1].address,
        )
        self._referents += kernels
        self.max_rank = max(self.max_rank, b.shape[1])

    def _allocate(self, shapes: Mapping[Any, ArraySpec]) -> dict[object, NDArray[Any]]:
        self._referents.append(arrays := zeros_together(shapes))
        self.nbytes += sum(array.nbytes for array in arrays.values())
        return arrays

    def _a_spec(self, a: Stored) -> ArraySpec:
        lanes = self._target.lanes
        return (a.shape[0] * -(-a.shape[1] // lanes), lanes), self._dtype(a)

    def _b_spec(self, b: Stored, linear: Linear) -> ArraySpec:
        width = panel_width(self._target)
        return (-(-len(linear.outputs) // width), b.shape[1], width), self._dtype(b)

    def _dtype(self, factor: Stored) -> np.dtype[Any]:
        format = plain_format(factor.dtype)
        return numpy_dtype(DTYPES[FLOAT32 if format is FLOAT16 and not self._target.reads_float16 else format])


def lora_batches(adapters: Sequence[FusedAdapter | None], logit_rows: list[int], mixtures: int, top_k: int) -> Record:
    """Build a step's `LoraBatch` for each set of rows, from each row's adapter. `Route` fills those of routed rows."""
    every = _lora_batch(adapters)
    gathered = _lora_batch([adapters[row] for row in logit_rows]) if len(logit_rows) < len(adapters) else every
    if not mixtures:
        return LoraBatch.array([every, gathered])
    rank = max((adapter.max_rank for adapter in adapters if adapter and adapter.adapts_experts), default=0)
    groups, shrunk = (
        LoraGroup.blank(len(adapters) * top_k),
        np.empty((len(adapters) * top_k, MAX_PLACES, rank), np.float32),
    )
    routed = LoraBatch.record(num_groups=0, groups=groups if rank else None, max_rank=rank, shrunk=shrunk)
    return LoraBatch.array([every, gathered, *[routed] * mixtures])


def _lora_batch(adapters: Sequence[FusedAdapter | None]) -> Record:
    """Group consecutive rows with the same adapter, up to `GROUP_ROWS` at a time, to share a pass over its weights."""
    groups, stop, max_rank = [], 0, 0
    for adapter, run in groupby(adapters):
        start, stop = stop, stop + len(list(run))
        if adapter:
            max_rank = max(max_rank, adapter.max_rank)
            for first in range(start, stop, GROUP_ROWS):
                groups.append(LoraGroup.record(start=first, stop=min(first + GROUP_ROWS, stop), layers=adapter.layers))
    shrunk = np.empty((stop, MAX_PLACES, max_rank), np.float32)
    return LoraBatch.record(num_groups=len(groups), groups=LoraGroup.array(groups), max_rank=max_rank, shrunk=shrunk)


def _check_modules(adapter: Adapter, found: set[str]) -> None:
    others = {name.removesuffix(_A) for name in adapter.weights if name.endswith(_A)} - found
    if strays := [module for module in others if not any(map(TOWER.search, module.split(".")))]:
        raise LoadError(
            f"The runner fused cannot adapt these layers of {adapter.base}: {some(strays)}. Set runner to packed."
        )


def _pack_a(a: NDArray[Any], packed: NDArray[Any]) -> None:
    lanes = packed.shape[1]
    vectors = np.pad(a, ((0, 0), (0, -a.shape[1] % lanes))).reshape(len(a), -1, lanes)
    blocks = (vectors[first : first + RANK_BLOCK] for first in range(0, len(a), RANK_BLOCK))
    packed[:] = np.concatenate([block.swapaxes(0, 1).reshape(-1, lanes) for block in blocks])


def _pack_b(b: NDArray[Any], packed: NDArray[Any]) -> None:
    panels, ranks, width = packed.shape
    packed[:] = np.pad(b, ((0, -len(b) % width), (0, 0))).reshape(panels, width, ranks).swapaxes(1, 2)


def _row_lengths(weight: Unread, a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the L2 norm of each row of `weight + b @ a`, by which DoRA divides its trained magnitudes.

    The base weights are read from their file, so the setting `quantize` does not change the norms.
    """
    size, lengths = max(1, _SHARD_VALUES // weight.shape[1]), []
    for start in range(0, len(b), size):
        adapted = b[start : start + size] @ a
        try:
            adapted += weight.as_float32(slice(start, start + size))
        except LoadError as error:
            raise LoadError(f"A DoRA needs the base's files as they were at the start. {error}") from error
        lengths.append(np.linalg.norm(adapted, axis=1))
    return np.concatenate(lengths)
