"""Tensors in safetensors and pickle files: described from headers, and read one at a time.

Tensors are copied out of the file, never mapped: a mapped tensor changes when its file is overwritten, and kills the
process when the file is cut short.
"""

import contextlib
import json
import math
import mmap
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from handrail.core.errors import LoadError
from handrail.loading.faults import is_out_of_memory
from handrail.loading.repo import read_start

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U16": "uint16", "U32": "uint32",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_ZIP_HEADER = 30  # bytes before an entry's name and extra field, whose lengths are its last four
MAX_HEADER = 100_000_000  # the format's own limit
_OWN_PAGES_FROM = 1 << 20

Stamp = tuple[int, int, int]  # a file's size, and when its contents and its inode last changed


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor of a file. `offset` is None where its bytes are not one plain run, and `load` gives it then."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None
    load: Callable[[], torch.Tensor] | None = None
    stamp: Stamp | None = None  # of the file, from before its header was read

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """Refuses a file that is no longer the one whose header was read."""
        if self.load:
            return self.load()
        assert self.offset is not None
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        data = _allocate(self.nbytes)
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                count = stream.readinto(data.numpy().data)
        except OSError as error:
            _require_unchanged(self.file, self.stamp)
            raise LoadError(f"{self.file} cannot be read: {error.strerror}. Check its disk.") from error
        _require_unchanged(self.file, self.stamp, whole=count == self.nbytes)
        return data.view(self.dtype).view(self.shape)


def tensors_in(file: Path) -> dict[str, Stored]:
    stamp = _stamp(file)
    start = read_start(file, 64)
    if not start:
        raise LoadError(f"{file} is empty. Upload it again.")
    # By content: some tools write one format under the other's name.
    if start[5:9] == b"\0\0\0{" and not start.startswith(b"PK\x03\x04"):
        tensors = _safetensors(file, stamp, int.from_bytes(start[:8], "little"))
    elif start.startswith((b"PK\x03\x04", b"\x80")):
        tensors = _pickle(file, stamp, zipped=start.startswith(b"PK"))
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


def _allocate(size: int) -> torch.Tensor:
    """A large tensor gets pages of its own, which go back to the system when it is dropped. malloc may keep them."""
    if size < _OWN_PAGES_FROM:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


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
            dtype = dtype_named(entry["dtype"], file)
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


def dtype_named(name: str, file: Path) -> torch.dtype:
    if isinstance(dtype := getattr(torch, _DTYPES.get(name, ""), None), torch.dtype):
        return dtype
    raise LoadError(f"{file} has tensors of the type {name}, which cannot be read. Save the model as bfloat16.")


def _cut_short(file: Path, size: int, needed: int) -> LoadError:
    return LoadError(f"{file} is cut short: it has {size:,} bytes of at least {needed:,}. Upload it again.")


def _pickle(file: Path, stamp: Stamp | None, zipped: bool) -> dict[str, Stored]:
    records = _records(file) if zipped else None
    if records is not None and (located := _locate(file, records)):
        return {name: _within(file, stamp, tensor, start) for name, (tensor, start) in located.items()}
    return {
        name: Stored(file, tuple(tensor.shape), tensor.dtype, None, tensor.contiguous)
        for name, tensor in _unpickle(file, "cpu").items()
    }


def _locate(file: Path, records: list[int]) -> dict[str, tuple[torch.Tensor, int]] | None:
    """Each tensor, whose values are never touched, and where its storage starts. None if that cannot be told."""
    try:
        state = _unpickle(file, "cpu", mapped=True)
        # torch maps the whole file, so addresses differ from offsets by one constant.
        storages = [tensor.untyped_storage() for tensor in state.values()]
        shift = min((each.data_ptr() for each in storages if each.nbytes()), default=0) - min(records, default=0)
        starts = [each.data_ptr() - shift for each in storages]
    except LoadError as error:
        if not is_out_of_memory(error):
            raise
        # The file is larger than the system will map. Recent versions of torch note the offsets without a mapping.
        state = _unpickle(file, "meta")
        storages = [tensor.untyped_storage() for tensor in state.values()]
        starts = [getattr(each, "_checkpoint_offset", -1) for each in storages]
    if {start for start, each in zip(starts, storages, strict=True) if each.nbytes()} != set(records):
        return None
    return {name: (tensor, start) for (name, tensor), start in zip(state.items(), starts, strict=True)}


def _within(file: Path, stamp: Stamp | None, tensor: torch.Tensor, start: int) -> Stored:
    shape, strides = tuple(tensor.shape), tensor.stride()
    offset = start + int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return Stored(file, shape, tensor.dtype, offset, stamp=stamp)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    run = Stored(file, (span,), tensor.dtype, offset, stamp=stamp)
    return Stored(file, shape, tensor.dtype, None, lambda: run.read().as_strided(shape, strides).contiguous())


def _records(file: Path) -> list[int] | None:
    """Where each storage's bytes start in the archive. None if it was compressed, and so cannot be mapped."""
    try:
        with zipfile.ZipFile(file) as archive, file.open("rb") as stream:
            entries = [entry for entry in archive.infolist() if "/data/" in entry.filename and entry.file_size]
            starts = []
            for entry in entries:
                stream.seek(entry.header_offset + _ZIP_HEADER - 4)
                starts.append(entry.header_offset + _ZIP_HEADER + sum(struct.unpack("<HH", stream.read(4))))
    except (zipfile.BadZipFile, struct.error):
        raise LoadError(f"{file} is cut short: the end of its archive is missing. Upload it again.") from None
    return None if any(entry.compress_type for entry in entries) else sorted(starts)


def _unpickle(file: Path, device: str, mapped: bool = False) -> dict[str, torch.Tensor]:
    try:
        with file.open("rb") as stream:
            state = torch.load(str(file) if mapped else stream, map_location=device, weights_only=True, mmap=mapped)
    except Exception as error:
        if is_out_of_memory(error):
            raise LoadError(f"Memory ran out in reading {file}. Save the model again, as safetensors.") from error
        if "GLOBAL" in str(error) and mapped:
            raise LoadError(
                f"{file} holds more than tensors, and reading it could run code. Save the model with save_pretrained."
            ) from None
        raise LoadError(f"{file} is damaged or cut short, or holds more than tensors. Upload it again.") from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise LoadError(f"{file} holds more than tensors. Save the model with save_pretrained.")
    return {str(name): tensor.detach() for name, tensor in state.items()}
