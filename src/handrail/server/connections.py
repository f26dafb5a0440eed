"""Connections on which no request is running: how long they may wait, and which one goes when there are too many."""

import asyncio
import errno
import logging
import math
import sys
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from handrail.server.gateway import Gateway

MAX_OPEN_FILES = 65_536
# Kept from connections: for the model's files, a grammar's trial, and sockets that are accepted and not yet counted.
_RESERVED_FILES = 256
_SECONDS_BETWEEN_WARNINGS = 60

logger = logging.getLogger(__name__)


def raise_open_files_limit() -> int:
    """Returns how many connections the limit then has room for. The usual 1,024 is less than the queue holds."""
    files = MAX_OPEN_FILES
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < files:  # no limit reads as -1
            files = soft
            with suppress(ValueError, OSError):
                wanted = hard if 0 <= hard < MAX_OPEN_FILES else MAX_OPEN_FILES
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                files = wanted
    return max(files - _RESERVED_FILES, files // 2)


class Connections:
    """uvicorn times a connection only from the end of a reply to the next byte, and accepts until descriptors run out.

    Here one has `client_timeout` to finish a request's headers, from when it opens or from the end of its last reply.
    """

    def __init__(self, gateway: Gateway, capacity: int) -> None:
        self._gateway = gateway
        self._capacity = capacity
        self._timers: dict[Any, asyncio.TimerHandle] = {}  # oldest first; a request may have begun since
        self._warned = -math.inf

    def protocol(self) -> type[asyncio.Protocol]:
        """For uvicorn's `http` option."""
        owner = self

        class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
            def connection_made(self, transport: asyncio.Transport) -> None:
                super().connection_made(transport)
                owner._start_timer(self)
                if len(self.connections) > owner._capacity:
                    owner._make_room()

            def on_response_complete(self) -> None:
                super().on_response_complete()
                if self in self.connections:
                    owner._start_timer(self)

            def connection_lost(self, error: Exception | None) -> None:
                owner._stop_timer(self)
                super().connection_lost(error)

            def timeout_keep_alive_handler(self) -> None:
                """Our timer stands in for this one."""

        return Protocol

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """If something else has used up the descriptors, asyncio logs a traceback for each `accept` that it tries."""
        if getattr(context.get("exception"), "errno", None) in (errno.EMFILE, errno.ENFILE):
            self._make_room()
        else:
            loop.default_exception_handler(context)

    def _start_timer(self, connection: Any) -> None:
        self._stop_timer(connection)
        seconds, unsent = self._gateway.settings.client_timeout, connection.transport.get_write_buffer_size()
        self._timers[connection] = asyncio.get_running_loop().call_later(seconds, self._expire, connection, unsent)

    def _stop_timer(self, connection: Any) -> None:
        if timer := self._timers.pop(connection, None):
            timer.cancel()

    def _expire(self, connection: Any, unsent: int) -> None:
        if connection.transport.get_write_buffer_size() < unsent:  # the caller is still reading its reply
            self._start_timer(connection)
        else:
            self._close_if_idle(connection)

    def _close_if_idle(self, connection: Any) -> bool:
        self._stop_timer(connection)
        if idle := connection.cycle is None or connection.cycle.response_complete:
            connection.transport.abort()  # `close` would wait for a caller who never reads
        return bool(idle)

    def _make_room(self) -> None:
        """Closes the connection that has waited longest. If all the others are busy, that is the newest."""
        while self._timers and not self._close_if_idle(next(iter(self._timers))):
            pass
        if time.monotonic() - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            logger.warning("Open files are running out, so idle connections are closed early. Raise `ulimit -n`.")
