"""The state that all the routes of one server share: the service, the requests in flight and the thread pools."""

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, TypeVar

from handrail.capture.writer import CaptureWriter
from handrail.core.cancellation import run_cancellable
from handrail.core.errors import ClosedError, OverloadedError
from handrail.core.rollout import VersionSource
from handrail.core.settings import Settings
from handrail.server.idle_queue import IdleQueue
from handrail.server.metrics import Metrics
from handrail.server.output_queue import LoopWaker, OutputQueue
from handrail.server.versions_file import VersionsFile
from handrail.service.hooks.methods import CUSTOM_CALL_WARNING

if TYPE_CHECKING:
    from handrail.service.interface import Service

T = TypeVar("T")
Pool = Literal["small", "large", "images", "admin", "rollout"]
Abort = Callable[[Exception], None]

LARGE_BODY = 65_536
MAX_LARGE_WAITING = 32
MAX_BODY_BYTES_IN_FLIGHT = 1 << 30  # without a limit, a queue full of images would take many times this

logger = logging.getLogger(__name__)


class ServerState:
    """The service, metrics, thread pools and requests in flight of one server.

    It needs no ASGI lifespan, because its threads start on demand and end when it is garbage collected.
    """

    def __init__(self, settings: Settings, model: str = "") -> None:
        self.model = model  # the model's name, for the log
        self.settings = settings
        self.metrics = Metrics()
        self.started = int(time.time())
        self.loaded: Service | None = None
        self.first_version: VersionSource | None = None  # the model that the command names, even if it is not live
        self.versions_file: VersionsFile | None = None
        self.capture: CaptureWriter | None = None
        self.shadows = IdleQueue()
        self._waker: LoopWaker | None = None
        self._draining = False
        self._aborts: set[Abort] = set()  # for each request in flight, the function that ends it early
        self._large_waiting = self._body_bytes = 0
        # Large bodies have their own threads, so that they never keep a small request waiting. Requests with images
        # have their own too, because they wait for the vision tower.
        # A user's code runs in none of these pools, so a hook that hangs takes no thread from other requests.
        self.workers: dict[Pool, int] = {"small": 32, "large": 2, "images": settings.max_batch_size}
        self.workers |= {"admin": 1, "rollout": 1}  # apart, so that a rollback never waits for a load
        self._pools = {pool: ThreadPoolExecutor(count, f"handrail-{pool}") for pool, count in self.workers.items()}

    @classmethod
    def from_service(cls, service: "Service") -> Self:
        state = cls(service.settings)
        state.open(service)
        return state

    def open(self, service: "Service") -> None:
        """Start serving a loaded service, and adopt its settings, which include those from the model's own files.

        Any thread may call this. It raises LoadError if `versions_file` or `capture_dir` cannot be used.
        """
        settings = service.settings
        self.first_version = service.list_rollouts()[0].live
        if settings.versions_file:
            self.versions_file = VersionsFile(Path(settings.versions_file), service)
        if settings.capture_dir:
            folder = Path(settings.capture_dir).expanduser()
            self.capture = CaptureWriter(folder, settings.capture_max_bytes, service.redact_capture)
            weakref.finalize(self, self.capture.close)  # for a host, which tells nobody when it stops
            logger.info(
                "%g%% of the requests are recorded in %s, with their replies.", settings.capture_rate * 100, folder
            )
        service.expect_grammars()
        if service.custom and not service.custom.open_routes:
            logger.warning(CUSTOM_CALL_WARNING)
        self.settings, self.model, self.loaded = settings, service.info.name, service

    def close(self) -> None:
        """Write the captures that are still waiting. Call this once the requests have drained."""
        if self.capture:
            self.capture.close()

    @property
    def service(self) -> "Service":
        if self.loaded is None:
            raise ClosedError("The model is still loading. Try again shortly.")
        return self.loaded

    @property
    def in_flight(self) -> int:
        """Return the number of POST requests that have been read and not yet answered in full."""
        return len(self._aborts)

    def is_idle(self) -> bool:
        """Return whether no caller is being answered. A host's own routes show only in the engine."""
        now = self.service.engine_status().scheduler_stats
        return not (self.in_flight or now.running or now.waiting or self._draining)

    def check_health(self) -> None:
        if self._draining:
            raise ClosedError("The server is shutting down. Try again.")
        self.service.check_health()

    @contextmanager
    def admit(self, abort: Abort, body_bytes: int, is_admin: bool = False) -> Iterator[None]:
        """Count a request as in flight while the block runs, or refuse it if the server is full or not healthy.

        `abort` is called if the request is still running when a drain times out. The operator's requests pass a full
        queue, because a bad version may be what has filled it.
        """
        self.check_health()
        self.shadows.interrupt()
        if not is_admin and self.in_flight >= self.settings.max_queue + self.settings.max_batch_size:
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
        """Run `work` in the named thread pool, and return its result. Cancelling the wait cancels the work too."""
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
        """Return a new queue for one request's outputs, bound to the running event loop.

        The loop is looked up here, because it may not exist yet when the state is created.
        """
        if self._waker is None or self._waker.loop is not asyncio.get_running_loop():
            self._waker = LoopWaker()
        return OutputQueue(self._waker)

    def drain(self) -> None:
        """Refuse new requests, and fail any request that outlasts `drain_timeout`. Call this on the event loop."""
        self._draining = True
        self.shadows.interrupt()
        asyncio.get_running_loop().call_later(self.settings.drain_timeout, self._abort_all)

    def _abort_all(self) -> None:
        for abort in list(self._aborts):
            abort(ClosedError("The server shut down before the reply was finished. Try again."))
