"""A matrix that is stored quantised, in terms that are the same for every format.

Each weight has a code of 4 or 8 bits. Its value is `(levels[code] - zero point) * scale`, computed in float32. A group
of consecutive inputs of one output shares a scale and a zero point.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.repo.stored import as_float32

# What a code of 8 bits is: an unsigned or a signed integer, or one of torch's two kinds of FP8.
ByteLevels = Literal["uint8", "int8", "float8_e4m3fn", "float8_e5m2"]
GROUP_SIZES = (8, 16, 32, 64, 128)
INTEGER_GROUP = 32  # the inputs that share a scale in the kernels that multiply integers
_INT4 = tuple(float(code - 8) for code in range(16))


@dataclass(frozen=True, slots=True)
class Coding:
    """How a matrix's codes become weights."""

    levels: tuple[float, ...] | ByteLevels  # the values of the 16 codes of 4 bits, or what a code of 8 bits is
    group: int  # one of `GROUP_SIZES`; a format with larger groups repeats its scales
    scale_dtype: Literal["float32", "float16", "bfloat16"]
    has_zero_points: bool = False

    @property
    def bits(self) -> int:
        return 8 if isinstance(self.levels, str) else 4

    @property
    def is_symmetric_integer(self) -> bool:
        """Return whether the codes are signed integers of 4 or 8 bits, without zero points."""
        return self.levels in (_INT4, "int8") and not self.has_zero_points

    def table(self) -> NDArray[np.float32]:
        """Return the level of each code."""
        if not isinstance(self.levels, str):
            return np.array(self.levels, np.float32)
        codes = np.arange(256, dtype=np.uint16)
        if self.levels == "float8_e5m2":  # this is the upper byte of a float16
            return (codes << 8).view(np.float16).astype(np.float32)
        if self.levels == "float8_e4m3fn":
            levels = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
            return np.where(codes & 0x7F == 0x7F, np.float32("nan"), levels)
        return codes.astype(np.uint8).view(self.levels).astype(np.float32)


class CodedRows(NamedTuple):
    """Some rows of a quantised matrix. If `group` does not divide the inputs, the last group is short."""

    codes: NDArray[np.uint8]  # [row, input], with one code in each byte
    scales: NDArray[Any]  # [row, group] in `scale_dtype`, with bfloat16 as uint16
    zero_points: NDArray[np.uint8] | None = None  # [row, group]


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """A quantised matrix in a file, as [output, input]. Stacked experts count as one matrix, expert after expert."""

    coding: Coding
    shape: tuple[int, int]
    tensors: tuple[str, ...]  # the names of all the stored tensors that belong to it, apart from a bias
    read: Callable[[range], CodedRows]  # reads consecutive rows; any thread may call it
    # Returns the input that each column of the codes belongs to, if the format's groups are not consecutive inputs.
    input_order: Callable[[], NDArray[np.int32]] | None = None

    @property
    def suits_integer_kernels(self) -> bool:
        """Return whether it is symmetric integers, with a bfloat16 scale for each `INTEGER_GROUP` adjacent inputs."""
        coding = self.coding
        is_grouped = not (coding.group % INTEGER_GROUP or self.shape[1] % INTEGER_GROUP or self.input_order)
        return coding.is_symmetric_integer and is_grouped and coding.scale_dtype == "bfloat16"

    def dequantize(self, rows: range) -> NDArray[np.float32]:
        """Return the weights of consecutive rows, with the inputs in the layer's own order."""
        codes, scales, zero_points = self.read(rows)
        groups = np.arange(self.shape[1]) // self.coding.group
        levels = self.coding.table()[codes]
        if zero_points is not None:
            levels -= zero_points[:, groups]
        weights = levels * as_float32(scales)[:, groups]
        return weights[:, np.argsort(self.input_order())] if self.input_order else weights
