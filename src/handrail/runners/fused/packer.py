"""The repacking of a checkpoint's tensors into the layouts that the kernels read."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from handrail.repo.stored import Stored, as_float32, numpy_dtype
from handrail.runners.fused.formats import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    GROUP,
    HALVES,
    INT4,
    TIGHT,
    WeightFormat,
    plain_format,
)
from handrail.runners.fused.jit import Record, compile_kernel
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.matmul import Panels
from handrail.runners.fused.kernels.packing import Packing, pack
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena

_SHARE_BYTES = 1_000_000  # how much one thread reads at a time; a larger read would take fresh pages from the system
# With more exceptions than this share, as in a pruned model, plain bfloat16 is faster than TIGHT.
_MOST_EXCEPTIONS = 0.005
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(GROUP)] for j in range(GROUP)], np.float32)
_BLIND_TRIES, _GUIDED_TRIES = 4, 16  # how many int4 scales are tried, without and with calibration

# The calibration text shows how large each input of a layer tends to be, so that int4 can round best where it matters.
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

    format: WeightFormat
    inputs: int
    data: NDArray[np.uint8]  # [half, panel, slice, byte]; outputs and inputs are padded with zeros
    # For TIGHT, and otherwise empty:
    scales: NDArray[np.float32]
    exceptions: NDArray[Any]
    exception_starts: NDArray[np.int64]  # the index of each panel's first exception, followed by their total

    @property
    def depth(self) -> int:
        """Return the number of inputs, including padding."""
        return HALVES * self.format.slices(self.inputs) * self.format.slice_depth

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
        """Unpack the weights of these outputs to float32. This is how embeddings are looked up."""
        width = self.data.shape[-1] // self.format.slice_bytes
        panels, columns = np.divmod(outputs, width)

        def cells(start: int, stop: int | None, dtype: Any) -> NDArray[Any]:
            """Return the chosen outputs' bytes from `start` to `stop` of each slice, as [output, half, slice, cell]."""
            typed = self.data[..., start:stop].view(dtype).reshape(*self.data.shape[:3], -1, width)
            return np.ascontiguousarray(typed[:, panels, :, :, columns])

        weights: NDArray[np.float32]
        if self.format.group:
            levels = cells(2 * width, None, np.int32)[..., None].view(np.int8)
            if self.format is INT4:
                levels = np.concatenate([levels & 15, levels >> 4 & 15], axis=-1) - 8
            weights = levels * _from_bfloat16(cells(0, 2 * width, np.uint16))[..., None]
            if self.format.hadamard:  # this is exact, as each sum is a small integer times the scale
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


@dataclass(frozen=True, slots=True)
class UnreadRows:
    """Rows of a stored tensor that are read lazily. Slicing it reads only those rows from the file."""

    stored: Stored
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.stored.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.stored.dtype)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        return self.stored.read(self.rows[part])


Weight = NDArray[Any] | UnreadRows  # [outputs, inputs], with bfloat16 as uint16


class _PackingJob(NamedTuple):
    """The arguments for packing one matrix, and the arrays that receive its TIGHT exceptions."""

    record: Record
    exceptions: NDArray[Any]  # [panel, entry]
    counts: NDArray[np.int64]  # how many exceptions each panel has

    @classmethod
    def of(cls, matrix: Matrix, moments: NDArray[np.float32] | None) -> Self:
        padded = np.zeros((matrix.depth, 2), np.float32)
        padded[: matrix.inputs] = (1, 0) if moments is None else moments
        panels, capacity = matrix.data.shape[1], matrix.inputs + 16 if matrix.format is TIGHT else 0
        exceptions, counts = np.empty((panels, capacity), tight.EXCEPTION), np.zeros(panels, np.int64)
        record = Packing.record(
            matrix=matrix.record(),
            inputs=matrix.inputs,
            moments=padded,
            tries=_BLIND_TRIES if moments is None else _GUIDED_TRIES,
            exceptions=exceptions.view(np.int32),
            capacity=capacity,
            counts=counts,
        )
        return cls(record, exceptions, counts)


class Packer:
    """Packs weights for the kernels on `executor`'s threads. The results are allocated from `arena`."""

    def __init__(self, target: Target, arena: Arena, executor: Executor) -> None:
        self._target, self._arena, self._executor = target, arena, executor
        self._width = panel_width(target)

    def vector(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Copy `values` to the arena as float32, with a panel's width of zeros after them so that loads may overrun."""
        return self._arena.copy(np.pad(as_float32(values), (0, self._width)))

    def pack(self, weight: Weight, format: WeightFormat) -> Matrix:
        return self.pack_pieces(weight, format, weight.shape[1])[0]

    def pack_pieces(self, weight: Weight, format: WeightFormat, depth: int) -> list[Matrix]:
        """Split a weight along its input dimension into pieces of `depth` features, and pack each for the kernels."""
        # Without AVX-512's rotations and three-way logic, unpacking TIGHT costs more than its fewer bytes save.
        if format is BFLOAT16 and "avx512f" in self._target.features and (pieces := self.tighten(weight, depth)):
            return pieces
        self.fill(pieces := self.blank(weight.shape, format, depth), weight)
        return pieces

    def tighten(self, weight: Weight, depth: int) -> list[Matrix] | None:
        """Pack a bfloat16 tensor as TIGHT pieces. Return None if its values do not suit that format."""
        jobs = self.fill(pieces := self.blank(weight.shape, TIGHT, depth), weight)
        too_many = sum(job.counts.sum() for job in jobs) > _MOST_EXCEPTIONS * math.prod(weight.shape) + 16
        if too_many or any(job.counts.max() > job.exceptions.shape[1] for job in jobs):
            self._arena.take_back(pieces[0].data)
            return None
        copy = self._arena.copy
        return [
            replace(
                piece,
                exceptions=copy(np.concatenate([panel[:n] for panel, n in zip(exceptions, counts, strict=True)])),
                exception_starts=copy(np.concatenate([[0], counts.cumsum()])),
            )
            for piece, (_, exceptions, counts) in zip(pieces, jobs, strict=True)
        ]

    def blank(self, shape: tuple[int, ...], format: WeightFormat, depth: int) -> list[Matrix]:
        """Allocate zeroed pieces of up to `depth` inputs for a matrix of this shape.

        Their data is a single allocation and the arena's latest, so that `Arena.take_back` can free it.
        """
        format, panels = self._readable(format), -(-shape[0] // self._width)
        inputs = [min(depth, shape[1] - start) for start in range(0, shape[1], depth)]
        scales = self._arena.zeros((len(inputs), panels * self._width if format is TIGHT else 0))
        slice_bytes, ends = self._width * format.slice_bytes, np.cumsum([format.slices(count) for count in inputs])
        data = np.split(self._arena.zeros((int(ends[-1]), HALVES * panels * slice_bytes), np.uint8), ends[:-1])
        self._arena.populate(data[0], self._executor)
        none = np.empty(0, tight.EXCEPTION), np.empty(0, np.int64)
        return [
            Matrix(format, count, part.reshape(HALVES, panels, -1, slice_bytes), own_scales, *none)
            for count, part, own_scales in zip(inputs, data, scales, strict=True)
        ]

    def fill(
        self, pieces: list[Matrix], weight: Weight, moments: NDArray[np.float32] | None = None
    ) -> list[_PackingJob]:
        """Pack `weight` into the blank `pieces`, and return each piece's job, which has any TIGHT exceptions.

        Each thread reads a few rows at a time, and packs them while they are in its cache. `moments`, from
        `input_moments`, guides the rounding to int4.
        """
        format, width, (outputs, inputs) = pieces[0].format, self._width, weight.shape
        given = BFLOAT16 if weight.dtype == np.uint16 else plain_format(weight.dtype.name)
        stored = format if format in DTYPES else self._readable(given)
        kernel = compile_kernel(self._target, pack, stored, format)
        starts = range(0, inputs, pieces[0].inputs)
        jobs = [
            _PackingJob.of(piece, moments if moments is None else moments[start : start + piece.inputs])
            for piece, start in zip(pieces, starts, strict=True)
        ]
        share = max(1, _SHARE_BYTES // (width * inputs * weight.dtype.itemsize)) * width

        def pack_share(first: int) -> None:
            read = weight[first : first + share]
            read, panels = as_float32(read) if stored is FLOAT32 else read, -(-len(read) // width)
            for piece, start, job in zip(pieces, starts, jobs, strict=True):
                rows, depth = read[:, start : start + piece.inputs], piece.depth
                if rows.shape != (panels * width, depth) or rows.strides[1] != rows.itemsize:
                    rows = np.ascontiguousarray(np.pad(rows, ((0, -len(rows) % width), (0, depth - piece.inputs))))
                kernel(
                    job=job.record,
                    rows=rows.view(np.uint8),
                    row_bytes=rows.strides[0],
                    scratch=np.empty(4 * depth * width, np.uint8),
                    first=first // width,
                    panels=panels,
                )

        list(self._executor.map(pack_share, range(0, outputs, share)))
        return jobs

    def _readable(self, format: WeightFormat) -> WeightFormat:
        return FLOAT32 if format is FLOAT16 and not self._target.reads_float16 else format


def calibration_sample(tokenizer: Any, vocab_size: int) -> list[int]:
    return [token for token in tokenizer.encode(_CALIBRATION_TEXT) if token < vocab_size][:CALIBRATION_TOKENS] or [0]


def input_moments(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each input's variance and mean over the tokens in `rows`, as [input, 2].

    Each token is first scaled to the same norm, because the first token's values can be vastly larger than the rest.
    """
    scaled = rows / (np.sqrt(np.einsum("ti,ti->t", rows, rows) / rows.shape[1])[:, None] + 1e-30)
    scaled -= (mean := scaled.mean(axis=0))
    variance = np.einsum("ti,ti->i", scaled, scaled) / len(rows)
    # Every variance gets a floor, because an input that is small in this text may matter in another.
    return np.stack([variance + 0.25 * np.median(variance) + 1e-6, mean], axis=1, dtype=np.float32)
