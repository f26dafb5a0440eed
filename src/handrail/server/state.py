"""What all the routes of one server share, and how work crosses between its event loop and other threads."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, Literal, Self, TypeVar

from handrail.core.cancellation import run_cancellable
from handrail.core.errors import ClosedError, OverloadedError
from handrail.core.settings import Settings
from handrail.server.metrics import Metrics
from handrail.server.output_queue import LoopWaker, OutputQueue
from handrail.service.hooks.methods import CUSTOM_CALL_WARNING

if TYPE_CHECKING:
    from handrail.service.interface import Service

T = TypeVar("T")
Pool = Literal["small", "large", "images", "admin"]
Abort = Callable[[Exception], None]

LARGE_BODY = 65_536
MAX_LARGE_WAITING = 32
MAX_BODY_BYTES_IN_FLIGHT = 1 << 30  # which a queue full of photos would pass many times over

logger = logging.getLogger(__name__)


class ServerState:
    """Needs no lifespan: threads start on demand, and end when it is dropped. `open` may come from any thread."""

    def __init__(self, settings: Settings, model: str = "") -> None:
        self.model = model  # its name, for the log
        self.settings = settings
        self.metrics = Metrics()
        self.started = int(time.time())
        self.loaded: Service | None = None
        self._waker: LoopWaker | None = None
        self._draining = False
        self._aborts: set[Abort] = set()  # one for each request in flight
        self._large_waiting = self._body_bytes = 0
        # Large bodies have threads of their own, so that no number of them keeps a small one waiting.
        # So have images, which wait for the vision tower.
        # A user's code runs on none of them, so a hook that hangs takes no thread from other requests.
        self.workers: dict[Pool, int] = {"small": 32, "large": 2, "images": settings.max_batch_size, "admin": 1}
        self._pools = {pool: ThreadPoolExecutor(count, f"handrail-{pool}") for pool, count in self.workers.items()}

    @classmethod
    def from_service(cls, service: "Service") -> Self:
        state = cls(service.settings)
        state.open(service)
        return state

    def open(self, service: "Service") -> None:
        """From now on the settings include those of the model's own files."""
        service.expect_grammars()
        if service.custom and not service.custom.open_routes:
            logger.warning(CUSTOM_CALL_WARNING)
        self.settings, self.model, self.loaded = service.settings, service.info.name, service

    @property
    def service(self) -> "Service":
        if self.loaded is None:
            raise ClosedError("The model is still loading. Try again shortly.")
        return self.loaded

    @property
    def in_flight(self) -> int:
        """POST requests that have been read and not yet answered in full."""
        return len(self._aborts)

    def check_health(self) -> None:
        if self._draining:
            raise ClosedError("The server is shutting down. Try again.")
        self.service.check_health()

    @contextmanager
    def admit(self, abort: Abort, body_bytes: int) -> Iterator[None]:
        self.check_health()
        if self.in_flight >= self.settings.max_queue + self.settings.max_batch_size:
            raise OverloadedError(f"The queue is full (max_queue is {self.settings.max_queue}). Try again shortly.")
        if body_bytes > LARGE_BODY and self._body_bytes > MAX_BODY_BYTES_IN_FLIGHT:
            raise OverloadedError("The requests under way hold too many large bodies. Try again shortly.")
        self._aborts.add(abort)
        self._body_bytes += body_bytes
        try:
            yield
        finally:
            self._aborts.discard(abort)
            self._body_bytes -= body_bytes

    async def run_in_thread(self, pool: Pool, work: Callable[[], T]) -> T:
        """When the wait is cancelled, so is the work."""
        large, cancelled = pool == "large", threading.Event()
        if large and self._large_waiting >= MAX_LARGE_WAITING:
            raise OverloadedError(f"{MAX_LARGE_WAITING} large requests are being read already. Try again shortly.")
        self._large_waiting += large
        try:
            return await asyncio.wrap_future(
                self._pools[pool].submit(copy_context().run, run_cancellable, work, cancelled)
            )
        finally:
            cancelled.set()
            self._large_waiting -= large

    def output_queue(self) -> OutputQueue:
        """For the running loop, which need not exist when the state is made."""
        if self._waker is None or self._waker.loop is not asyncio.get_running_loop():
            self._waker = LoopWaker()
        return OutputQueue(self._waker)

    def drain(self) -> None:
        """Take no more requests, and end with an error those that outlast `drain_timeout`. Call on the event loop."""
        self._draining = True
        asyncio.get_running_loop().call_later(self.settings.drain_timeout, self._abort_all)

    def _abort_all(self) -> None:
        for abort in list(self._aborts):
            abort(ClosedError("The server shut down before the reply was finished. Try again."))
