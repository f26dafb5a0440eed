"""The messages between a host and its worker process. Both run the same Handrail, so values travel as pickles."""

import pickle
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from handrail.core.rollout import Rollout, VersionSource
from handrail.engine.engine import EngineStatus

# The host's messages have a number. Each but `release` is answered by one `result` or `error` with that number.
# - `load` starts the service, and `call` runs one of its methods.
# - `prepare` and `prepare_scoring` make prepared requests, which the worker keeps.
# - `find_version` finds a version, which the worker keeps too.
# - `submit` runs prepared requests, and is also answered by their `output`s.
# - `release` cancels the numbered message if it is unfinished, and frees what the worker keeps for it.
HostKind = Literal["load", "call", "prepare", "prepare_scoring", "find_version", "submit", "release"]
Kind = HostKind | Literal["result", "error", "output", "status", "log"]
Message = tuple[Kind, int, bytes]


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker's changing state. The worker sends each change, so that a health check never waits for an answer."""

    engine: EngineStatus
    rollouts: list[Rollout[VersionSource]]


class Channel:
    """One end of the connection. `send` never blocks, and may be called from any thread or from a finalizer."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="handrail-channel", daemon=True)
        self._writer.start()

    def send(self, kind: Kind, call: int = 0, value: Any = None) -> None:
        """Queue a message. `value` is pickled separately, so that a value which cannot be read fails only its call."""
        self._outbox.put((kind, call, pickle.dumps(value)))

    def receive(self) -> list[Message]:
        """Wait for messages and return them. Return an empty list once the other side is gone."""
        try:
            messages: list[Message] = self.connection.recv()
        except (EOFError, OSError):
            return []
        return messages

    def close(self) -> None:
        self._outbox.put(None)

    def _write(self) -> None:
        """Send all the waiting messages together, so that a step's tokens take one write."""
        with self.connection:
            while True:
                messages = [self._outbox.get() for _ in range(max(1, self._outbox.qsize()))]
                if None in messages:
                    return
                with suppress(OSError):  # `receive` reports it
                    self.connection.send(messages)
