"""Carries outputs from the engine's thread to the server's event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from handrail.core.output import RequestOutput

# A write costs the loop about a quarter of this, in which the engine's thread cannot have the GIL. So after waking many
# streams the loop pauses, and each then writes several tokens at once.
_PAUSE_PER_STREAM = 0.0003


class LoopWaker:
    """A way for another thread to set asyncio events, which wakes the loop only once for all the streams of a step.

    Each wake-up may make the engine's thread lose the GIL to the event loop.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._scheduled = False
        self._paused_until = 0.0

    def set_threadsafe(self, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        if (now := self.loop.time()) < self._paused_until:
            self.loop.call_at(self._paused_until, self._set_all)
            return
        self._scheduled = False  # cleared first, so that an event added from here on wakes the loop again
        events = dict.fromkeys(self._due.popleft() for _ in range(len(self._due)))
        self._paused_until = now + _PAUSE_PER_STREAM * (len(events) - 1)
        for event in events:
            event.set()


class OutputQueue:
    """A queue of one HTTP request's outputs, which the engine's thread fills and the event loop empties."""

    def __init__(self, waker: LoopWaker) -> None:
        self._waker = waker
        self._outputs: deque[RequestOutput] = deque()
        self._arrived = asyncio.Event()

    def put(self, output: RequestOutput) -> None:
        self._outputs.append(output)
        self._waker.set_threadsafe(self._arrived)

    async def get_all(self, timeout: float) -> list[RequestOutput]:
        """Wait for an output, and return all that have arrived. Return an empty list after `timeout` seconds."""
        loop = self._waker.loop
        until = loop.time() + timeout
        while not self._outputs and loop.time() < until:
            self._arrived.clear()
            timer = loop.call_at(until, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        return [self._outputs.popleft() for _ in range(len(self._outputs))]
