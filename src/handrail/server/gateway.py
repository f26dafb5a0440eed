"""What all the routes of one server share."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from handrail.core.cancellation import run_cancellable
from handrail.core.errors import ClosedError, OverloadedError
from handrail.core.settings import Settings
from handrail.server.inbox import Bell
from handrail.server.metrics import Metrics

if TYPE_CHECKING:
    from handrail.service import Service

T = TypeVar("T")
Lane = Literal["small", "large", "custom"]
Interrupt = Callable[[Exception], None]

LARGE_BODY = 65_536
MAX_LARGE_WAITING = 32


class Gateway:
    """Needs no lifespan: threads start on demand, and end when it is dropped. `open` may come from any thread.

    `custom` is a handler with a `__call__` of its own. Given one, the handler's routes pass it their payloads.
    """

    def __init__(self, settings: Settings, custom: Callable[[Mapping[str, Any]], Any] | None = None) -> None:
        self.settings = settings
        self.custom = custom
        self.metrics = Metrics()
        self.started = int(time.time())
        self.loaded: Service | None = None
        self._bell: Bell | None = None
        self._draining = False
        self._interrupts: set[Interrupt] = set()
        self._large_waiting = 0
        # Large bodies have threads of their own, so that no number of them keeps a small one waiting.
        self.workers: dict[Lane, int] = {"small": 32, "large": 2, "custom": settings.max_batch_size}
        self._lanes = {lane: ThreadPoolExecutor(count, f"handrail-{lane}") for lane, count in self.workers.items()}

    @classmethod
    def around(cls, service: "Service", custom: Callable[[Mapping[str, Any]], Any] | None = None) -> Self:
        gateway = cls(service.settings, custom)
        gateway.open(service)
        return gateway

    def open(self, service: "Service") -> None:
        """From now on the settings include those of the model's own files."""
        service.expect_grammars()
        self.settings, self.loaded = service.settings, service

    @property
    def service(self) -> "Service":
        if self.loaded is None:
            raise ClosedError("The model is still loading. Try again shortly.")
        return self.loaded

    @property
    def bell(self) -> Bell:
        """For the running loop, which need not exist when a gateway is made."""
        if self._bell is None or self._bell.loop is not asyncio.get_running_loop():
            self._bell = Bell()
        return self._bell

    @property
    def in_flight(self) -> int:
        """POST requests that have been read and not yet answered in full."""
        return len(self._interrupts)

    def check_health(self) -> None:
        if self._draining:
            raise ClosedError("The server is shutting down. Try again.")
        if not self.service.engine.healthy:
            raise ClosedError("The engine has stopped. The server's log says why; restart it.")

    @contextmanager
    def admit(self, interrupt: Interrupt) -> Iterator[None]:
        self.check_health()
        if self.in_flight >= self.settings.max_queue + self.settings.max_batch_size:
            raise OverloadedError(f"The queue is full (max_queue is {self.settings.max_queue}). Try again shortly.")
        self._interrupts.add(interrupt)
        try:
            yield
        finally:
            self._interrupts.discard(interrupt)

    async def off_loop(self, lane: Lane, work: Callable[[], T]) -> T:
        """When the wait is cancelled, so is the work."""
        large, cancelled = lane == "large", threading.Event()
        if large and self._large_waiting >= MAX_LARGE_WAITING:
            raise OverloadedError(f"{MAX_LARGE_WAITING} large requests are being read already. Try again shortly.")
        self._large_waiting += large
        try:
            return await asyncio.wrap_future(self._lanes[lane].submit(run_cancellable, work, cancelled))
        finally:
            cancelled.set()
            self._large_waiting -= large

    def drain(self) -> None:
        """Take no more requests, and end with an error those that outlast `drain_timeout`. Call on the event loop."""
        self._draining = True
        asyncio.get_running_loop().call_later(self.settings.drain_timeout, self._abort)

    def _abort(self) -> None:
        for interrupt in list(self._interrupts):
            interrupt(ClosedError("The server shut down before the reply was finished. Try again."))
