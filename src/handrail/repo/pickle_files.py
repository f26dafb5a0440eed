"""Finds where each tensor lies in a file that `torch.save` wrote."""

import struct
import zipfile
from functools import partial
from pathlib import Path

import torch
from packaging.version import Version

from handrail.core.errors import LoadError
from handrail.core.faults import is_out_of_memory
from handrail.repo.stored import Stamp, Stored, dtype_named
from handrail.repo.torch_tensors import read_tensor, to_numpy

_ZIP_HEADER = 30  # bytes before an entry's name and extra field, whose lengths are its last four


def may_unpickle(trusted: bool) -> bool:
    """Return whether a pickle may be read, which needs either the operator's trust or torch 2.6 or later.

    Before torch 2.6, a crafted file can run code in spite of `weights_only` (CVE-2025-32434).
    """
    return trusted or Version(str(torch.__version__)) >= Version("2.6")


def refuse_unsafe_pickle(file: Path, trusted: bool) -> None:
    if not may_unpickle(trusted):
        raise LoadError(
            f"{file} is a pickle, and torch {torch.__version__} cannot read one without the risk of running code in it "
            "(CVE-2025-32434). Install torch 2.6 or later, or run `handrail bundle` on a machine that has it, which "
            "converts the file to safetensors. If you trust the file, set trust_remote_code where the model runs."
        )


def tensors_in_pickle(file: Path, stamp: Stamp | None, zipped: bool, trusted: bool) -> dict[str, Stored]:
    """Describe a pickle's tensors. If their offsets in the file cannot be found, their values are loaded now."""
    refuse_unsafe_pickle(file, trusted)
    records = _records(file) if zipped else None
    if records is not None and (located := _locate(file, records)):
        return {name: _within(file, stamp, tensor, start) for name, (tensor, start) in located.items()}
    return {
        name: Stored(file, tuple(tensor.shape), dtype_named(str(tensor.dtype), file), None, partial(to_numpy, tensor))
        for name, tensor in _unpickle(file, "cpu").items()
    }


def _locate(file: Path, records: list[int]) -> dict[str, tuple[torch.Tensor, int]] | None:
    """Return each tensor with the offset of its storage in the file, or None if the offsets cannot be found.

    The tensors' values are never read.
    """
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
    """Describe a tensor whose storage begins at the offset `start` of the file."""
    shape, strides, dtype = tuple(tensor.shape), tensor.stride(), dtype_named(str(tensor.dtype), file)
    offset = start + int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return Stored(file, shape, dtype, offset, stamp=stamp)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    run = Stored(file, (span,), dtype, offset, stamp=stamp)
    return Stored(file, shape, dtype, None, lambda: to_numpy(read_tensor(run).as_strided(shape, strides)))


def _records(file: Path) -> list[int] | None:
    """Return the offset of each storage in the zip archive, or None if it is compressed and so cannot be mapped."""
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
