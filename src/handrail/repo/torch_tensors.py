"""Reads stored tensors as torch tensors, for transformers and peft."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from handrail.repo.stored import Stored, numpy_dtype

_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point")),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read_tensor(stored: Stored) -> torch.Tensor:
    return torch.from_numpy(stored.read()).view(getattr(torch, stored.dtype))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Convert a tensor to the array that `Stored.read` would return, in which bfloat16 is held as uint16."""
    held_as = getattr(torch, numpy_dtype(dtype_name(tensor.dtype)).name)
    return tensor.detach().contiguous().view(held_as).numpy()


def placeholder(stored: Stored) -> torch.Tensor:
    """Return a tensor with the stored shape and type, and no values."""
    return torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")


class LazyTensor(torch.Tensor):
    """A tensor that is read from its file only when more than its shape or type is needed.

    A loader that converts or moves tensors one at a time therefore never holds them all in memory.
    """

    read: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, stored: Stored, read: Callable[[Stored], torch.Tensor] = read_tensor) -> "LazyTensor":
        tensor = placeholder(stored).as_subclass(cls)
        tensor.read = partial(read, stored)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return func(*args, **kwargs)
