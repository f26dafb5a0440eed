"""Builds a `QuantizedMatrix` for a format in which each rectangular block of weights shares a scale."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.quantized.parts import Parts, UnknownFormatError, count_blocks
from handrail.checkpoint.quantized.rows import RowReader
from handrail.repo.quantized import GROUP_SIZES, ByteLevels, CodedRows, Coding, QuantizedMatrix
from handrail.repo.stored import Stored

E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
UINT4 = tuple(map(float, range(16)))
POWERS_OF_TWO = ("uint8", "float8_e8m0fnu")  # the types of a scale that is stored as its exponent
# The bfloat16 of each such scale. The least is subnormal, and the last code stands for NaN.
_E8M0 = np.array([0x0040, *(exponent << 7 for exponent in range(1, 255)), 0x7FC0], np.uint16)


class Scales(NamedTuple):
    """A matrix's scales. Their readers take a run of rows of blocks, and give one value for each block."""

    block: tuple[int, int]  # the outputs and the inputs that share a scale; blocks at an expert's edges may be short
    dtype: str
    read: RowReader
    zero_points: RowReader | None = None


def blocked_matrix(
    parts: Parts,
    levels: tuple[float, ...] | str,
    codes: RowReader,
    scales: Scales,
    input_order: Callable[[], NDArray[np.int32]] | None = None,
) -> QuantizedMatrix:
    """Describe the matrix whose tensors have been taken from `parts`. `codes` gives the inputs in the layer's order."""
    height, width = scales.block
    group = math.gcd(width, GROUP_SIZES[-1]) if width < parts.inputs else GROUP_SIZES[-1]
    if group not in GROUP_SIZES:
        raise UnknownFormatError(f"quantised weights in groups of {width}")
    is_exponent = scales.dtype in POWERS_OF_TWO
    dtype: Any = "bfloat16" if is_exponent else scales.dtype
    coding = Coding(cast("tuple[float, ...] | ByteLevels", levels), group, dtype, scales.zero_points is not None)

    def for_each_group(read: RowReader, rows: range) -> NDArray[Any]:
        if height == 1:
            values = read(rows)
        else:
            experts, outputs = np.divmod(np.arange(rows.start, rows.stop), parts.outputs)
            blocks = experts * count_blocks(parts.outputs, height) + outputs // height
            values = read(range(int(blocks[0]), int(blocks[-1]) + 1))[blocks - blocks[0]]
        return values if width == group else values.take(np.arange(0, parts.inputs, group) // width, axis=1)

    def read(rows: range) -> CodedRows:
        values = for_each_group(scales.read, rows)
        return CodedRows(
            codes(rows).take(input_order(), axis=1) if input_order else np.ascontiguousarray(codes(rows)),
            _E8M0.take(values) if is_exponent else values,
            for_each_group(scales.zero_points, rows) if scales.zero_points else None,
        )

    return QuantizedMatrix(coding, parts.matrix_shape, tuple(parts.taken), read, input_order)


def order_of_groups(parts: Parts, g_idx: Stored, width: int) -> NDArray[np.int32]:
    """Return the inputs in the order of their groups. `g_idx` holds each input's group."""
    groups = g_idx.read()
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(parts.inputs) // width):
        raise parts.damaged(g_idx, f"its g_idx does not put {width} inputs into each group")
    return order
