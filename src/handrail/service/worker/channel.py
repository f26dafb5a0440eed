"""What a host and its worker say to each other. Both run the same Handrail, so values travel as pickles."""

import pickle
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from handrail.core.identity import Identity
from handrail.core.runner import RunnerCapabilities
from handrail.engine.engine import EngineStats, SchedulerStats

# The host sends the first four. A `load`, `call` or `submit` has a number, and gets one `result` or `error` with it.
# A `submit` also gets its `output`s. `release` cancels a call if it is unfinished, and frees what it left behind.
Kind = Literal["load", "call", "submit", "release", "result", "error", "output", "status", "log"]
Message = tuple[Kind, int, bytes]


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """What the doors read of an `Engine` and its adapters. The worker sends each change, so that no probe waits."""

    healthy: bool
    capabilities: RunnerCapabilities
    stats: EngineStats
    scheduler_stats: SchedulerStats
    identities: list[Identity]


@dataclass(frozen=True)
class Preparation:
    """One call of `prepare`. The worker keeps what its requests hold for as long as the host keeps this."""

    call: int


@dataclass(frozen=True, slots=True)
class Held:
    """Stands for what stays in the worker of a prepared request: its place in a grammar, its adapter, its images."""

    prepared_by: Preparation
    index: int


class Channel:
    """`send` never blocks, and may be called from any thread or from a finalizer."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="handrail-channel", daemon=True)
        self._writer.start()

    def send(self, kind: Kind, call: int = 0, value: Any = None) -> None:
        """The value is pickled apart from its message, so one that the other side cannot read fails only its call."""
        self._outbox.put((kind, call, pickle.dumps(value)))

    def receive(self) -> list[Message]:
        """Nothing, once the other side is gone."""
        try:
            messages: list[Message] = self.connection.recv()
        except (EOFError, OSError):
            return []
        return messages

    def close(self) -> None:
        self._outbox.put(None)

    def _write(self) -> None:
        """All that is waiting goes at once, such as a step's tokens."""
        with self.connection:
            while True:
                messages = [self._outbox.get() for _ in range(max(1, self._outbox.qsize()))]
                if None in messages:
                    return
                with suppress(OSError):  # `receive` reports it
                    self.connection.send(messages)
