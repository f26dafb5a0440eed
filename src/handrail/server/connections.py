"""Closes connections that send no request, and keeps connections from using up the process's file descriptors.

uvicorn does neither: it times a connection only from the end of a reply to the next byte, and it accepts connections
until the descriptors run out. So each of its protocol objects is wrapped in an `asyncio.Protocol` that sees the
connection open and close, and the app is wrapped to see each request begin and end.
"""

import asyncio
import errno
import logging
import math
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from handrail.server.state import ServerState

MAX_OPEN_FILES = 65_536
# Descriptors left for the model's files, for trying out a grammar, and for sockets that are accepted but not counted.
_RESERVED_FILES = 256
_SECONDS_BETWEEN_WARNINGS = 60
_STATE_KEY = "handrail.connection"  # the key of a request's connection in the `state` of its ASGI scope

logger = logging.getLogger(__name__)


class Connections:
    """The open connections of one server, with a timer for each connection that has no request in progress.

    A caller has `client_timeout` seconds to finish a request's headers, counted from when it connects or begins a
    later request. Between requests it may stay idle for `keep_alive_timeout` seconds, if that is longer.
    """

    def __init__(self, state: ServerState, capacity: int, keep_alive_timeout: float) -> None:
        self._state = state
        self._capacity = capacity
        self._keep_alive_timeout = keep_alive_timeout
        self._open: set[_Connection] = set()
        self._timers: dict[_Connection, asyncio.TimerHandle] = {}  # the connection that has waited longest is first
        self._last_warning = -math.inf

    def protocol_class(self) -> type[asyncio.Protocol]:
        """Return the value for uvicorn's `http` option, which uvicorn calls to make each connection's protocol."""
        return cast(type[asyncio.Protocol], partial(_Connection, self))

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        """Return an app that runs `app`, and suspends a connection's timer while it has a request in progress."""

        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            connection: _Connection = scope["state"].pop(_STATE_KEY)
            connection.num_started += 1
            self._stop_timer(connection)
            try:
                await app(scope, receive, send)
            finally:
                connection.num_finished += 1
                # A pipelined request may start before the request ahead of it has returned.
                if connection in self._open and connection.num_finished == connection.num_started:
                    self.start_timer(connection)

        return tracked

    def add(self, connection: "_Connection") -> None:
        self._open.add(connection)
        self.start_timer(connection)
        if len(self._open) > self._capacity:
            self._make_room()

    def remove(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._stop_timer(connection)

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Close an idle connection if `accept` found no free descriptor, and leave any other error to asyncio.

        Something other than connections may use up the descriptors. asyncio would then log a traceback for each try.
        """
        if getattr(context.get("exception"), "errno", None) in (errno.EMFILE, errno.ENFILE):
            self._make_room()
        else:
            loop.default_exception_handler(context)

    def start_timer(self, connection: "_Connection") -> None:
        """Start or restart the timer that closes a connection with no request in progress."""
        self._stop_timer(connection)
        seconds, unsent = self._state.settings.client_timeout, connection.transport.get_write_buffer_size()
        connection.between_requests = connection.num_finished > 0 and not unsent and not connection.has_partial_headers
        if connection.between_requests:
            seconds = max(seconds, self._keep_alive_timeout)
        self._timers[connection] = asyncio.get_running_loop().call_later(seconds, self._expire, connection, unsent)

    def _stop_timer(self, connection: "_Connection") -> None:
        connection.between_requests = False
        if timer := self._timers.pop(connection, None):
            timer.cancel()

    def _expire(self, connection: "_Connection", unsent: int) -> None:
        if connection.transport.get_write_buffer_size() < unsent:  # the caller is still reading its reply
            self.start_timer(connection)
        else:
            self._close(connection)

    def _close(self, connection: "_Connection") -> None:
        self._stop_timer(connection)
        connection.transport.abort()  # `close` would wait for a caller who never reads

    def _make_room(self) -> None:
        """Close the connection that has been idle longest. If all the others are busy, that is the newest."""
        if self._timers:
            self._close(next(iter(self._timers)))
        if time.monotonic() - self._last_warning > _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = time.monotonic()
            logger.warning("Open files are running out, so idle connections are closed early. Raise `ulimit -n`.")


class _Connection(asyncio.Protocol):
    """One connection, which passes asyncio's events on to uvicorn's HTTP protocol and reports to `Connections`."""

    transport: asyncio.Transport

    def __init__(self, connections: Connections, app_state: dict[str, Any], **options: Any) -> None:
        self.num_started = self.num_finished = 0  # requests
        self.between_requests = False  # whether the running timer is the longer one, for an idle connection
        self._connections = connections
        options["app_state"] = app_state | {_STATE_KEY: self}  # uvicorn copies this into each request's scope
        self._http = AutoHTTPProtocol(**options)

    @property
    def has_partial_headers(self) -> bool:
        """Return whether the caller has begun a request and not finished its headers.

        Only the HTTP parser knows this, so it is the one place that reads uvicorn's internals. If they differ from
        what is expected here, the answer is false, and a stalled caller is cut off by the longer timer instead.
        """
        http: Any = self._http
        with suppress(AttributeError):
            if hasattr(http, "conn"):  # h11 keeps the bytes that it cannot parse yet
                return bool(http.conn.trailing_data[0])
            return "method" not in http.scope  # with httptools, a scope gets its method when the headers end
        return False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)
        if self.between_requests and self.has_partial_headers:
            self._connections.start_timer(self)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        self._http.connection_lost(None)  # given an error, uvicorn would leave its keep-alive timer running
        del self._http  # the two refer to each other, which would keep both until the next garbage collection


def raise_open_files_limit() -> int:
    """Raise the process's limit on open files if possible, and return how many connections it has room for.

    The usual limit of 1,024 is less than the number of requests that the queue holds.
    """
    files = MAX_OPEN_FILES
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < files:  # -1 means that there is no limit
            files = soft
            with suppress(ValueError, OSError):
                wanted = hard if 0 <= hard < MAX_OPEN_FILES else MAX_OPEN_FILES
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                files = wanted
    return max(files - _RESERVED_FILES, files // 2)
