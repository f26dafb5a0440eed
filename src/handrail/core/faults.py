"""What kind of fault lies behind a library's exception, and so what can cure it."""

import errno
import gc
import sys
from collections.abc import Iterator
from typing import Any

from handrail.core.errors import HandrailError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "enough gpu ram")


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's GPU allocator has a class for it. Its CPU allocator, cuBLAS and transformers say it in words."""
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
    """In words too, as the Hub's download client is not written in Python."""
    return any(
        getattr(each, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in str(each)
        for each in _causes(error)
    )


def is_timeout(error: BaseException) -> bool:
    """Each HTTP client has its own class for it, raised while it handles the socket's."""
    return any(isinstance(each, TimeoutError) for each in _causes(error, implicit=True))


def http_response(error: BaseException) -> Any:
    """The response that an error is about, or None."""
    responses = (getattr(each, "response", None) for each in _causes(error))
    return next((response for response in responses if response is not None), None)


def _causes(error: BaseException | None, implicit: bool = False) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if implicit else None)


def describe(error: BaseException) -> str:
    """A reason that fits in a line of the log. A library's is given with its class."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, HandrailError) else f"{type(error).__name__}: {line}"


def free_memory() -> None:
    """Call it once the error is gone: a traceback holds the frames that hold the tensors."""
    gc.collect()
    if not (torch := sys.modules.get("torch")):
        return
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
