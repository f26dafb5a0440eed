"""A model's tensors, under the names that transformers gives them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from handrail.core.errors import LoadError
from handrail.loading.tensor_files import Stored, map_all, tensors_in

# torch.compile, FSDP and activation checkpointing wrap single layers too; the others wrap the whole model.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.|_forward_module\.)+")


class Weights:
    """Immutable, and safe to read from several threads."""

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

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored[name].shape

    def dtype(self, name: str) -> torch.dtype:
        return self.stored[name].dtype

    def read(self, name: str) -> torch.Tensor:
        """Contiguous, in its stored type. It may be backed by the file's pages, which go when it is dropped."""
        return self.stored[name].read()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return map_all(self.stored)

    def placeholders(self) -> dict[str, torch.Tensor]:
        return {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in self.stored.items()}


def clean_name(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def read_headers(files: Iterable[Path]) -> tuple[dict[str, Stored], bool]:
    """The tensors of all the files by their clean names, and whether any name had a wrapper's prefix."""
    tensors: dict[str, Stored] = {}
    wrapped = False
    for file in files:
        for saved, stored in tensors_in(file).items():
            name = clean_name(saved)
            if name in tensors:
                raise LoadError(f"{name} is stored twice, in {tensors[name].file} and {file}. Save the model again.")
            tensors[name] = stored
            wrapped |= name != saved
    return tensors, wrapped
