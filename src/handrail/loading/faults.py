"""Which faults another rung can cure."""

import errno
import gc
from collections.abc import Iterator

import torch

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "enough gpu ram")


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's GPU allocator has a class for it. Its CPU allocator, cuBLAS and transformers say it in words."""
    return any(
        isinstance(each, MemoryError | torch.OutOfMemoryError)
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError | ValueError) and any(words in str(each).lower() for words in _OUT_OF_MEMORY))
        for each in _causes(error)
    )


def is_flash_attention(error: BaseException) -> bool:
    return any("flash" in str(each).lower() for each in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def free_memory() -> None:
    """Call it once the error is gone: a traceback holds the frames that hold the tensors."""
    gc.collect()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
