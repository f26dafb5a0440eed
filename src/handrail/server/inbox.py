"""How events cross from the engine's thread to the event loop."""

import asyncio
import contextlib
from collections import deque

from handrail.core.output import RequestOutput

# Proxies close a connection that stays silent, as one does while it is queued or its prompt is read.
KEEP_ALIVE_SECONDS = 15.0


class Bell:
    """Wakes the loop once for all the streams of a step: at each wake-up the engine may lose the interpreter to it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._rung = False

    def ring(self, arrived: asyncio.Event) -> None:
        """Set `arrived`, from another thread."""
        self._due.append(arrived)
        if not self._rung:
            self._rung = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False  # first, so that whatever is added from here on rings again
        while self._due:
            self._due.popleft().set()


class Inbox:
    """The engine's listener for one request."""

    def __init__(self, bell: Bell) -> None:
        self._bell = bell
        self._events: deque[RequestOutput] = deque()
        self._arrived = asyncio.Event()

    def __call__(self, event: RequestOutput) -> None:
        self._events.append(event)
        self._bell.ring(self._arrived)

    async def take(self) -> list[RequestOutput]:
        """All that has gathered: nothing, if it is time to show that the connection is alive."""
        loop = self._bell.loop
        until = loop.time() + KEEP_ALIVE_SECONDS
        while not self._events and loop.time() < until:
            self._arrived.clear()
            alarm = loop.call_at(until, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                alarm.cancel()
        return [self._events.popleft() for _ in range(len(self._events))]
