"""Tensors in safetensors and pickle files: described from headers, and read one at a time."""

import json
import math
import mmap
import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from handrail.core.errors import LoadError
from handrail.loading.faults import is_out_of_memory
from handrail.loading.files import read_start

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U16": "uint16", "U32": "uint32",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_ZIP_HEADER = 30  # bytes before an entry's name and extra field, whose lengths are its last four
_MAX_HEADER = 100_000_000  # the format's own limit
# Smaller tensors are copied: a mapping holds a file descriptor for as long as its tensor lives.
_MAP_FROM = 1 << 20


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor of a file. `offset` is None where its bytes are not one plain run."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None
    load: Callable[[], torch.Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """Maps this tensor's pages alone, copy-on-write, and unmaps them when the tensor is dropped."""
        if self.load:
            return self.load()
        assert self.offset is not None
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        with self.file.open("rb") as stream:
            if self.nbytes < _MAP_FROM or self.offset % self.dtype.itemsize:
                tensor = torch.empty(self.nbytes, dtype=torch.uint8)
                stream.seek(self.offset)
                if stream.readinto(tensor.numpy().data) != self.nbytes:
                    raise LoadError(f"{self.file} changed while it was being read. Start again.")
                return tensor.view(self.dtype).view(self.shape)
            lead = self.offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(stream.fileno(), lead + self.nbytes, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        return torch.frombuffer(pages, dtype=self.dtype, offset=lead).view(self.shape)


def tensors_in(file: Path) -> dict[str, Stored]:
    start = read_start(file, 64)
    if not start:
        raise LoadError(f"{file} is empty. Upload it again.")
    # By content: some tools write one format under the other's name.
    if start[5:9] == b"\0\0\0{" and not start.startswith(b"PK\x03\x04"):
        return _safetensors(file, int.from_bytes(start[:8], "little"))
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _pickle(file, zipped=start.startswith(b"PK"))
    raise LoadError(f"{file} is damaged: it does not start as a file of weights does. Upload it again.")


def map_all(tensors: Mapping[str, Stored]) -> dict[str, torch.Tensor]:
    """Every tensor at once, through one mapping a file. Pages are read when they are touched."""
    files: dict[Path, Any] = {}
    mapped = {}
    for name, stored in tensors.items():
        if stored.offset is None or stored.offset % stored.dtype.itemsize or not stored.nbytes:
            mapped[name] = stored.read()
            continue
        if stored.file not in files:
            with stored.file.open("rb") as stream:
                files[stored.file] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        flat = torch.frombuffer(
            files[stored.file], dtype=stored.dtype, count=math.prod(stored.shape), offset=stored.offset
        )
        mapped[name] = flat.view(stored.shape)
    return mapped


def _safetensors(file: Path, header_size: int) -> dict[str, Stored]:
    # Read here because the safetensors package gives no offsets, and maps a whole file to read one tensor.
    size, start = file.stat().st_size, 8 + header_size
    if start > size:
        raise _cut_short(file, size, start)
    tensors = {}
    try:
        if header_size > _MAX_HEADER:
            raise ValueError("its header is too long")
        header = json.loads(read_start(file, start)[8:])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            dtype = dtype_named(entry["dtype"], file)
            first, last = map(int, entry["data_offsets"])
            tensors[name] = stored = Stored(file, tuple(map(int, entry["shape"])), dtype, start + first)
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


def _pickle(file: Path, zipped: bool) -> dict[str, Stored]:
    records = _records(file) if zipped else None
    state = _unpickle(file, mapped=records is not None)
    # torch maps the whole file, so addresses differ from offsets by one constant. With the offsets known, that
    # mapping can go, and a pickle is read as safetensors are.
    addresses = sorted({t.untyped_storage().data_ptr() for t in state.values() if t.untyped_storage().nbytes()})
    shift = addresses[0] - records[0] if addresses and records else 0
    located = records == [address - shift for address in addresses]
    return {
        name: Stored(file, tuple(tensor.shape), tensor.dtype, tensor.data_ptr() - shift)
        if located and tensor.is_contiguous()
        else Stored(file, tuple(tensor.shape), tensor.dtype, None, tensor.contiguous)
        for name, tensor in state.items()
    }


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


def _unpickle(file: Path, mapped: bool) -> dict[str, torch.Tensor]:
    try:
        with file.open("rb") as stream:
            state = torch.load(str(file) if mapped else stream, map_location="cpu", weights_only=True, mmap=mapped)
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
