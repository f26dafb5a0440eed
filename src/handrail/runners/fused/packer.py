"""Repacks a checkpoint's tensors for the kernels."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.runners.fused.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, HALVES, TIGHT, Format, plain_format
from handrail.runners.fused.jit import Target
from handrail.runners.fused.kernels.low_rank import GROUP
from handrail.runners.fused.kernels.packing import compile_packing
from handrail.runners.fused.kernels.records import Packing
from handrail.runners.fused.kernels.tight import EXCEPTION
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.matrices import Matrix
from handrail.runners.fused.memory import Arena, address

_JOB_WEIGHTS = 1 << 19  # for one thread at a time
# With more exceptions than this share, as in a pruned model, plain bfloat16 is faster than TIGHT.
_MOST_EXCEPTIONS = 0.005


class Packer:
    """What it returns lives in `arena`."""

    def __init__(self, target: Target, arena: Arena, pool: Executor) -> None:
        self._target, self._arena, self._pool = target, arena, pool
        self._width = panel_width(target)

    def vector(self, values: torch.Tensor) -> int:
        """The address of a float32 copy, padded to whole panels."""
        return address(self._arena.keep(np.pad(values.detach().float().numpy(), (0, self._width))))

    def low_rank(self, weight: torch.Tensor) -> NDArray[np.float32]:
        """`weight` is [ranks, inputs]. See kernels/low_rank.py."""
        lanes, (ranks, inputs) = self._target.lanes, weight.shape
        padded = np.pad(weight.detach().float().numpy(), ((0, -ranks % GROUP), (0, -inputs % lanes)))
        return self._arena.keep(padded.reshape(len(padded) // GROUP, GROUP, -1, lanes).swapaxes(1, 2))

    def pack(self, weight: torch.Tensor, format: Format) -> Matrix:
        """`weight` is [outputs, inputs]."""
        # Without AVX-512's rotations and three-way logic, unpacking TIGHT costs more than its fewer bytes save.
        if format is BFLOAT16 and "avx512f" in self._target.features and (matrix := self.tighten(weight)):
            return matrix
        self.fill(matrix := self.blank(weight.shape[0], weight.shape[1], format), weight)
        return matrix

    def tighten(self, weight: torch.Tensor) -> Matrix | None:
        """A bfloat16 tensor as TIGHT, if its values allow."""
        exceptions, counts = self.fill(matrix := self.blank(weight.shape[0], weight.shape[1], TIGHT), weight)
        if counts.max() > exceptions.shape[1] or counts.sum() > _MOST_EXCEPTIONS * weight.numel() + 16:
            self._arena.take_back(matrix.data)
            return None
        listed = np.concatenate([panel[:count] for panel, count in zip(exceptions, counts, strict=True)])
        starts = np.concatenate([[0], counts.cumsum()])
        return replace(matrix, exceptions=self._arena.keep(listed), exception_starts=self._arena.keep(starts))

    def blank(self, outputs: int, inputs: int, format: Format) -> Matrix:
        format, panels = self._readable(format), -(-outputs // self._width)
        scales = self._arena.zeros((panels * self._width if format is TIGHT else 0,))
        data = self._arena.zeros((HALVES, panels, format.steps(inputs), self._width * format.step_bytes), np.uint8)
        return Matrix(format, inputs, data, scales, np.empty(0, EXCEPTION), np.empty(0, np.int64))

    def fill(
        self, matrix: Matrix, weight: torch.Tensor, moments: NDArray[np.float32] | None = None
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """`moments` of the inputs guide rounding. Returns each panel's exceptions, and how many it has."""
        format, (_, panels, steps, _) = matrix.format, matrix.data.shape
        stored = format if format in DTYPES else self._readable(plain_format(weight.dtype))
        outputs, depth = panels * self._width, HALVES * steps * format.step_depth
        rows = weight.detach().to(DTYPES[stored])
        if rows.shape != (outputs, depth) or rows.stride(1) != 1:
            rows = torch.nn.functional.pad(rows, (0, depth - matrix.inputs, 0, outputs - len(rows))).contiguous()
        padded_moments = np.zeros((depth, 2), np.float32)
        padded_moments[: matrix.inputs] = (1, 0) if moments is None else moments
        capacity = matrix.inputs + 16 if format is TIGHT else 0
        exceptions, counts = np.empty((panels, capacity), EXCEPTION), np.zeros(panels, np.int64)
        record = np.array(matrix.record(), np.int64)
        job = Packing(
            matrix=address(record),
            rows=rows.data_ptr(),
            row_bytes=rows.stride(0) * rows.element_size(),
            inputs=matrix.inputs,
            moments=address(padded_moments),
            exceptions=address(exceptions),
            capacity=capacity,
            counts=address(counts),
        )
        self._run(compile_packing(self._target, stored, format), np.array(job, np.int64), panels, depth)
        return exceptions, counts

    def _run(self, kernel: Callable[..., None], job: NDArray[Any], panels: int, depth: int) -> None:
        size = max(1, _JOB_WEIGHTS // (depth * self._width))

        def some(first: int) -> None:
            scratch = np.empty(depth * self._width, np.float32)
            kernel(address(job), address(scratch), first, min(panels, first + size))

        # The kernels read memory that this call keeps alive, so even an interrupt must wait for them.
        futures = [self._pool.submit(some, first) for first in range(0, panels, size)]
        try:
            for future in futures:
                future.result()
        except BaseException:
            self._pool.shutdown(cancel_futures=True)
            raise

    def _readable(self, format: Format) -> Format:
        return FLOAT32 if format is FLOAT16 and not self._target.reads_float16 else format
