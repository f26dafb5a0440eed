"""A list of operations, with the buffers and the packed weights that they work on. `decoder` adds the operations."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.models.config import Linear, Mixture, ModelConfig
from handrail.planning.option import Quantize
from handrail.runners.fused.adapter import lora_indices
from handrail.runners.fused.calibration import input_moments
from handrail.runners.fused.disk_cache import DiskCache
from handrail.runners.fused.formats import INT4, WeightFormat
from handrail.runners.fused.kernels import ALL_ROWS, FIRST_ROUTED_ROWS, LOGIT_ROWS, Band, Kernel, Routing
from handrail.runners.fused.kernels.coded import ReorderInputs
from handrail.runners.fused.kernels.embed import Embed
from handrail.runners.fused.kernels.experts import Route
from handrail.runners.fused.kernels.forward import Op, compile_task
from handrail.runners.fused.kernels.integer import QuantizeRows
from handrail.runners.fused.kernels.lora import MAX_PLACES, LoraExpand, LoraShrink
from handrail.runners.fused.kernels.matmul import Epilogue, Matmul, Panels, task_rows
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.language.arguments import Record
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena, row_stride
from handrail.runners.fused.packer import Matrix, Packer
from handrail.runners.fused.sources import Sources, Unread, UnreadCodes, format_of
from handrail.runners.fused.support import activation_stride
from handrail.runners.fused.weight_cache import Packed, Unpacker

Rows = NDArray[np.float32]

_MAX_DEPTH = 2560  # a layer with more inputs is cut into pieces where it can be, to leave the L2 cache room for rows
_LEAST_SAMPLE = 8  # an expert to which calibration sends fewer rows is rounded without their guidance


class Projection(NamedTuple):
    """A linear layer, with the buffer that receives its result and how the result is stored there."""

    linear: Linear
    target: Rows
    epilogue: Epilogue = Epilogue.STORE
    multiplier: float = 1.0


class Program:
    """The operations of a forward pass, whose weights are packed as each operation is added.

    It reads and repacks a few rows at a time, so loading needs little more memory than the result. Its buffers have
    room for `rows` tokens. With `cached`, the weights come from there, packed already.
    """

    def __init__(
        self,
        config: ModelConfig,
        sources: Sources,
        quantize: Quantize,
        target: Target,
        rows: int,
        executor: Executor,
        disk: DiskCache,
        cached: Unpacker | None,
    ) -> None:
        self._config, self._sources, self._quantize, self._target = config, sources, quantize, target
        self._lora_layers = lora_indices(config)
        self._arena = Arena()
        self._packer = Packer(target, self._arena, executor, disk)
        self._disk, self._cached = disk, cached
        self._rows, self.stride = rows, activation_stride(config)
        self._prepared = self.buffer(routed=True)  # the latest product's inputs, if they were quantized or reordered
        self._ops: list[Record] = []
        self._compiler = ThreadPoolExecutor(1)  # compiles while weights are repacked; LLVM allows only one thread

        routed_rows, experts = (
            rows * config.top_k,
            max((each.experts.num_experts for each in config.mixtures), default=0),
        )
        self._expert_starts = np.zeros(experts + 1, np.int64)
        self._routes = {name: np.zeros(routed_rows + 1, np.int64) for name in ("places", "sources", "experts")}
        self._shares, self._bands = np.zeros(routed_rows, np.float32), Band.blank(routed_rows)
        self._num_mixtures, self._copies = 0, 1
        self._routing: Record | None = None  # set while the operations that are added work on routed rows

        self.logit_rows_only = False  # whether operations added from now on skip the rows that need no logits
        self.kernels: list[Kernel] = []  # `Op.kernel` is an index into this list
        # The int4 matrices that await calibration, by operation index. Call each function with the sample's number of
        # rows, once the sample has run up to that operation.
        self.unfilled: dict[int, Callable[[int], None]] = {}
        self.packed: list[Packed] = []  # all matrices, in the order in which they were added
        self.bytes_per_step = 0  # the bytes of weights that a step of one token reads
        self.logits: Rows = Arena().zeros((rows, row_stride(config.lm_head.out_features)))

    def finish(self) -> None:
        self._compiler.shutdown()
        self.ops, self.num_ops = Op.array(self._ops), len(self._ops)

    def buffer(self, routed: bool = False) -> Rows:
        """Allocate a buffer with a row for each token or, if it is `routed`, for each expert of each token."""
        return self._arena.zeros((self._rows * (self._config.top_k if routed else 1), self.stride))

    def read(self, name: str) -> NDArray[np.float32]:
        return self._sources.read(name)

    def vector(self, values: NDArray[np.float32]) -> Rows:
        return self._packer.vector(values)

    def embed(self, name: str, multiplier: float, target: Rows, skips_images: bool) -> Matrix:
        """Add the lookup of each row's token in a table of embeddings, and return the packed table."""
        weight = self._sources.table(name)
        [[table]] = self._pieces([weight], format_of(weight, self._quantize), weight.shape[1])
        kernel = Embed(table.format, table.inputs, self.stride)
        self.add(kernel, table=table.record(), multiplier=multiplier, skips_images=skips_images, target=target)
        return table

    @contextmanager
    def routed(self, mixture: Mixture, scores: Rows, expert_scales: Rows | None) -> Iterator[Record]:
        """Route the rows by the router's `scores`, and yield the `Routing`. What is added inside takes routed rows."""
        experts = mixture.experts
        routing = Routing.record(
            mixture=self._num_mixtures,
            shares=self._shares,
            starts=self._expert_starts,
            bands=self._bands,
            **self._routes,
        )
        format = format_of(self._sources.matrix(experts.up_proj), self._quantize, experts.up_proj)
        self.add(
            Route(experts.num_experts, mixture.top_k, mixture.renormalize, self.stride),
            scores=scores,
            expert_scales=expert_scales,
            routing=routing,
            band_rows=task_rows(self._target, format, experts.hidden_size),
            row_set=self._row_set(),
        )
        self._routing, self._copies = routing, mixture.top_k
        yield routing
        self._routing, self._copies, self._num_mixtures = None, 1, self._num_mixtures + 1

    def linears(self, source: Rows, *projections: Projection) -> None:
        """Add linear layers that all read `source`."""
        lora_places = self._lora_shrink(source, [projection.linear for projection in projections])
        quantized_for = None  # the format whose inputs an earlier of these layers has left in `_prepared`
        for place, projection in enumerate(projections):
            linear, inputs = projection.linear, projection.linear.in_features
            weights = self._sources.matrices(linear)
            format = format_of(weights[0], self._quantize, linear)
            can_cut = len(projections) == 1 and projection.epilogue in (Epilogue.STORE, Epilogue.ADD)
            unit, pieces = max(64, 2 * format.slice_depth), -(-inputs // _MAX_DEPTH) if can_cut else 1
            depth = -(-inputs // pieces // unit) * unit
            packed, own = self._pieces(weights, format, depth, source), self._reordered(source, weights)
            waits = place == 0 or projection.epilogue is not Epilogue.STORE or own is not source
            for index, matrices in enumerate(zip(*packed, strict=True)):
                rows = own[:, index * depth :]
                if format.group and format != quantized_for:
                    self._quantize_rows(rows, matrices[0])
                    quantized_for, waits = None if can_cut else format, True
                rows = self._prepared if format.group else rows
                self._matmul(rows, matrices, projection, lora_places[linear], first_piece=index == 0, waits=waits)

    def output(self, source: Rows, embeddings: Matrix) -> None:
        """Add the output layer, which fills `logits`. With tied weights it reuses `embeddings`."""
        linear, head = self._config.lm_head, embeddings
        weight, [lora_place] = self._sources.matrix(linear), self._lora_shrink(source, [linear]).values()
        if not self._sources.ties_output:
            [[head]] = self._pieces([weight], format_of(weight, self._quantize, linear), weight.shape[1])
        if head.format.group:
            self._quantize_rows(source, head)
        source = self._prepared if head.format.group else self._reordered(source, [weight])
        logits = Projection(linear, self.logits, multiplier=self._config.logit_multiplier)
        self._matmul(source, [head], logits, lora_place, first_piece=True, waits=True)

    def add(self, kernel: Kernel, waits: bool = True, **args: object) -> None:
        if kernel not in self.kernels:
            self.kernels.append(kernel)
            self._compiler.submit(compile_task, self._target, kernel, self._disk)
        index, record = self.kernels.index(kernel), kernel.Args.record(**args)
        self._ops.append(
            Op.record(kernel=index, args=record, waits=waits, logit_rows_only=self.logit_rows_only, copies=self._copies)
        )

    def _pieces(
        self, weights: Sequence[Unread], format: WeightFormat, depth: int, source: Rows | None = None
    ) -> Packed:
        self.packed.append(self._cached(format) if self._cached else self._pack(weights, format, depth, source))
        return self.packed[-1]

    def _pack(self, weights: Sequence[Unread], format: WeightFormat, depth: int, source: Rows | None) -> Packed:
        """Pack a projection's weights. Any to round to int4 stay blank until calibration shows what `source` holds."""
        if format is not INT4 or source is None or isinstance(weights[0], UnreadCodes):
            return self._packer.pack_pieces(weights, format, depth)
        packed, is_routed = self._packer.blank(weights, format, depth), self._routing is not None

        def fill(rows: int) -> None:
            bounds = pairwise(self._expert_starts[: len(weights) + 1] if is_routed else (0, rows))
            samples = (source[start:stop, : weights[0].shape[1]] for start, stop in bounds)
            moments = [input_moments(each) if len(each) >= _LEAST_SAMPLE or not is_routed else None for each in samples]
            self._packer.fill(packed, weights, moments)

        self.unfilled[len(self._ops)] = fill
        return packed

    def _quantize_rows(self, source: Rows, matrix: Matrix) -> None:
        self.add(QuantizeRows(matrix.format, self.stride), source=source, inputs=matrix.inputs, target=self._prepared)

    def _reordered(self, source: Rows, weights: Sequence[Unread]) -> Rows:
        """Return a buffer that has the inputs in the order of the weights' columns, which is usually `source`."""
        readers = [each.matrix.input_order for each in weights if isinstance(each, UnreadCodes)]
        if not (orders := [read() for read in readers if read]):
            return source
        self.add(
            ReorderInputs(self.stride),
            source=source,
            orders=self._arena.copy(np.stack(orders)),
            inputs=len(orders[0]),
            routing=self._routing,
            target=self._prepared,
        )
        return self._prepared

    def _lora_shrink(self, source: Rows, linears: list[Linear]) -> dict[Linear, int]:
        """Add the `LoraShrink` of layers that read `source`, and return each layer's place in `LoraBatch.shrunk`.

        The parts of a joined layer, such as `qkv_proj`, share one place. Those of stacked experts do not, as each may
        have been a layer of its own in training.
        """
        keys = {linear: linear if self._routing else linear.name for linear in linears}
        layers = {key: self._lora_layers[linear] for linear, key in keys.items()}
        assert len(layers) <= MAX_PLACES
        self.add(
            LoraShrink(self.stride),
            source=source,
            inputs=linears[0].in_features,
            layers=np.array(list(layers.values()), np.int64),
            places=len(layers),
            row_set=self._row_set(),
        )
        return {linear: list(layers).index(key) for linear, key in keys.items()}

    def _matmul(
        self,
        source: Rows,
        matrices: Sequence[Matrix],
        projection: Projection,
        lora_place: int,
        first_piece: bool,
        waits: bool,
    ) -> None:
        """Add the product with one piece of a projection. The first applies the bias and LoRA; the rest add to it."""
        matrix, layer = matrices[0], self._lora_layers[projection.linear]
        self.bytes_per_step += matrix.nbytes * self._copies
        self.add(
            Matmul(matrix.format, self.stride, max(matrix.inputs, _MAX_DEPTH)),
            waits=waits,
            source=source,
            weight=Panels.array([each.record() for each in matrices]),
            bias=self._biases(projection.linear) if first_piece and projection.linear.bias else None,
            routing=self._routing,
            lora=LoraExpand.record(layer=layer, place=lora_place, adds=first_piece, row_set=self._row_set()),
            multiplier=projection.multiplier,
            epilogue=projection.epilogue if first_piece else Epilogue.ADD,
            target=projection.target,
            target_stride=projection.target.shape[1],
            task_rows=task_rows(self._target, matrix.format, matrix.inputs),
        )

    def _biases(self, linear: Linear) -> Rows:
        padding = (0, -len(linear.outputs) % panel_width(self._target))
        return self.vector(np.pad(self._sources.biases(linear), ((0, 0), padding)).ravel())

    def _row_set(self) -> int:
        if self._routing:
            return FIRST_ROUTED_ROWS + self._num_mixtures
        return LOGIT_ROWS if self.logit_rows_only else ALL_ROWS
