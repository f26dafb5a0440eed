"""Tensors in safetensors and pickle files: described from headers, and read one at a time.

Tensors are copied out of the file, never mapped: a mapped tensor changes when its file is overwritten, and kills the
process when the file is cut short.

A type goes by torch's name for it. NumPy lacks some, and holds their bits: bfloat16 is read as uint16.
"""

import contextlib
import json
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import LoadError
from handrail.repo.folder import read_start

DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U16": "uint16", "U32": "uint32",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
FLOATS = ("bfloat16", "float16", "float32", "float64")  # the types of weights that are not quantised
MAX_HEADER = 100_000_000  # the format's own limit
_OWN_PAGES_FROM = 1 << 20

Stamp = tuple[int, int, int]  # a file's size, and when its contents and its inode last changed


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor of a file. `offset` is None where its bytes are not one plain run, and `load` or `fetch` gives it."""

    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int | None
    load: Callable[[], NDArray[Any]] | None = None
    stamp: Stamp | None = None  # of the file, from before its header was read
    fetch: "Callable[[], Stored] | None" = None  # for one on the Hub: the same tensor, once it is downloaded

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def read(self, rows: range | None = None) -> NDArray[Any]:
        """All of it, or a run of its rows. Refuses a file that is no longer the one whose header was read."""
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
            _require_unchanged(self.file, self.stamp)
            raise LoadError(f"{self.file} cannot be read: {error.strerror}. Check its disk.") from error
        _require_unchanged(self.file, self.stamp, whole=count == self.nbytes)
        return data.view(numpy_dtype(self.dtype)).reshape(self.shape)


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else "uint8" if dtype.startswith("float8") else dtype)


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """From what is read of one of the `FLOATS`."""
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def format_of(start: bytes) -> Literal["safetensors", "zip", "pickle"] | None:
    """Tell a file's format from its first bytes. `torch.save` writes a zip archive, and used to write a bare pickle."""
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if start[5:9] == b"\0\0\0{":
        return "safetensors"
    return "pickle" if start.startswith(b"\x80") else None


def tensors_in(file: Path, trusted: bool = False) -> dict[str, Stored]:
    """Describe a file's tensors. Unless it is `trusted`, a pickle is read only by a torch that can do so safely."""
    stamp = _stamp(file)
    start = read_start(file, 64)
    if not start:
        raise LoadError(f"{file} is empty. Upload it again.")
    # By content, as some tools write safetensors under a pickle's name.
    if (found := format_of(start)) == "safetensors":
        tensors = _safetensors(file, stamp, int.from_bytes(start[:8], "little"))
    elif found and file.suffix.lower() == ".safetensors":
        raise LoadError(
            f"{file} is a pickle, which could run code, under the name of a safetensors file. Save the model again "
            "with save_pretrained. Or, if you know where it comes from, give it the ending .bin (pytorch_model.bin "
            "for full weights)."
        )
    elif found:
        from handrail.repo.pickle_files import tensors_in_pickle  # needs torch

        tensors = tensors_in_pickle(file, stamp, found == "zip", trusted)
    else:
        raise LoadError(f"{file} is damaged: it does not start as a file of weights does. Upload it again.")
    _require_unchanged(file, stamp)
    return tensors


def _stamp(file: Path) -> Stamp | None:
    # Not the inode's number, which a mounted bucket may change at will.
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_unchanged(file: Path, stamp: Stamp | None, whole: bool = True) -> None:
    if not whole or _stamp(file) != stamp:
        raise LoadError(f"{file} changed while it was being read. Start again once it is saved.")


def _allocate(size: int) -> NDArray[np.uint8]:
    """A large tensor gets pages of its own, which go back to the system when it is dropped. malloc may keep them."""
    if size < _OWN_PAGES_FROM:
        return np.empty(size, np.uint8)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _safetensors(file: Path, stamp: Stamp | None, header_size: int) -> dict[str, Stored]:
    # Read here because the safetensors package gives no offsets, and maps a whole file to read one tensor.
    size, start = file.stat().st_size, 8 + header_size
    if start > size:
        raise _cut_short(file, size, start)
    tensors = {}
    try:
        if header_size > MAX_HEADER:
            raise ValueError("its header is too long")
        header = json.loads(read_start(file, start)[8:])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            dtype = dtype_named(str(entry["dtype"]), file)
            first, last = map(int, entry["data_offsets"])
            tensors[name] = stored = Stored(file, tuple(map(int, entry["shape"])), dtype, start + first, stamp=stamp)
            huge = math.prod(filter(None, stored.shape)) >= 2**60  # even an empty tensor's strides must fit
            if huge or min(first, *stored.shape, 0) < 0 or stored.nbytes != last - first:
                raise ValueError(f"the size of {name} does not fit its shape")
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise LoadError(f"{file} is damaged ({error}). Upload it again.") from None
    end = max(((stored.offset or 0) + stored.nbytes for stored in tensors.values()), default=start)
    if end > size:
        raise _cut_short(file, size, end)
    if start + sum(stored.nbytes for stored in tensors.values()) != size:
        raise LoadError(f"{file} is damaged (it has {size:,} bytes, which its tensors do not fill). Upload it again.")
    return tensors


def dtype_named(name: str, file: Path) -> str:
    """From safetensors' name for a type, or torch's."""
    if (dtype := DTYPES.get(name, name.removeprefix("torch."))) in DTYPES.values():
        return dtype
    raise LoadError(f"{file} has tensors of the type {name}, which cannot be read. Save the model as bfloat16.")


def _cut_short(file: Path, size: int, needed: int) -> LoadError:
    return LoadError(f"{file} is cut short: it has {size:,} bytes of at least {needed:,}. Upload it again.")
