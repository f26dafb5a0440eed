"""A weight matrix as the kernels hold it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.runners.fused.formats import BFLOAT16, FLOAT16, TIGHT, Format
from handrail.runners.fused.kernels import tight
from handrail.runners.fused.kernels.records import Panels
from handrail.runners.fused.memory import address


@dataclass(frozen=True, slots=True)
class Matrix:
    format: Format
    inputs: int
    data: NDArray[np.uint8]  # [half, panel, step, byte]; outputs and inputs are padded with zeros
    # For TIGHT, and otherwise empty:
    scales: NDArray[np.float32]
    exceptions: NDArray[Any]
    exception_starts: NDArray[np.int64]  # for each panel, and the end

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.exceptions.nbytes

    def record(self, format_index: int = 0) -> Panels:
        _, panels, steps, step_bytes = self.data.shape
        extras = (address(array) for array in (self.scales, self.exceptions, self.exception_starts))
        plain = Panels(address(self.data), format_index, self.format.cell_bytes, panels, steps, steps * step_bytes)
        return Panels(*plain[:6], *extras) if self.format is TIGHT else plain

    def rows(self, outputs: Sequence[int]) -> NDArray[np.float32]:
        """The weights of some outputs, as the kernels see them. With tied weights, these are the embeddings."""
        width = self.data.shape[-1] // self.format.step_bytes
        panels, columns = np.divmod(outputs, width)

        def cells(start: int, stop: int | None, dtype: Any) -> NDArray[Any]:
            """[output, half, step, cell]"""
            typed = self.data[..., start:stop].view(dtype).reshape(*self.data.shape[:3], -1, width)
            return np.ascontiguousarray(typed[:, panels, :, :, columns])

        weights: NDArray[np.float32]
        if self.format.group:
            shifts = np.arange(32 - self.format.bits, -1, -self.format.bits, dtype=np.int32)
            weights = (cells(2 * width, None, np.int32)[..., None] << shifts).astype(np.float32)
            weights *= _from_bfloat16(cells(0, 2 * width, np.uint16))[..., None]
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
