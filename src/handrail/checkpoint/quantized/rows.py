"""Reads a run of a matrix's rows, whichever way the matrix lies in its file."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.repo.stored import Stored, numpy_dtype

RowReader = Callable[[range], NDArray[Any]]


def viewed(stored: Stored, shape: tuple[int, ...], dtype: str | None = None) -> Stored:
    """Describe a tensor's bytes under another shape, and perhaps another type."""
    load, fetch, dtype = stored.load, stored.fetch, dtype or stored.dtype
    return replace(
        stored,
        shape=shape,
        dtype=dtype,
        load=(lambda: load().reshape(-1).view(numpy_dtype(dtype)).reshape(shape)) if load else None,
        fetch=(lambda: viewed(fetch(), shape, dtype)) if fetch else None,
    )


class SharedRead:
    """One read of a whole tensor, which all the readers of its rows share. It is dropped when each row has been read.

    In a tensor that is stored as [input, output], a few outputs are thousands of short runs of the file. Reading
    those one by one would take many times as long.
    """

    def __init__(self, load: Callable[[], NDArray[Any]], outputs: int) -> None:
        self._load, self._outputs = load, outputs
        self._lock = threading.Lock()
        self._values: NDArray[Any] | None = None
        self._unread = 0

    def whole(self, rows: range) -> NDArray[Any]:
        """Return the whole tensor, to a caller who takes these rows from it."""
        with self._lock:
            if self._values is None:
                self._values, self._unread = self._load(), self._outputs
            values = self._values
            self._unread -= len(rows)
            if self._unread <= 0:
                self._values = None
        return values

    def columns(self, rows: range) -> NDArray[Any]:
        """Return rows of the matrix, each of which is one column of the tensor."""
        return self.whole(rows)[:, rows.start : rows.stop].T.copy()


def joined(readers: Sequence[RowReader], size: int) -> RowReader:
    """Return the reader of several matrices, one after the other, each of which has `size` rows."""

    def read(rows: range) -> NDArray[Any]:
        starts = range(rows.start - rows.start % size, rows.stop, size)
        spans = [(start // size, range(max(rows.start - start, 0), min(rows.stop - start, size))) for start in starts]
        return np.concatenate([readers[index](span) for index, span in spans])

    return read
