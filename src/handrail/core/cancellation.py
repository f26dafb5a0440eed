"""Cooperative cancellation, by which work on another thread notices that its caller has gone."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Raised inside cancelled work.

    It is a BaseException, so that no `except Exception` reports it as a failed request.
    """


def run_cancellable(work: Callable[[], T], cancelled: threading.Event) -> T:
    """Run `work` and return its result. Once `cancelled` is set, its next `check_cancelled` raises Cancelled."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def check_cancelled() -> None:
    """Raise Cancelled if the enclosing `run_cancellable` was cancelled. Outside such a call, do nothing."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise Cancelled
