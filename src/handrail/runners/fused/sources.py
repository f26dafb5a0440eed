"""Finds each of a described model's tensors in the checkpoint, whichever way it is named, stacked or quantised."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.expert_names import renamed, stored_apart
from handrail.checkpoint.quantized import UnknownFormatError, find_quantized, is_spare
from handrail.models.config import SCORE, ExpertLinear, Linear, ModelConfig, Router
from handrail.planning.option import Quantize
from handrail.repo.folder import some
from handrail.repo.quantized import GROUP_SIZES, CodedRows, Coding, QuantizedMatrix
from handrail.repo.stored import FLOATS, Stored, as_float32, numpy_dtype
from handrail.runners.fused.formats import INT4, INT8, WeightFormat, coded_format, format_for


@dataclass(frozen=True, slots=True)
class UnreadRows:
    """Rows of a stored matrix that are read lazily. Slicing it reads only those rows, if the file allows that."""

    stored: Stored
    rows: range
    expert: int | None = None  # which matrix it is, if the tensor stacks several
    transposed: bool = False
    is_spared: bool = False  # the checkpoint is stored quantised, and this layer was left out of that

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.stored.shape[-2 if self.transposed else -1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.stored.dtype)

    @property
    def is_read_whole(self) -> bool:
        """Return whether reading any of its rows reads them all."""
        return self.transposed or self.stored.load is not None

    def __getitem__(self, part: slice) -> NDArray[Any]:
        stored, rows = self.stored.fetch() if self.stored.fetch else self.stored, self.rows[part]
        if self.is_read_whole:
            whole = stored.read() if self.expert is None else stored.read(range(self.expert, self.expert + 1))[0]
            return (whole.T if self.transposed else whole)[rows.start : rows.stop : rows.step]
        first = rows.start + (self.expert or 0) * stored.shape[-2]
        flat = replace(stored, shape=(math.prod(stored.shape[:-1]), stored.shape[-1]))
        return flat.read(range(first, first + rows[-1] - rows[0] + 1))[:: rows.step]

    def as_float32(self, part: slice) -> NDArray[np.float32]:
        return as_float32(self[part])


@dataclass(frozen=True, slots=True)
class UnreadCodes:
    """Rows of a quantised matrix that are read lazily."""

    matrix: QuantizedMatrix
    rows: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    @property
    def coding(self) -> Coding:
        """Return the matrix's coding, with smaller groups if its own do not divide the inputs."""
        return replace(self.matrix.coding, group=math.gcd(self.matrix.coding.group, self.shape[1]))

    def __getitem__(self, part: slice) -> CodedRows:
        rows = self.rows[part]
        codes, scales, zero_points = self.matrix.read(range(rows[0], rows[-1] + 1))
        groups = np.arange(0, self.shape[1], self.coding.group) // self.matrix.coding.group
        zero_points = None if zero_points is None else zero_points[:: rows.step, groups]
        return CodedRows(codes[:: rows.step], scales[:: rows.step, groups], zero_points)

    def as_float32(self, part: slice) -> NDArray[np.float32]:
        rows = self.rows[part]
        return self.matrix.dequantize(range(rows[0], rows[-1] + 1))[:: rows.step]


Unread = UnreadRows | UnreadCodes


class Sources:
    """A checkpoint's tensors under the names of its `ModelConfig`. Only `read` and `biases` read any values."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self._config, self._quantization = config, checkpoint.config.quantization
        self._tensors = {renamed(config, name): stored for name, stored in checkpoint.weights.stored.items()}
        self._apart = stored_apart(config, self._tensors)
        self.ties_output = config.tie_word_embeddings and config.output not in self._tensors

    def read(self, name: str) -> NDArray[np.float32]:
        return as_float32(self._tensors[name].read())

    def table(self, name: str) -> UnreadRows:
        """Return a table of embeddings."""
        return UnreadRows(self._tensors[name], range(self._tensors[name].shape[0]))

    def matrices(self, linear: Linear) -> list[Unread]:
        """Return a projection's weights: one matrix, or one for each expert."""
        return [self.matrix(linear, expert) for expert in range(linear.num_matrices)]

    def matrix(self, linear: Linear, expert: int = 0) -> Unread:
        if linear == self._config.lm_head and self.ties_output:
            return self.table(self._config.embeddings)
        if isinstance(linear, ExpertLinear) and linear in self._apart:
            return self.matrix(linear.of_expert(expert))
        rows, first = linear.outputs, expert * linear.out_features
        if matrix := self._quantized(linear):
            return UnreadCodes(matrix, range(first + rows.start, first + rows.stop, rows.step))
        if isinstance(linear, ExpertLinear):
            return UnreadRows(self._tensors[linear.weight_name], rows, expert, linear.transposed)
        return UnreadRows(self._tensors[linear.weight_name], rows, is_spared=bool(self._quantization))

    def biases(self, linear: Linear) -> NDArray[np.float32]:
        """Return a projection's biases as [matrix, output]."""
        return self.read(linear.bias_name).reshape(linear.num_matrices, -1)[:, linear.outputs]

    def check(self) -> None:
        """Raise UnknownFormatError unless the tensors are the model's, each in a form that the kernels take."""
        config, used = self._config, set[str]()
        shapes = config.tensor_shapes()
        if self.ties_output:
            del shapes[config.output]
        for linear in (each for each in config.projections if each != config.lm_head or not self.ties_output):
            layers = [linear]
            if isinstance(linear, ExpertLinear) and linear in self._apart:
                layers = [linear.of_expert(expert) for expert in range(linear.num_experts)]
                shapes.pop(linear.name, None)
                shapes.update((layer.weight_name, (layer.out_features, layer.in_features)) for layer in layers)
            matrices = [self._quantized(layer) for layer in layers]
            if len({matrix and (matrix.coding, matrix.input_order is None) for matrix in matrices}) > 1:
                raise UnknownFormatError(f"experts in different formats, as in {linear.name}")
            for layer, matrix in zip(layers, matrices, strict=True):
                if matrix and matrix.shape[1] % GROUP_SIZES[0]:
                    raise UnknownFormatError(f"a quantised layer with {matrix.shape[1]} inputs")
                if matrix:
                    used.update(matrix.tensors)
                    shapes.pop(layer.weight_name, None)
        for name, shape in shapes.items():
            if (stored := self._tensors.get(name)) is None or stored.dtype not in FLOATS or stored.shape != shape:
                raise UnknownFormatError(f"the way in which {name} is stored")
        left_over = self._tensors.keys() - used - shapes.keys()
        if others := [name for name in left_over if not is_spare(self._quantization, name, self._tensors[name])]:
            raise UnknownFormatError(f"the tensors {some(others)}")

    def _quantized(self, linear: Linear) -> QuantizedMatrix | None:
        if not self._quantization:
            return None
        experts = (linear.num_experts,) if isinstance(linear, ExpertLinear) else ()
        shape = (*experts, linear.out_features, linear.in_features)
        return find_quantized(self._quantization, self._tensors, linear.weight_name, shape)


def format_of(weight: Unread, quantize: Quantize, linear: Linear | None = None) -> WeightFormat:
    """Return the format in which the kernels hold a weight of `linear`, or else a table of embeddings.

    A matrix that is stored quantised keeps its bits. `quantize` only lets it use the integer kernels, if it suits them.
    """
    if isinstance(linear, Router) or (linear and linear.weight_name == SCORE):  # these are tiny, and each row matters
        quantize = "none"
    if isinstance(weight, UnreadCodes):
        if quantize == "none" or not weight.matrix.suits_integer_kernels:
            return coded_format(weight.coding)
        return INT4 if weight.coding.bits == 4 else INT8
    return format_for(weight.stored.dtype, quantize, sensitive=linear is None or linear.sensitive or weight.is_spared)
