"""Repacks a checkpoint's tensors for the kernels."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.loading.tensor_files import as_float32
from handrail.runners.fused.formats import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    GROUP,
    HALVES,
    INT4,
    TIGHT,
    Format,
    plain_format,
)
from handrail.runners.fused.jit import Record, compile_kernel
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.matmul import RANK_GROUP, Panels
from handrail.runners.fused.kernels.packing import Packing, pack
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena

_JOB_WEIGHTS = 1 << 19  # for one thread at a time
# With more exceptions than this share, as in a pruned model, plain bfloat16 is faster than TIGHT.
_MOST_EXCEPTIONS = 0.005
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(GROUP)] for j in range(GROUP)], np.float32)
_BLIND_TRIES, _GUIDED_TRIES = 4, 16  # of int4 grids, without and with calibration

# int4 rounds with most care where it matters. What a layer's inputs are like is learnt from this text.
CALIBRATION_TOKENS = 192
_CALIBRATION_TEXT = """Question: How do I keep a sourdough starter alive while I travel?
Answer: Feed it, then put it in the fridge; it will last about 3 weeks.

def mean(values):
    return sum(values) / len(values)  # fails if empty

{"order": 4172, "status": "shipped", "total": 38.95}

Le train pour Lyon part à huit heures. Danke für Ihre Hilfe! 今天天气很好。
In 1869, after a decade of digging, the canal opened and shortened the voyage between Europe and Asia by thousands of \
miles. Critics had said that it would silt up, but trade grew quickly. "We were wrong," one of them admitted later.
1. Check whether the patient has a fever.
2. If x > 2y, explain why the result must be positive."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix as the kernels hold it."""

    format: Format
    inputs: int
    data: NDArray[np.uint8]  # [half, panel, slice, byte]; outputs and inputs are padded with zeros
    # For TIGHT, and otherwise empty:
    scales: NDArray[np.float32]
    exceptions: NDArray[Any]
    exception_starts: NDArray[np.int64]  # for each panel, and the end

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.exceptions.nbytes

    def record(self) -> Record:
        _, panels, slices, slice_bytes = self.data.shape
        return Panels.record(
            data=self.data,
            panels=panels,
            slices=slices,
            panel_bytes=slices * slice_bytes,
            scales=self.scales,
            exceptions=self.exceptions.view(np.int32),
            exception_starts=self.exception_starts,
        )

    def rows(self, outputs: Sequence[int]) -> NDArray[np.float32]:
        """The weights of some outputs, as the kernels see them. With tied weights, these are the embeddings."""
        width = self.data.shape[-1] // self.format.slice_bytes
        panels, columns = np.divmod(outputs, width)

        def cells(start: int, stop: int | None, dtype: Any) -> NDArray[Any]:
            """[output, half, slice, cell]"""
            typed = self.data[..., start:stop].view(dtype).reshape(*self.data.shape[:3], -1, width)
            return np.ascontiguousarray(typed[:, panels, :, :, columns])

        weights: NDArray[np.float32]
        if self.format.group:
            levels = cells(2 * width, None, np.int32)[..., None].view(np.int8)
            if self.format is INT4:
                levels = np.concatenate([levels & 15, levels >> 4 & 15], axis=-1) - 8
            weights = levels * _from_bfloat16(cells(0, 2 * width, np.uint16))[..., None]
            if self.format.mixed:  # exactly, as each sum is a small integer times the scale
                weights = np.einsum("gi,ij->gj", weights.reshape(-1, GROUP), _HADAMARD)
        elif self.format is TIGHT:
            weights = _from_bfloat16(tight.read_cells(cells(0, None, np.uint32))).reshape(len(outputs), -1)
            weights *= self.scales[list(outputs), None]
            for row, panel, column in zip(weights, panels, columns, strict=True):
                listed = self.exceptions[self.exception_starts[panel] : self.exception_starts[panel + 1]]
                own = listed[listed["column"] == column]
                row[own["input"]] = own["weight"]
        elif self.format is BFLOAT16:
            weights = _from_bfloat16(cells(0, None, np.uint32).view(np.uint16))
        else:
            weights = cells(0, None, np.float16 if self.format is FLOAT16 else np.float32).astype(np.float32)
        return weights.reshape(len(outputs), -1)[:, : self.inputs]


def _from_bfloat16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


class Packer:
    """What it returns lives in `arena`."""

    def __init__(self, target: Target, arena: Arena, executor: Executor) -> None:
        self._target, self._arena, self._executor = target, arena, executor
        self._width = panel_width(target)

    def vector(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Padded to whole panels."""
        return self._arena.copy(np.pad(as_float32(values), (0, self._width)))

    def lora_a(self, weight: NDArray[Any]) -> NDArray[np.float32]:
        """From [ranks, inputs] to the order that `LoraShrink` reads."""
        lanes, (ranks, inputs) = self._target.lanes, weight.shape
        padded = np.pad(as_float32(weight), ((0, -ranks % RANK_GROUP), (0, -inputs % lanes)))
        return self._arena.copy(padded.reshape(len(padded) // RANK_GROUP, RANK_GROUP, -1, lanes).swapaxes(1, 2))

    def pack(self, weight: NDArray[Any], format: Format) -> Matrix:
        """`weight` is [outputs, inputs], with bfloat16 as uint16."""
        # Without AVX-512's rotations and three-way logic, unpacking TIGHT costs more than its fewer bytes save.
        if format is BFLOAT16 and "avx512f" in self._target.features and (matrix := self.tighten(weight)):
            return matrix
        self.fill(matrix := self.blank(weight.shape[0], weight.shape[1], format), weight)
        return matrix

    def tighten(self, weight: NDArray[Any]) -> Matrix | None:
        """A bfloat16 tensor as TIGHT, if its values allow."""
        exceptions, counts = self.fill(matrix := self.blank(weight.shape[0], weight.shape[1], TIGHT), weight)
        if counts.max() > exceptions.shape[1] or counts.sum() > _MOST_EXCEPTIONS * weight.size + 16:
            self._arena.take_back(matrix.data)
            return None
        listed = np.concatenate([panel[:count] for panel, count in zip(exceptions, counts, strict=True)])
        starts = np.concatenate([[0], counts.cumsum()])
        return replace(matrix, exceptions=self._arena.copy(listed), exception_starts=self._arena.copy(starts))

    def blank(self, outputs: int, inputs: int, format: Format) -> Matrix:
        format, panels = self._readable(format), -(-outputs // self._width)
        scales = self._arena.zeros((panels * self._width if format is TIGHT else 0,))
        data = self._arena.zeros((HALVES, panels, format.slices(inputs), self._width * format.slice_bytes), np.uint8)
        return Matrix(format, inputs, data, scales, np.empty(0, tight.EXCEPTION), np.empty(0, np.int64))

    def fill(
        self, matrix: Matrix, weight: NDArray[Any], moments: NDArray[np.float32] | None = None
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """`moments` of the inputs guide rounding. Returns each panel's exceptions, and how many it has."""
        format, (_, panels, slices, _) = matrix.format, matrix.data.shape
        given = BFLOAT16 if weight.dtype == np.uint16 else plain_format(weight.dtype.name)
        stored = format if format in DTYPES else self._readable(given)
        outputs, depth = panels * self._width, HALVES * slices * format.slice_depth
        rows = as_float32(weight) if stored is FLOAT32 else weight
        if rows.shape != (outputs, depth) or rows.strides[1] != rows.itemsize:
            rows = np.ascontiguousarray(np.pad(rows, ((0, outputs - len(rows)), (0, depth - matrix.inputs))))
        padded_moments = np.zeros((depth, 2), np.float32)
        padded_moments[: matrix.inputs] = (1, 0) if moments is None else moments
        capacity = matrix.inputs + 16 if format is TIGHT else 0
        exceptions, counts = np.empty((panels, capacity), tight.EXCEPTION), np.zeros(panels, np.int64)
        job = Packing.record(
            matrix=matrix.record(),
            rows=rows.view(np.uint8),
            row_bytes=rows.strides[0],
            inputs=matrix.inputs,
            moments=padded_moments,
            tries=_BLIND_TRIES if moments is None else _GUIDED_TRIES,
            exceptions=exceptions.view(np.int32),
            capacity=capacity,
            counts=counts,
        )
        kernel = compile_kernel(self._target, pack, stored, format)
        share = max(1, _JOB_WEIGHTS // (depth * self._width))

        def pack_share(first: int) -> None:
            scratch = np.empty(4 * depth * self._width, np.uint8)
            kernel(job=job, scratch=scratch, first=first, stop=min(panels, first + share))

        list(self._executor.map(pack_share, range(0, panels, share)))
        return exceptions, counts

    def _readable(self, format: Format) -> Format:
        return FLOAT32 if format is FLOAT16 and not self._target.reads_float16 else format


def calibration_sample(tokenizer: Any, vocab_size: int) -> list[int]:
    return [token for token in tokenizer.encode(_CALIBRATION_TEXT) if token < vocab_size][:CALIBRATION_TOKENS] or [0]


def input_moments(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """[input, (variance, mean)]. Each token counts alike, though the first one's values can be vastly larger."""
    scaled = rows.astype(np.float64)
    scaled /= np.sqrt(np.square(scaled).mean(axis=1, keepdims=True)) + 1e-30
    variance = scaled.var(axis=0)
    # An input that this text leaves quiet may matter to another.
    return np.stack([variance + 0.25 * np.median(variance) + 1e-6, scaled.mean(axis=0)], axis=1).astype(np.float32)
