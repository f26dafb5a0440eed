"""The repacking of a checkpoint's tensors into the layouts that the kernels read."""

import math
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from handrail.repo.quantized import CodedRows
from handrail.repo.stored import as_float32
from handrail.runners.fused.disk_cache import DiskCache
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
from handrail.runners.fused.jit import compile_kernel
from handrail.runners.fused.kernels import coded, tight
from handrail.runners.fused.kernels.matmul import Panels
from handrail.runners.fused.kernels.packing import Packing, pack
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.language.arguments import Record
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena
from handrail.runners.fused.sources import Unread, UnreadCodes, UnreadRows

_SHARE_BYTES = 1_000_000  # how much one thread reads at a time; a larger read would take fresh pages from the system
# With more exceptions than this share, as in a pruned model, plain bfloat16 is faster than TIGHT.
_MOST_EXCEPTIONS = 0.005
_BLIND_TRIES, _GUIDED_TRIES = 4, 16  # how many int4 scales are tried, without and with calibration


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix as the kernels hold it."""

    format: WeightFormat
    inputs: int
    stored: NDArray[np.uint8]  # `data` as it lies in memory
    by_panel: bool  # whether a panel's two halves are adjacent there
    # For TIGHT, and otherwise empty:
    scales: NDArray[np.float32]
    exceptions: NDArray[Any]
    exception_starts: NDArray[np.int64]  # the index of each panel's first exception, followed by their total

    @property
    def data(self) -> NDArray[np.uint8]:
        """Return the weights as [half, panel, slice, byte]. Outputs and inputs are padded with zeros."""
        return self.stored.swapaxes(0, 1) if self.by_panel else self.stored

    @property
    def depth(self) -> int:
        """Return the number of inputs, including padding."""
        return HALVES * self.format.slices(self.inputs) * self.format.slice_depth

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.exceptions.nbytes

    def record(self) -> Record:
        (_, panels, slices, _), (half_stride, panel_stride, *_) = self.data.shape, self.data.strides
        return Panels.record(
            data=self.data,
            panels=panels,
            inputs=self.inputs,
            slices=slices,
            panel_stride=panel_stride,
            half_stride=half_stride,
            scales=self.scales,
            exceptions=self.exceptions.view(np.int32),
            exception_starts=self.exception_starts,
        )


def _int4_slices(rows: CodedRows, width: int) -> NDArray[np.uint8]:
    """Lay out stored 4-bit codes and their bfloat16 scales, unchanged, as INT4's [panel, slice, byte]."""
    groups, padding = rows.codes.shape[1] // GROUP, ((0, -len(rows.codes) % width), (0, 0))
    scales = np.pad(rows.scales.repeat(groups // rows.scales.shape[1], axis=1), padding).reshape(-1, width, groups)
    words = np.ascontiguousarray(np.pad(rows.codes, padding)).view(np.uint32)
    cells = (words[:, ::2] | words[:, 1::2] << 4).reshape(len(scales), width, -1)
    parts = (np.ascontiguousarray(each.swapaxes(1, 2)).view(np.uint8) for each in (scales, cells))
    return np.concatenate([part.reshape(len(scales), groups, -1) for part in parts], axis=2)


Weight = NDArray[Any] | Unread  # [outputs, inputs], with bfloat16 as uint16
Pieces = list[Matrix]  # one matrix, cut along its inputs
Moments = NDArray[np.float32] | None  # from `calibration.input_moments`, to guide the rounding to int4


class _PackingJob(NamedTuple):
    """The arguments for packing one matrix, and the arrays that receive its TIGHT exceptions."""

    record: Record
    exceptions: NDArray[Any]  # [panel, entry]
    counts: NDArray[np.int64]  # how many exceptions each panel has

    @classmethod
    def of(cls, matrix: Matrix, moments: Moments) -> Self:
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

    def __init__(self, target: Target, arena: Arena, executor: Executor, disk: DiskCache | None = None) -> None:
        self._target, self._arena, self._executor, self._disk = target, arena, executor, disk
        self._width = panel_width(target)
        self._compiling = threading.Lock()  # or each thread would compile the same kernel

    def vector(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Copy `values` to the arena as float32, with a panel's width of zeros after them so that loads may overrun."""
        return self._arena.copy(np.pad(as_float32(values), (0, self._width)))

    def pack_pieces(self, weights: Sequence[Weight], format: WeightFormat, depth: int) -> list[Pieces]:
        """Cut weights of one shape into pieces of `depth` inputs, and pack them all in the same format."""
        # Without AVX-512's rotations and three-way logic, unpacking TIGHT costs more than its fewer bytes save.
        if format is BFLOAT16 and "avx512f" in self._target.features and (packed := self.tighten(weights, depth)):
            return packed
        self.fill(packed := self.blank(weights, format, depth), weights)
        return packed

    def tighten(self, weights: Sequence[Weight], depth: int) -> list[Pieces] | None:
        """Pack bfloat16 weights as TIGHT. Return None if their values do not suit that format."""
        jobs = self.fill(packed := self.blank(weights, TIGHT, depth), weights)
        every = [job for own in jobs for job in own]
        most = _MOST_EXCEPTIONS * len(weights) * math.prod(weights[0].shape) + 16
        if sum(job.counts.sum() for job in every) > most or any(j.counts.max() > j.exceptions.shape[1] for j in every):
            self._arena.take_back(packed[0][0].data)
            return None

        def with_exceptions(piece: Matrix, job: _PackingJob) -> Matrix:
            listed = np.concatenate([panel[:count] for panel, count in zip(job.exceptions, job.counts, strict=True)])
            starts = np.concatenate([[0], job.counts.cumsum()])
            return replace(piece, exceptions=self._arena.copy(listed), exception_starts=self._arena.copy(starts))

        return [list(map(with_exceptions, pieces, own)) for pieces, own in zip(packed, jobs, strict=True)]

    def blank(self, weights: Sequence[Weight], format: WeightFormat, depth: int) -> list[Pieces]:
        """Allocate zeroed pieces of up to `depth` inputs for weights of one shape.

        Their data is a single allocation and the arena's latest, so that `Arena.take_back` can free it.
        """
        shape, count = weights[0].shape, len(weights)
        format, panels = self._readable(format), -(-shape[0] // self._width)
        inputs = [min(depth, shape[1] - start) for start in range(0, shape[1], depth)]
        scales = self._arena.zeros((count, len(inputs), panels * self._width if format is TIGHT else 0))
        slice_bytes, ends = self._width * format.slice_bytes, np.cumsum([format.slices(each) for each in inputs])
        data = self._arena.zeros((count, int(ends[-1]), HALVES * panels * slice_bytes), np.uint8)
        self._arena.populate(data, self._executor)
        leading = (panels, HALVES) if (by_panel := self._target.prefers_one_stream) else (HALVES, panels)
        none = np.empty(0, tight.EXCEPTION), np.empty(0, np.int64)
        return [
            [
                Matrix(format, size, part.reshape(*leading, -1, slice_bytes), by_panel, own_scales, *none)
                for size, part, own_scales in zip(inputs, np.split(data[index], ends[:-1]), scales[index], strict=True)
            ]
            for index in range(count)
        ]

    def fill(
        self, packed: Sequence[Pieces], weights: Sequence[Weight], moments: Sequence[Moments] | None = None
    ) -> list[list[_PackingJob]]:
        """Pack `weights` into their blank pieces, and return each piece's job, which has any TIGHT exceptions.

        Each thread reads a few rows at a time, and packs them while they are in its cache.
        """
        jobs: list[list[_PackingJob]] = []
        tasks: list[Callable[[], None]] = []
        for pieces, weight, own in zip(packed, weights, moments or [None] * len(weights), strict=True):
            (outputs, inputs), depth = weight.shape, pieces[0].inputs
            if isinstance(weight, UnreadCodes) and not pieces[0].format.hadamard:
                pack_rows, value_bytes = partial(self._pack_codes, pieces, weight), 1
            else:
                parts = (own if own is None else own[start : start + depth] for start in range(0, inputs, depth))
                jobs.append(list(map(_PackingJob.of, pieces, parts)))
                pack_rows = partial(self._pack_floats, pieces, weight, jobs[-1])
                value_bytes = 4 if isinstance(weight, UnreadCodes) else weight.dtype.itemsize
            share = max(1, _SHARE_BYTES // (self._width * inputs * value_bytes)) * self._width
            share = outputs if isinstance(weight, UnreadRows) and weight.is_read_whole else share
            tasks += [partial(pack_rows, slice(first, first + share)) for first in range(0, outputs, share)]
        list(self._executor.map(operator.call, tasks))
        return jobs

    def _pack_floats(self, pieces: Pieces, weight: Weight, jobs: list[_PackingJob], outputs: slice) -> None:
        """Pack some outputs' values. Stored 8-bit codes come this way too, as int8 rounds after its transform."""
        format, width = pieces[0].format, self._width
        read = weight.as_float32(outputs) if isinstance(weight, UnreadCodes) else weight[outputs]
        given = BFLOAT16 if read.dtype == np.uint16 else plain_format(read.dtype.name)
        stored = format if format in DTYPES else self._readable(given)
        with self._compiling:
            kernel = compile_kernel(self._target, pack, stored, format, disk=self._disk)
        read, panels = as_float32(read) if stored is FLOAT32 else read, -(-len(read) // width)
        for index, (piece, job) in enumerate(zip(pieces, jobs, strict=True)):
            rows, depth = read[:, index * pieces[0].inputs :][:, : piece.inputs], piece.depth
            if rows.shape != (panels * width, depth) or rows.strides[1] != rows.itemsize:
                rows = np.ascontiguousarray(np.pad(rows, ((0, -len(rows) % width), (0, depth - piece.inputs))))
            kernel(
                job=job.record,
                rows=rows.view(np.uint8),
                row_bytes=rows.strides[0],
                scratch=np.empty(4 * depth * width, np.uint8),
                first=outputs.start // width,
                panels=panels,
            )

    def _pack_codes(self, pieces: Pieces, weight: UnreadCodes, outputs: slice) -> None:
        rows, start = weight[outputs], 0
        if pieces[0].format is INT4:
            slices = _int4_slices(rows, self._width)
        else:
            slices = coded.to_slices(rows, weight.coding, self._target)
        for piece in pieces:
            stop = start + piece.inputs // piece.format.slice_depth
            for half in piece.data:
                own = slices[:, start:stop][:, : half.shape[1]]
                half[outputs.start // self._width :][: len(own), : own.shape[1]] = own
                start += own.shape[1]

    def _readable(self, format: WeightFormat) -> WeightFormat:
        return FLOAT32 if format is FLOAT16 and not self._target.reads_float16 else format
