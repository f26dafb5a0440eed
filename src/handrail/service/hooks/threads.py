"""Threads that run only a user's code, so that a call which hangs holds nothing that other requests need."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from handrail.core.cancellation import Cancelled, check_cancelled, run_cancellable
from handrail.core.errors import ClosedError, HookError

T = TypeVar("T")

_IDLE_SECONDS = 30.0  # after which a thread with nothing to do ends
_TICK_SECONDS = 0.25
_SECONDS_TO_STOP = 1.0  # how long a call may run on after its request has ended, before it counts as hung

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _HookCall:
    name: str
    work: Callable[[], Any]
    future: Future[Any]
    timeout: float | None
    timed_from: float = field(default_factory=time.monotonic)
    hung_at: float = 0.0  # the moment from which it counts as hung, once it runs


class HookThreads:
    """A thread pool for a user's code, whose calls can be abandoned while they run.

    Python cannot stop a thread, so a cancelled or timed-out call runs on, and the process exits without waiting for it.
    A call that has run for `patience` seconds counts as hung, which matters only to `check_health`. While `is_excused`
    returns true, the calls may be waiting for something slow that is not their fault, so their timeouts restart.
    """

    def __init__(self, limit: int, patience: float, is_excused: Callable[[], bool] = lambda: False) -> None:
        self._limit, self._patience, self._is_excused = limit, patience, is_excused
        self._changed = threading.Condition()
        self._waiting: dict[Future[Any], _HookCall] = {}  # in order of submission
        self._running: dict[Future[Any], _HookCall] = {}
        self._num_threads = 0
        self._is_watched = self._is_closed = False

    def submit(self, name: str, work: Callable[[], T], timeout: float | None = None) -> Future[T]:
        """Run `work` on a thread, and return a future that can be cancelled at any time and fails after `timeout`.

        Once the future has ended in either way, `check_cancelled` raises inside `work`.
        """
        ended = threading.Event()
        call = _HookCall(name, partial(copy_context().run, run_cancellable, work, ended), Future(), timeout)
        future: Future[T] = call.future
        with self._changed:
            if self._is_closed:
                future.set_exception(ClosedError("The handler is closed."))
                return future
            self._waiting[future] = call
            if self._num_threads < min(self._limit, len(self._running) + len(self._waiting)):
                self._num_threads += 1
                threading.Thread(target=self._work, name="handrail-hook", daemon=True).start()
            if timeout is not None and not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._watch, name="handrail-hook-timeouts", daemon=True).start()
            self._changed.notify()
        future.add_done_callback(partial(self._forget, ended))
        return future

    def check_health(self) -> None:
        """Raise ClosedError if hung calls hold every thread."""
        with self._changed:
            calls = self._running.values()
            if len(calls) < self._limit or any(call.hung_at > time.monotonic() for call in calls):
                return
            names = " or ".join(sorted({call.name for call in calls}))
        raise ClosedError(
            f"The handler's {names} hangs on all {self._limit} of its threads. Give what it waits for a timeout, "
            "and restart the server."
        )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            calls = self._calls()
            self._changed.notify_all()
        for call in calls:
            _fail(call, ClosedError("The handler is closed."))

    def _calls(self) -> list[_HookCall]:
        return [*self._waiting.values(), *self._running.values()]

    def _forget(self, ended: threading.Event, future: Future[Any]) -> None:
        ended.set()
        with self._changed:
            self._waiting.pop(future, None)
            if call := self._running.get(future):
                call.hung_at = min(call.hung_at, time.monotonic() + _SECONDS_TO_STOP)
        if call and call.timeout and future.cancelled():
            seconds = time.monotonic() - call.timed_from
            if seconds > _SECONDS_TO_STOP:
                logger.warning("A request has ended while its %s still runs, after %.0f s.", call.name, seconds)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Wait for a call and run it. Return False if this thread should end.

        It is a separate method so that an idle thread holds no reference to its last call.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed, _IDLE_SECONDS)
            if self._is_closed or not self._waiting:
                self._num_threads -= 1
                return False
            call = self._waiting.pop(next(iter(self._waiting)))
            call.hung_at = time.monotonic() + self._patience
            self._running[call.future] = call
        try:
            result = call.work()
            with suppress(InvalidStateError):
                call.future.set_result(result)
        except Cancelled:
            call.future.cancel()
        except Exception as error:
            _fail(call, error)
        finally:
            with self._changed:
                del self._running[call.future]
        return True

    def _watch(self) -> None:
        """Fail each call that exceeds its timeout, until the pool is closed or has no threads."""
        while True:
            time.sleep(_TICK_SECONDS)
            with self._changed:
                if self._is_closed or not self._num_threads:
                    self._is_watched = False
                    return
            self._enforce_timeouts()

    def _enforce_timeouts(self) -> None:
        with self._changed:
            calls = self._calls()
        now, is_excused = time.monotonic(), self._is_excused()
        for call in calls:
            if call.timeout is None:
                continue
            if is_excused:
                call.timed_from = now
            elif now - call.timed_from > call.timeout:
                _fail(call, HookError(f"The handler's {call.name} took over {call.timeout:g} s (request_timeout)."))


def result_of(future: Future[T]) -> T:
    """Wait for `future` and return its result. If the wait is cancelled or interrupted, cancel the future too."""
    try:
        while not future.done():
            check_cancelled()
            wait([future], timeout=0.1)
        return future.result()
    finally:
        future.cancel()


def _fail(call: _HookCall, error: Exception) -> None:
    with suppress(InvalidStateError):
        call.future.set_exception(error)
