"""Lets work on another thread notice that nobody waits for it any more."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that nothing on the way out takes it for a fault of the request."""


def run_cancellable(work: Callable[[], T], cancelled: threading.Event) -> T:
    """Once `cancelled` is set, `work` ends at its next `check_cancelled`."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def check_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise Cancelled
