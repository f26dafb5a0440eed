"""A process of our own: open the port, load the model, keep connections in check, serve until a signal, drain."""

import asyncio
import ctypes
import errno
import ipaddress
import logging
import math
import os
import platform
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from handrail.core.errors import EngineError, SettingsError
from handrail.core.settings import Settings
from handrail.server.app import create_app
from handrail.server.hosts import check_key, choose_port
from handrail.server.state import ServerState

if TYPE_CHECKING:
    from handrail.service.interface import Service

KEEP_ALIVE_TIMEOUT = 75  # seconds: longer than the 60 for which load balancers commonly keep a connection
MAX_OPEN_FILES = 65_536
# Kept from connections: for the model's files, a grammar's trial, and sockets that are accepted and not yet counted.
_RESERVED_FILES = 256
_M_ARENA_MAX = -8  # an option of mallopt
_SECONDS_BETWEEN_WARNINGS = 60
_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 8  # few, so that connections are counted before they can use up the descriptors
_EXIT_SECONDS = 2  # after the drain's deadline, to tell the callers who are left

logger = logging.getLogger(__name__)


def serve(settings: Settings, load: Callable[[], "Service"], model: str = "") -> None:
    """Call on the main thread. Returns once drained, and the process must then end."""
    check_key(settings, os.environ)
    _share_malloc_arenas()
    state = ServerState(settings, model=model)
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    # While loading there is nothing to drain, and a download cannot be interrupted.
    _on_signal(lambda _: os._exit(0))
    with ExitStack() as last, listen(settings.host, choose_port(settings, os.environ)) as listener:
        address = url_of(listener)
        logger.info("Listening on %s. Loading the model.", address)
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("No API key is set, so whoever reaches this port can use the model. See HANDRAIL_API_KEY.")
        with running(create_app(state, os.environ), state, listener) as thread:
            service = load()
            last.callback(service.close)
            _on_signal(signals.put)
            state.open(service)
            logger.info("Ready. OpenAI's base URL is %s/v1, and the playground is at %s/playground", address, address)
            while not _signalled(signals):
                if not thread.is_alive():
                    raise EngineError("The HTTP server stopped. The log above says why.")
            if sys.platform != "win32":  # a terminal that closes sends it twice
                signal.signal(signal.SIGHUP, signal.SIG_IGN)
            _on_signal(lambda number: os._exit(128 + number))
            logger.info("Stopping, with %d requests to finish. A second signal stops at once.", state.in_flight)
            _exit_after(state.settings.drain_timeout + _EXIT_SECONDS)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit it. asyncio would not set it on this socket's, and each token could then wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def running(app: ASGIApp, state: ServerState, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve from another thread. Leaving the block drains."""
    connections = _Connections(state, _raise_open_files_limit())
    config = uvicorn.Config(
        app,
        http=connections.protocol(),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_ACCEPTS_AT_ONCE,
    )
    server = _Server(config, state, connections)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), name="handrail-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, state: ServerState, connections: "_Connections") -> None:
        super().__init__(config)
        self._state = state
        self._connections = connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._connections.on_loop_error)
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for the kernel's queue and for its accepts at once

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own cut-off is silent to the caller, so ours comes first.
        self.config.timeout_graceful_shutdown = int(self._state.settings.drain_timeout) + _EXIT_SECONDS
        self._state.drain()
        await super().shutdown(sockets)


class _Connections:
    """uvicorn times a connection only from the end of a reply to the next byte, and accepts until descriptors run out.

    Here one has `client_timeout` to finish a request's headers, from when it opens or begins a later request. Between
    requests it may idle for KEEP_ALIVE_TIMEOUT, if that is longer.
    """

    def __init__(self, state: ServerState, capacity: int) -> None:
        self._state = state
        self._capacity = capacity
        self._timers: dict[Any, asyncio.TimerHandle] = {}  # oldest first; a request may have begun since
        self._warned = -math.inf

    def protocol(self) -> type[asyncio.Protocol]:
        """For uvicorn's `http` option."""
        owner = self

        class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
            between_requests = False  # when its timer was started

            @property
            def has_partial_headers(self) -> bool:
                if hasattr(self, "conn"):  # h11 keeps what it cannot parse yet
                    return bool(self.conn.trailing_data[0])
                return self.scope is not self.cycle.scope  # httptools makes a scope at a request's first byte

            def connection_made(self, transport: asyncio.Transport) -> None:
                super().connection_made(transport)
                owner._start_timer(self)
                if len(self.connections) > owner._capacity:
                    owner._make_room()

            def data_received(self, data: bytes) -> None:
                super().data_received(data)
                if self.between_requests and self.has_partial_headers:
                    owner._start_timer(self)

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
        seconds, unsent = self._state.settings.client_timeout, connection.transport.get_write_buffer_size()
        connection.between_requests = connection.cycle is not None and not unsent and not connection.has_partial_headers
        if connection.between_requests:
            seconds = max(seconds, KEEP_ALIVE_TIMEOUT)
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


def _raise_open_files_limit() -> int:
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


def _share_malloc_arenas() -> None:
    """glibc gives threads arenas of their own, each of which comes to keep the most that any request needed."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def _exit_after(seconds: float) -> None:
    """A step of the model, or one call of a tokenizer, cannot be interrupted, and a tidy exit would wait for it."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()


def _on_signal(act: Callable[[int], object]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as `nohup` leaves it
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda received, _: act(received))


def _signalled(signals: "queue.SimpleQueue[int]") -> bool:
    with suppress(queue.Empty):
        return bool(signals.get(timeout=0.5))
    return False
