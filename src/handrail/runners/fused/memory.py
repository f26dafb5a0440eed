"""Memory mapped straight from the system: zeroed, resident only once touched, and returned whole when dropped."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ArraySpec = tuple[tuple[int, ...], np.dtype[Any]]

_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_AHEAD = 16 << 20
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, since Linux 5.14
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def reserve(size: int) -> NDArray[np.uint8]:
    """Return `size` zeroed bytes, on huge pages where the system has them, which avoids most TLB misses."""
    memory = _map(size + _HUGE_PAGE)
    return memory[-address(memory) % _HUGE_PAGE :][:size]


def zeros_together(shapes: Mapping[object, ArraySpec]) -> dict[object, NDArray[Any]]:
    """Allocate zeroed arrays of these shapes and dtypes, in order, in one mapping that is just large enough.

    Unlike in an `Arena`'s usual slab, no huge page reaches past the last array and wastes memory.
    """
    size = sum(math.prod(shape) * dtype.itemsize + _LINE for shape, dtype in shapes.values())
    arena = Arena(_map(size + _LINE))
    return {key: arena.zeros(shape, dtype) for key, (shape, dtype) in shapes.items()}


def _map(size: int) -> NDArray[np.uint8]:
    private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE}
    try:
        mapping = mmap.mmap(-1, size, **private)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size / 1e6:,.0f} MB: {error}") from error
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _populate(pages: NDArray[np.uint8]) -> None:
    """Make `pages` resident, on Linux. It calls madvise through ctypes, which releases the GIL."""
    if sys.platform == "linux":
        _libc().madvise(ctypes.c_void_p(address(pages)), ctypes.c_size_t(len(pages)), _POPULATE_WRITE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def row_stride(width: int) -> int:
    """Return the distance in floats between rows that hold `width` floats.

    It is an odd number of cache lines, so that a tile's rows fall into different cache sets.
    """
    return -(-width // 128) * 128 + 16


class Arena:
    """A bump allocator of arrays that are aligned to cache lines.

    A slab of memory lasts as long as any of its arrays.
    """

    def __init__(self, slab: NDArray[np.uint8] | None = None) -> None:
        self._slab = np.empty(0, np.uint8) if slab is None else slab
        self._used = self._populated = 0

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._used + size > len(self._slab):
            self._slab, self._used, self._populated = reserve(max(size, _SLAB)), 0, 0
        taken = self._slab[self._used :][:size]
        self._used += -(-size // _LINE) * _LINE
        return taken.view(dtype).reshape(shape)

    def populate(self, latest: NDArray[Any], executor: Executor) -> None:
        """Make the pages of the newest array, `latest`, and some after it resident in the background.

        Otherwise threads that fill neighbouring parts would each clear the huge page that they share, and wait for it.
        """
        start = max(self._populated, (address(latest) - address(self._slab)) // _HUGE_PAGE * _HUGE_PAGE)
        for at in range(start, min(self._used + min(self._used, _AHEAD), len(self._slab)), _HUGE_PAGE):
            executor.submit(_populate, self._slab[at:][:_HUGE_PAGE])
            self._populated = at + _HUGE_PAGE

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        return copy

    def take_back(self, latest: NDArray[Any]) -> None:
        """Zero and free the most recently allocated array. `latest` may be any view that starts where it does."""
        start = address(latest) - address(self._slab)
        self._slab[start : self._used] = 0
        self._used = start
