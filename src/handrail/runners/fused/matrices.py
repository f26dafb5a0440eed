"""Weight matrices, repacked into panels for the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.runners.fused.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, Format, exact_format
from handrail.runners.fused.jit import Module, Target
from handrail.runners.fused.kernels.quantise import quantise
from handrail.runners.fused.kernels.tiles import panel_width
from handrail.runners.fused.memory import Arena, address

_CELLS = {2: torch.int16, 4: torch.int32}


@dataclass(frozen=True, slots=True)
class Matrix:
    format: Format
    inputs: int
    width: int  # outputs in a panel
    data: NDArray[np.uint8]  # [panel, step, byte]; outputs and inputs are padded with zeros

    def rows(self, outputs: Sequence[int]) -> NDArray[np.float32]:
        """The weights of some outputs, as the kernels see them. With tied weights, these are the embeddings."""
        panels, columns = np.divmod(outputs, self.width)
        if self.format.group:
            scales = self.data[:, :, : 2 * self.width].view(np.uint16)[panels, :, columns]
            cells = self.data[:, :, 2 * self.width :].view(np.int32).reshape(*self.data.shape[:2], -1, self.width)
            shifts = np.arange(32 - self.format.bits, -1, -self.format.bits, dtype=np.int32)
            weights = (cells[panels, :, :, columns][..., None] << shifts).astype(np.float32)
            weights *= _from_bfloat16(scales)[..., None, None]
        else:
            weights = self.data.view(np.float16 if self.format is FLOAT16 else np.float32)[panels, :, columns]
            if self.format is BFLOAT16:
                weights = _from_bfloat16(np.ascontiguousarray(weights).view(np.uint16))
        return weights.reshape(len(outputs), -1)[:, : self.inputs].astype(np.float32, copy=False)


class Packer:
    """Owns the memory of the matrices that it makes."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._width = panel_width(target)
        self._arena = Arena()
        self._quantisers: dict[tuple[Format, Format], Callable[..., None]] = {}

    def vector(self, values: torch.Tensor) -> int:
        """The address of a float32 copy, padded to whole panels."""
        copy = self._arena.zeros((len(values) + self._width,))
        copy[: len(values)] = values.float().numpy()
        return address(copy)

    def pack(self, weight: torch.Tensor, format: Format, gains: torch.Tensor | None = None) -> Matrix:
        """`weight` is [outputs, inputs]. `gains` says how large each input tends to be, to guide rounding."""
        format = self._readable(format)
        outputs, inputs = weight.shape
        panels, steps = -(-outputs // self._width), format.steps(inputs)
        data = self._arena.zeros((panels, steps, self._width * format.step_bytes), np.uint8)
        exact = self._readable(exact_format(weight.dtype)) if format.group else format
        padding = (0, steps * format.step_depth - inputs, 0, panels * self._width - outputs)
        weight = weight.detach().to(DTYPES[exact])
        weight = torch.nn.functional.pad(weight, padding) if any(padding) else weight.contiguous()
        cells = weight.view(_CELLS[exact.cell_bytes]).view(panels, self._width, -1).transpose(1, 2)
        if not format.group:
            torch.from_numpy(data).view(cells.dtype).copy_(cells)
            return Matrix(format, inputs, self._width, data)
        importance = np.ones(weight.shape[1], np.float32)
        if gains is not None:
            importance[:inputs] = gains.float().square().numpy() + 1e-12
        quantiser = self._quantiser(exact, format)
        for source, target in zip(cells, data, strict=True):
            panel = source.contiguous()
            quantiser(panel.data_ptr(), address(target), steps, address(importance))
        return Matrix(format, inputs, self._width, data)

    def _readable(self, format: Format) -> Format:
        return FLOAT32 if format is FLOAT16 and not self._target.reads_float16 else format

    def _quantiser(self, exact: Format, format: Format) -> Callable[..., None]:
        if (exact, format) not in self._quantisers:
            module = Module(self._target)
            function = module.define(quantise, exact, format)
            self._quantisers[exact, format] = module.compile().function(function)
        return self._quantisers[exact, format]


def _from_bfloat16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)
