"""A model's tensors, under the names that transformers gives them."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, Header
from handrail.repo.stored import Stored, dtype_named
from handrail.repo.tensor_files import tensors_in

# torch.compile, FSDP and activation checkpointing wrap single layers too; the others wrap the whole model.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.|_forward_module\.)+")
_SMALL_TENSOR, _SAMPLE_BYTES = 1 << 17, 1 << 12


class Weights:
    """A model's tensors by name. It is immutable, and safe to read from several threads."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.stored: Mapping[str, Stored] = dict(tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.stored.values())

    @property
    def downloaded(self) -> bool:
        return all(file.exists() for file in self.files)

    @property
    def files(self) -> set[Path]:
        return {stored.file for stored in self.stored.values()}

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored[name].shape

    def dtype(self, name: str) -> str:
        """Return the name of a tensor's stored type, such as "bfloat16"."""
        return self.stored[name].dtype

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        """Return a contiguous copy of a tensor, or of some of its rows, in its stored type. bfloat16 comes as uint16.

        A later change to the file cannot alter the copy.
        """
        return self.stored[name].read(rows)

    def digest(self, sampled: bool = False) -> str:
        """Return a hash of the tensors' names, types, shapes and values.

        With `sampled`, only the first, middle and last rows of a large tensor are read, which is far quicker.
        """
        digest = hashlib.sha256()
        for name, stored in sorted(self.stored.items()):
            digest.update(f"{name} {stored.dtype} {stored.shape}".encode())
            for rows in _sample(stored) if sampled else [None]:
                digest.update(stored.read(rows).data)
        return digest.hexdigest()


def _sample(stored: Stored) -> list[range | None]:
    """Return the ranges of rows that a sampled digest reads. None stands for the whole tensor."""
    if stored.nbytes <= _SMALL_TENSOR or stored.load:
        return [None]
    count = stored.shape[0]
    size = max(1, _SAMPLE_BYTES * count // stored.nbytes)
    return [range(start, start + size) for start in (0, (count - size) // 2, count - size)]


def read_headers(folder: Folder, names: Sequence[str], trusted: bool = False) -> tuple[dict[str, Stored], bool]:
    """Return the tensors in the files `names`, and whether a training wrapper's prefix was removed from any name.

    Safetensors on the Hub are described from their headers, and downloaded when one of their tensors is first read.
    """
    headers = folder.repo.peek([folder.inside / name for name in names])
    if headers:
        files = [_on_the_hub(folder, name, header) for name, header in zip(names, headers, strict=True)]
    else:
        files = [tensors_in(file, trusted) for file in folder.fetch(*names)]
    tensors: dict[str, Stored] = {}
    wrapped = False
    for saved, stored in (pair for file in files for pair in file.items()):
        name = _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", saved))
        if name in tensors:
            raise LoadError(f"{name} is stored twice, in {tensors[name].file} and {stored.file}. Save the model again.")
        tensors[name] = stored
        wrapped |= name != saved
    return tensors, wrapped


def _on_the_hub(folder: Folder, file: str, header: Header) -> dict[str, Stored]:
    downloaded = cache(lambda: tensors_in(folder.file(file)))

    def fetch(name: str) -> Stored:
        return downloaded()[name]

    path = folder.path / file
    return {
        name: Stored(path, tuple(shape), dtype_named(dtype, path), None, fetch=partial(fetch, name))
        for name, (dtype, shape) in header.items()
    }
