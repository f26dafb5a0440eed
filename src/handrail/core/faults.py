"""Helpers that recognise the cause of a library's exception, such as a full disk, and describe it."""

import errno
import gc
import sys
from collections.abc import Iterator
from typing import Any

from handrail.core.errors import HandrailError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "enough gpu ram")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error, or one of its causes, says that memory ran out.

    Only torch's GPU allocator has an exception class for this. Its CPU allocator, cuBLAS and transformers say so only
    in their messages.
    """
    kinds = (MemoryError, torch.OutOfMemoryError) if (torch := sys.modules.get("torch")) else MemoryError
    return any(
        isinstance(each, kinds)
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError | ValueError) and any(words in str(each).lower() for words in _OUT_OF_MEMORY))
        for each in _causes(error)
    )


def is_flash_attention(error: BaseException) -> bool:
    return any("flash" in str(each).lower() for each in _causes(error))


def is_disk_full(error: BaseException) -> bool:
    """Return whether the error, or one of its causes, says that a disk or a quota is full.

    The message is searched too, because the Hub's download client is not written in Python and may set no `errno`.
    """
    return any(
        getattr(each, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in str(each)
        for each in _causes(error)
    )


def is_timeout(error: BaseException) -> bool:
    """Return whether the error comes from a timeout.

    Each HTTP client raises its own class while it handles the socket's TimeoutError, so the search also follows
    `__context__`.
    """
    return any(isinstance(each, TimeoutError) for each in _causes(error, implicit=True))


def http_response(error: BaseException) -> Any:
    """Return the HTTP response attached to the error or to one of its causes, or None."""
    responses = (getattr(each, "response", None) for each in _causes(error))
    return next((response for response in responses if response is not None), None)


def _causes(error: BaseException | None, implicit: bool = False) -> Iterator[BaseException]:
    """Yield the error and its chain of `__cause__`. With `implicit`, follow `__context__` where there is no cause."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if implicit else None)


def describe(error: BaseException) -> str:
    """Return the start of an error's message for one line of a log, with its class name unless it is Handrail's."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, HandrailError) else f"{type(error).__name__}: {line}"


def free_memory() -> None:
    """Collect garbage and empty torch's GPU caches.

    After an error, call this outside the `except` block, because the traceback's frames keep the tensors alive.
    """
    gc.collect()
    if not (torch := sys.modules.get("torch")):
        return
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
