"""Tensors in safetensors and pickle files: described from headers, and read one at a time."""

import json
import math
import mmap
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from handrail.core.errors import LoadError
from handrail.loading.files import read_start

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U16": "uint16", "U32": "uint32",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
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
    if start[8:9] == b"{":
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
            if not (dtype := getattr(torch, _DTYPES.get(entry["dtype"], ""), None)):
                raise LoadError(f"{file} stores {name} as {entry['dtype']}, which cannot be read. Save it as bfloat16.")
            first, last = map(int, entry["data_offsets"])
            tensors[name] = stored = Stored(file, tuple(map(int, entry["shape"])), dtype, start + first)
            if min(first, *stored.shape, 0) < 0 or stored.nbytes != last - first:
                raise ValueError(f"the size of {name} does not fit its shape")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise LoadError(f"{file} is damaged ({error}). Upload it again.") from None
    end = max(((stored.offset or 0) + stored.nbytes for stored in tensors.values()), default=start)
    if end > size:
        raise _cut_short(file, size, end)
    if start + sum(stored.nbytes for stored in tensors.values()) != size:
        raise LoadError(f"{file} is damaged (it has {size:,} bytes, which its tensors do not fill). Upload it again.")
    return tensors


def _cut_short(file: Path, size: int, needed: int) -> LoadError:
    return LoadError(f"{file} is cut short: it has {size:,} bytes of at least {needed:,}. Upload it again.")


def _pickle(file: Path, zipped: bool) -> dict[str, Stored]:
    if zipped and not zipfile.is_zipfile(file):
        raise LoadError(f"{file} is cut short: the end of its archive is missing. Upload it again.")
    state = _unpickle(file, zipped)
    if not zipped:
        # The format from before torch 1.6 cannot be mapped, so it is read once and kept.
        return {name: Stored(file, tuple(t.shape), t.dtype, None, t.contiguous) for name, t in state.items()}
    return {
        name: Stored(file, tuple(t.shape), t.dtype, None, partial(_from_pickle, file, name))
        for name, t in state.items()
    }


def _from_pickle(file: Path, name: str) -> torch.Tensor:
    return _unpickle(file, zipped=True)[name].contiguous()


def _unpickle(file: Path, zipped: bool) -> dict[str, torch.Tensor]:
    try:
        with file.open("rb") as stream:
            state = torch.load(str(file) if zipped else stream, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:
        if "weights_only" in str(error):
            raise LoadError(
                f"{file} holds more than tensors, and reading it could run code. Save the model with save_pretrained."
            ) from None
        raise LoadError(f"{file} is damaged ({str(error)[:120]}). Upload it again.") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise LoadError(f"{file} holds more than tensors. Save the model with save_pretrained.")
    return {str(name): tensor.detach() for name, tensor in state.items()}
