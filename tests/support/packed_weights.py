"""A reader of `fused`'s packed matrices in NumPy, which shares no code with the kernels."""

import numpy as np

from handrail.repo.stored import as_float32
from handrail.runners.fused.formats import BFLOAT16, FLOAT16, GROUP, INT4, TIGHT

HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(GROUP)] for j in range(GROUP)], np.float32)


def unpacked(matrix, outputs):
    """Return the weights of the first `outputs` outputs as float32."""
    format = matrix.format
    width = matrix.data.shape[-1] // format.slice_bytes
    panels, columns = np.divmod(range(outputs), width)

    def cells(start, stop, dtype):
        """Return the bytes from `start` to `stop` of each slice, as [output, half, slice, cell]."""
        typed = matrix.data[..., start:stop].view(dtype).reshape(*matrix.data.shape[:3], -1, width)
        return np.ascontiguousarray(typed[:, panels, :, :, columns])

    if format.group:
        levels = cells(2 * width, None, np.int32)[..., None].view(np.int8)
        if format is INT4:
            levels = np.concatenate([levels & 15, levels >> 4 & 15], axis=-1) - 8
        weights = levels * as_float32(cells(0, 2 * width, np.uint16))[..., None]
        if format.hadamard:  # this is exact, as each sum is a small integer times the scale
            weights = weights.reshape(-1, GROUP) @ HADAMARD
    elif format is TIGHT:
        weights = as_float32(_tight_bits(cells(0, None, np.uint32))).reshape(outputs, -1)
        weights *= matrix.scales[:outputs, None]
        for row, panel, column in zip(weights, panels, columns, strict=True):
            listed = matrix.exceptions[matrix.exception_starts[panel] : matrix.exception_starts[panel + 1]]
            own = listed[listed["column"] == column]
            row[own["input"]] = own["weight"]
    elif format is BFLOAT16:
        weights = as_float32(cells(0, None, np.uint32).view(np.uint16))
    else:
        weights = cells(0, None, np.float16 if format is FLOAT16 else np.float32).astype(np.float32)
    return weights.reshape(outputs, -1)[:, : matrix.inputs]


def _tight_bits(words):
    """Turn [..., 3] words into [..., 8] bfloat16 bit patterns."""
    spare, turns = words & np.uint32(0x78007800), np.array((4, 8, 12), np.uint32)
    fourth = np.bitwise_or.reduce(spare >> turns | spare << (32 - turns), axis=-1, keepdims=True)
    pairs = np.concatenate([words ^ spare, fourth], axis=-1) | np.uint32(0x38003800)
    return np.ascontiguousarray(pairs).view(np.uint16)
