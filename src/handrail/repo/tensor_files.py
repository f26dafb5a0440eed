"""Lists the tensors in a safetensors or pickle file, from its header."""

import json
import math
from pathlib import Path
from typing import Literal

from handrail.core.errors import LoadError
from handrail.repo.folder import read_start
from handrail.repo.stored import Stamp, Stored, dtype_named, require_unchanged, stamp_of

MAX_HEADER = 100_000_000  # the most bytes that the safetensors format allows in a header


def format_of(start: bytes) -> Literal["safetensors", "zip", "pickle"] | None:
    """Tell a file's format from its first bytes. `torch.save` writes a zip archive, and used to write a bare pickle."""
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if start[5:9] == b"\0\0\0{":
        return "safetensors"
    return "pickle" if start.startswith(b"\x80") else None


def tensors_in(file: Path, trusted: bool = False) -> dict[str, Stored]:
    """Describe a file's tensors. Unless it is `trusted`, a pickle is read only by a torch that can do so safely."""
    stamp = stamp_of(file)
    start = read_start(file, 64)
    if not start:
        raise LoadError(f"{file} is empty. Upload it again.")
    # The format is told by the content, as some tools write safetensors under a pickle's name.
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
    require_unchanged(file, stamp)
    return tensors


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


def _cut_short(file: Path, size: int, needed: int) -> LoadError:
    return LoadError(f"{file} is cut short: it has {size:,} bytes of at least {needed:,}. Upload it again.")
