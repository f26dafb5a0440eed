"""Repacks a checkpoint's tensors for the kernels."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.runners.fused.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, HALVES, TIGHT, Format, plain_format
from handrail.runners.fused.jit import Module, Target
from handrail.runners.fused.kernels.packing import pack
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
        self._kernels: dict[tuple[Format, Format], Callable[..., None]] = {}

    def vector(self, values: torch.Tensor) -> int:
        """The address of a float32 copy, padded to whole panels."""
        return address(self._arena.keep(np.pad(values.detach().float().numpy(), (0, self._width))))

    def pack(self, weight: torch.Tensor, format: Format, gains: torch.Tensor | None = None) -> Matrix:
        """`weight` is [outputs, inputs]. `gains` says how large each input tends to be, to guide rounding."""
        format = self._readable(format)
        stored = format if format in DTYPES else self._readable(plain_format(weight.dtype))
        outputs, inputs = weight.shape
        panels, steps = -(-outputs // self._width), format.steps(inputs)
        depth = HALVES * steps * format.step_depth
        rows = weight.detach().to(DTYPES[stored])
        if rows.shape != (panels * self._width, depth) or rows.stride(1) != 1:
            rows = torch.nn.functional.pad(rows, (0, depth - inputs, 0, panels * self._width - outputs)).contiguous()

        tight = format is TIGHT
        scales = self._arena.zeros((panels * self._width * tight,))
        data = self._arena.zeros((HALVES, panels, steps, self._width * format.step_bytes), np.uint8)
        capacity = inputs * tight + 16
        exceptions, counts = np.empty((panels, capacity), EXCEPTION), np.zeros(panels, np.int64)
        matrix = Matrix(format, inputs, data, scales, np.empty(0, EXCEPTION), np.empty(0, np.int64))
        importance = np.ones(depth, np.float32)
        if gains is not None:
            importance[:inputs] = gains.float().square().numpy() + 1e-12
        record = np.array(matrix.record(), np.int64)
        job = Packing(
            address(record), rows.data_ptr(), rows.stride(0) * rows.element_size(), inputs,
            address(importance), address(exceptions), capacity, address(counts),
        )  # fmt: skip
        self._run(self._kernel(stored, format), np.array(job, np.int64), panels, depth)
        if not tight:
            return matrix
        if counts.max() > capacity or counts.sum() > _MOST_EXCEPTIONS * weight.numel() + 16:
            self._arena.take_back(data)
            return self.pack(weight, BFLOAT16)
        listed = np.concatenate([panel[:count] for panel, count in zip(exceptions, counts, strict=True)])
        starts = np.concatenate([[0], counts.cumsum()])
        return replace(matrix, exceptions=self._arena.keep(listed), exception_starts=self._arena.keep(starts))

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

    def _kernel(self, stored: Format, format: Format) -> Callable[..., None]:
        if (stored, format) not in self._kernels:
            module = Module(self._target)
            function = module.define(pack, stored, format)
            self._kernels[stored, format] = module.compile().function(function)
        return self._kernels[stored, format]
