"""One tensor in a file: its shape, its type, and how to read its values.

Tensors are copied out of the file, never mapped: a mapped tensor changes when its file is overwritten, and kills the
process when the file is cut short.

Types have torch's names. A type that NumPy lacks is read as integers with the same bits, so bfloat16 comes as uint16.
"""

import contextlib
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import LoadError

DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U16": "uint16", "U32": "uint32",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
FLOATS = ("bfloat16", "float16", "float32", "float64")  # the types of weights that are not quantised
_OWN_PAGES_FROM = 1 << 20
Stamp = tuple[int, int, int]  # a file's size, and when its contents and its inode last changed


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor in a file.

    If its bytes are not one contiguous range of a local file, `offset` is None, and `load` or `fetch` gives the tensor.
    """

    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int | None
    load: Callable[[], NDArray[Any]] | None = None
    stamp: Stamp | None = None  # the file's stamp from before its header was read
    fetch: "Callable[[], Stored] | None" = None  # downloads a tensor that is on the Hub, and describes the local copy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def read(self, rows: range | None = None) -> NDArray[Any]:
        """Read the tensor, or a run of its rows. Raise LoadError if the file has changed since its header was read."""
        if self.load:
            return self.load() if rows is None else self.load()[rows.start : rows.stop]
        if self.fetch:
            return self.fetch().read(rows)
        assert self.offset is not None
        if rows is not None:
            offset = self.offset + rows.start * self.nbytes // self.shape[0]
            return replace(self, shape=(len(rows), *self.shape[1:]), offset=offset).read()
        if not self.nbytes:
            return np.empty(self.shape, numpy_dtype(self.dtype))
        data = _allocate(self.nbytes)
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                count = stream.readinto(data.data)
        except OSError as error:
            require_unchanged(self.file, self.stamp)
            raise LoadError(f"{self.file} cannot be read: {error.strerror}. Check its disk.") from error
        require_unchanged(self.file, self.stamp, whole=count == self.nbytes)
        return data.view(numpy_dtype(self.dtype)).reshape(self.shape)


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else "uint8" if dtype.startswith("float8") else dtype)


def dtype_named(name: str, file: Path) -> str:
    """Return our name for a type, given safetensors' name or torch's. Raise LoadError if it cannot be read."""
    if (dtype := DTYPES.get(name, name.removeprefix("torch."))) in DTYPES.values():
        return dtype
    raise LoadError(f"{file} has tensors of the type {name}, which cannot be read. Save the model as bfloat16.")


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Convert values that were read in one of the `FLOATS` types to float32."""
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def from_float32(values: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    """Round finite values to the nearest numbers of one of the `FLOATS` types. bfloat16 comes as uint16."""
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    return np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) >> 16, np.uint16)  # a tie goes to the even neighbour


def stamp_of(file: Path) -> Stamp | None:
    """Return a file's size and times of change, or None if the file cannot be examined."""
    # The inode's number is left out, because a mounted bucket may change it at any time.
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def require_unchanged(file: Path, stamp: Stamp | None, whole: bool = True) -> None:
    """Raise LoadError if the file has changed since `stamp` was taken, or if a read of it was not `whole`."""
    if not whole or stamp_of(file) != stamp:
        raise LoadError(f"{file} changed while it was being read. Start again once it is saved.")


def _allocate(size: int) -> NDArray[np.uint8]:
    """Return a buffer of `size` bytes.

    A large buffer gets pages of its own, which go back to the system when it is dropped. malloc might keep them.
    """
    if size < _OWN_PAGES_FROM:
        return np.empty(size, np.uint8)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
