"""Unpacks codes that share their bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpack(words: NDArray[Any], bits: int, high_first: bool = False) -> NDArray[np.uint8]:
    """Return the codes that are packed along the last axis, one to a byte. The first code is in the lowest bits.

    With `high_first`, which is for 4 bits only, the first code is in the upper half of each byte.
    """
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:
        wide = packed.astype(np.uint16)
        pairs = wide >> 4 | wide << 8 if high_first else wide | wide << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    stream = np.unpackbits(packed, axis=-1, bitorder="little")
    codes = stream[..., ::bits].copy()
    for bit in range(1, bits):
        codes |= stream[..., bit::bits] << bit
    return codes
