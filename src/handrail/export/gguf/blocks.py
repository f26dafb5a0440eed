"""GGUF's Q4_0 and Q8_0, in which each 32 consecutive inputs of a row are signed integers times one float16 scale."""

import numpy as np
from numpy.typing import NDArray

from handrail.repo.quantized import QuantizedMatrix
from handrail.repo.stored import as_float32

BLOCK = 32


def fits_blocks(matrix: QuantizedMatrix) -> bool:
    """Return whether Q4_0 or Q8_0 can hold the matrix's own integers."""
    coding = matrix.coding
    is_grouped = matrix.input_order is None and coding.group % BLOCK == matrix.shape[1] % BLOCK == 0
    return coding.is_symmetric_integer and is_grouped


def keeps_blocks(order: NDArray[np.int64]) -> bool:
    """Return whether a new order of a matrix's inputs moves only whole blocks."""
    return np.array_equal(order // BLOCK, (order[::BLOCK] // BLOCK).repeat(BLOCK))


def integers_of(matrix: QuantizedMatrix) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the integers of a matrix that `fits_blocks`, and a scale for each block."""
    codes, scales, _ = matrix.read(range(matrix.shape[0]))
    groups = np.arange(0, matrix.shape[1], BLOCK) // matrix.coding.group
    return matrix.coding.table().astype(np.int8)[codes], as_float32(scales)[:, groups]


def rounded_to_8_bits(values: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the nearest integers of 8 bits for a matrix, and a scale for each block that float16 holds."""
    blocks = values.reshape(len(values), -1, BLOCK)
    scales = (np.maximum(blocks.max(axis=2), -blocks.min(axis=2)) / 127).astype(np.float16).astype(np.float32)
    ratios = blocks / np.where(scales, scales, 1)[..., None]
    return np.rint(ratios, out=ratios).clip(-127, 127, out=ratios).astype(np.int8).reshape(values.shape), scales


def packed(integers: NDArray[np.int8], scales: NDArray[np.float16], bits: int) -> NDArray[np.uint8]:
    """Return each row's bytes. A block is its scale and then its integers.

    In Q4_0 they are raised by 8, and byte n holds integer n in its low half and integer n + 16 in its high half.
    """
    blocks = np.ascontiguousarray(integers).reshape(len(integers), -1, BLOCK)
    if bits == 4:
        raised = (blocks + 8).view(np.uint8)
        body = raised[..., : BLOCK // 2] | raised[..., BLOCK // 2 :] << 4
    else:
        body = blocks.view(np.uint8)
    head = np.ascontiguousarray(scales).view(np.uint8).reshape(len(scales), -1, 2)
    return np.concatenate([head, body], axis=2).reshape(len(integers), -1).view(np.uint8)
