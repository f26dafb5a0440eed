"""Runs jobs one at a time while no caller is being answered, and stops the one that runs when a caller comes."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass

MAX_JOBS = 256
MAX_BYTES = 64_000_000
MAX_ATTEMPTS = 3
# A job starts only after this long without a caller, so that it does not start between the calls of one busy client.
QUIET_SECONDS = 0.02

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class IdleJob:
    run: Callable[[], Coroutine[None, None, None]]
    skip: Callable[[], None]  # called instead, if the job is given up
    nbytes: int
    attempts: int = 0


class IdleQueue:
    """A bounded queue of jobs for a server's spare time. Only the server's event loop uses it."""

    def __init__(self) -> None:
        self._waiting: deque[IdleJob] = deque()
        self._nbytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._running: asyncio.Task[None] | None = None
        self._was_interrupted = False

    def add(self, job: IdleJob, is_idle: Callable[[], bool]) -> None:
        """Queue a job to run when `is_idle` returns true, or skip it if the queue is full."""
        if len(self._waiting) >= MAX_JOBS or self._nbytes + job.nbytes > MAX_BYTES:
            job.skip()
            return
        self._waiting.append(job)
        self._nbytes += job.nbytes
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work(is_idle), context=Context())

    def interrupt(self) -> None:
        """Cancel the job that is running. It starts over later, up to `MAX_ATTEMPTS` times in all."""
        self._was_interrupted = True
        if self._running:
            self._running.cancel()

    async def _work(self, is_idle: Callable[[], bool]) -> None:
        while self._waiting:
            self._was_interrupted = not is_idle()
            await asyncio.sleep(QUIET_SECONDS)
            if not self._was_interrupted and is_idle() and await self._attempt(self._waiting[0]):
                self._nbytes -= self._waiting.popleft().nbytes

    async def _attempt(self, job: IdleJob) -> bool:
        """Run a job, and return whether it is over."""
        job.attempts += 1
        self._running = task = asyncio.create_task(job.run())
        await asyncio.wait([task])
        self._running = None
        if not task.cancelled():
            if error := task.exception():
                logger.error("A job in the server's spare time failed.", exc_info=error)
            return True
        if job.attempts == MAX_ATTEMPTS:
            job.skip()
        return job.attempts == MAX_ATTEMPTS
