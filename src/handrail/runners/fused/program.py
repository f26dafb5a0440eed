"""A list of operations, with the buffers and the packed weights that they work on. `decoder` adds the operations."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import LoadError
from handrail.models.config import SCORE, Linear
from handrail.planning.plan import Quantize
from handrail.repo.folder import some
from handrail.repo.stored import as_float32
from handrail.runners.fused.formats import INT4, WeightFormat, format_for
from handrail.runners.fused.jit import Record
from handrail.runners.fused.kernels import Kernel
from handrail.runners.fused.kernels.forward import Op, compile_task
from handrail.runners.fused.kernels.integer import QuantizeRows
from handrail.runners.fused.kernels.lora import MAX_PLACES, LoraExpand, LoraShrink
from handrail.runners.fused.kernels.matmul import Epilogue, Matmul, task_rows
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena, row_stride
from handrail.runners.fused.packer import Matrix, Packer, UnreadRows, Weight, input_moments
from handrail.runners.fused.support import activation_stride, description_of, sensitive_tensors

Rows = NDArray[np.float32]

_MAX_DEPTH = 2560  # a layer with more inputs is cut into pieces where it can be, to leave the L2 cache room for rows


class Projection(NamedTuple):
    """A linear layer, with the buffer that receives its result and how the result is stored there."""

    linear: Linear
    target: Rows
    epilogue: Epilogue = Epilogue.STORE
    multiplier: float = 1.0


class Program:
    """The operations of a forward pass, whose weights are packed as each operation is added.

    It reads and repacks a few rows at a time, so loading needs little more memory than the result. Its buffers have
    room for `rows` tokens. Without `calibrate`, int4 weights are rounded at once, and less accurately.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: Quantize,
        target: Target,
        rows: int,
        executor: Executor,
        calibrate: bool = True,
    ) -> None:
        self._config = config = description_of(checkpoint)
        self._weights, self._quantize, self._target = checkpoint.weights, quantize, target
        self._calibrate = calibrate
        self._lora_layers = {linear: index for index, linear in enumerate(config.projections)}
        self._unused = set(self._weights)
        self._sensitive = sensitive_tensors(config)
        self._arena = Arena()
        self._packer = Packer(target, self._arena, executor)
        self._rows, self.stride = rows, activation_stride(config)
        self._rounded = self.buffer()  # the quantized inputs of the latest integer product
        self._ops: list[Record] = []
        self._compiler = ThreadPoolExecutor(1)  # compiles while weights are repacked; LLVM allows only one thread

        self.logit_rows_only = False  # whether operations added from now on skip the rows that need no logits
        self.kernels: list[Kernel] = []  # `Op.kernel` is an index into this list
        # The int4 matrices that await calibration, by operation index. Call each function with the sample's number of
        # rows, once the sample has run up to that operation.
        self.unfilled: dict[int, Callable[[int], None]] = {}
        self.bytes_per_step = 0  # the bytes of weights that every step reads
        self.logits: Rows = Arena().zeros((rows, row_stride(config.lm_head.out_features)))

    def finish(self) -> None:
        self._compiler.shutdown()
        self.ops, self.num_ops = Op.array(self._ops), len(self._ops)
        if self._unused:
            raise LoadError(
                f"The runner fused does not hold these tensors: {some(self._unused)}. Set runner to packed."
            )

    def buffer(self) -> Rows:
        return self._arena.zeros((self._rows, self.stride))

    def read(self, name: str) -> NDArray[np.float32]:
        return as_float32(self._weights.read(self._use(name)))

    def vector(self, values: NDArray[np.float32]) -> Rows:
        return self._packer.vector(values)

    def vocabulary(self, name: str) -> Matrix:
        return self._packer.pack(self._weight(name, range(self._weights.shape(name)[0])), self._format(name))

    def linears(self, source: Rows, *projections: Projection) -> None:
        """Add linear layers that all read `source`. Their weights must have the same format."""
        lora_places = self._lora_shrink(source, [projection.linear for projection in projections])
        for place, projection in enumerate(projections):
            linear, inputs = projection.linear, projection.linear.in_features
            name = self._use(f"{linear.name}.weight")
            waits = place == 0 or projection.epilogue is not Epilogue.STORE
            can_cut = len(projections) == 1 and projection.epilogue in (Epilogue.STORE, Epilogue.ADD)
            pieces = -(-inputs // _MAX_DEPTH) if can_cut else 1
            depth = -(-inputs // pieces // 64) * 64
            for index, matrix in enumerate(self._pieces(name, linear.outputs, depth, source)):
                rows = self._inputs(source[:, index * depth :], matrix, again=place > 0)
                self._matmul(rows, matrix, projection, lora_places[linear.name], first_piece=index == 0, waits=waits)

    def output(self, source: Rows, embeddings: Matrix) -> None:
        """Add the output layer, which fills `logits`. With tied weights it reuses `embeddings`."""
        config = self._config
        name, linear = config.output if config.output in self._weights else config.embeddings, config.lm_head
        head = embeddings if name == config.embeddings else self.vocabulary(name)
        [lora_place] = self._lora_shrink(source, [linear]).values()
        logits = Projection(linear, self.logits, multiplier=config.logit_multiplier)
        self._matmul(self._inputs(source, head), head, logits, lora_place, first_piece=True, waits=True)

    def _pieces(self, name: str, outputs: range, depth: int, source: Rows) -> list[Matrix]:
        packer, format = self._packer, self._format(name)
        if format is not INT4 or not self._calibrate:
            return packer.pack_pieces(self._weight(name, outputs), format, depth)
        inputs = self._weights.shape(name)[1]
        pieces = packer.blank((len(outputs), inputs), format, depth)

        def fill(rows: int) -> None:
            packer.fill(pieces, self._weight(name, outputs), input_moments(source[:rows, :inputs]))

        self.unfilled[len(self._ops)] = fill
        return pieces

    def _weight(self, name: str, rows: range) -> Weight:
        """Return these rows of a tensor. If they are contiguous in a file, the packer's threads read them lazily."""
        stored = self._weights.stored[self._use(name)]
        stored = stored.fetch() if stored.fetch else stored
        return stored.read(rows) if stored.offset is None else UnreadRows(stored, rows)

    def _inputs(self, source: Rows, matrix: Matrix, again: bool = False) -> Rows:
        """Return the buffer that a product with `matrix` reads: `source`, or a quantized copy for int8 and int4.

        `again` means that the previous product read the same source, so the quantized copy exists already.
        """
        if not matrix.format.group:
            return source
        if not again:
            kernel = QuantizeRows(matrix.format, self.stride)
            self.add(kernel, source=source, inputs=matrix.inputs, target=self._rounded)
        return self._rounded

    def _lora_shrink(self, source: Rows, linears: list[Linear]) -> dict[str, int]:
        """Add the `LoraShrink` of layers that read `source`, and return each layer's place in `LoraBatch.shrunk`.

        The parts of a joined layer, such as `qkv_proj`, share one place.
        """
        layers = {linear.name: self._lora_layers[linear] for linear in linears}
        assert len(layers) <= MAX_PLACES
        self.add(
            LoraShrink(self.stride),
            source=source,
            inputs=linears[0].in_features,
            layers=np.array(list(layers.values()), np.int64),
            places=len(layers),
            gathered=self.logit_rows_only,
        )
        return {name: place for place, name in enumerate(layers)}

    def _matmul(
        self, source: Rows, matrix: Matrix, projection: Projection, lora_place: int, first_piece: bool, waits: bool
    ) -> None:
        """Add the product with one piece of a matrix. The first piece applies the bias and LoRA; the rest add to it."""
        self.bytes_per_step += matrix.nbytes
        layer = self._lora_layers[projection.linear]
        self.add(
            Matmul(matrix.format, self.stride, max(matrix.inputs, _MAX_DEPTH)),
            waits=waits,
            source=source,
            weight=matrix.record(),
            bias=self._bias(projection.linear) if first_piece else None,
            lora=LoraExpand.record(layer=layer, place=lora_place, adds=first_piece, gathered=self.logit_rows_only),
            multiplier=projection.multiplier,
            epilogue=projection.epilogue if first_piece else Epilogue.ADD,
            target=projection.target,
            target_stride=projection.target.shape[1],
            task_rows=task_rows(self._target, matrix.format, matrix.inputs),
        )

    def add(self, kernel: Kernel, waits: bool = True, **args: object) -> None:
        if kernel not in self.kernels:
            self.kernels.append(kernel)
            self._compiler.submit(compile_task, self._target, kernel)
        index, record = self.kernels.index(kernel), kernel.Args.record(**args)
        self._ops.append(Op.record(kernel=index, args=record, waits=waits, logit_rows_only=self.logit_rows_only))

    def _bias(self, linear: Linear) -> Rows | None:
        return self.vector(self.read(f"{linear.name}.bias")[linear.outputs]) if linear.bias else None

    def _format(self, name: str) -> WeightFormat:
        quantize = "none" if name == SCORE else self._quantize  # a classifier's head is tiny, and each row matters
        return format_for(self._weights.dtype(name), quantize, sensitive=name in self._sensitive)

    def _use(self, name: str) -> str:
        self._unused.discard(name)
        return name
