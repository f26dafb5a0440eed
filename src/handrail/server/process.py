"""A process of our own: open the port, load the model, serve until a signal, drain."""

import asyncio
import ipaddress
import logging
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from handrail.core.errors import EngineError, SettingsError
from handrail.core.settings import Settings
from handrail.server.app import create_app
from handrail.server.connections import Connections, raise_open_files_limit
from handrail.server.gateway import Gateway
from handrail.server.hosts import choose_port

if TYPE_CHECKING:
    from handrail.service import Service

_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 8  # few, so that connections are counted before they can use up the descriptors
_EXIT_SECONDS = 2  # after the drain's deadline, to tell the callers who are left

logger = logging.getLogger(__name__)


def serve(settings: Settings, load: Callable[[], "Service"]) -> None:
    """Call on the main thread. Returns once drained, and the process must then end."""
    gateway = Gateway(settings)
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    # While loading there is nothing to drain, and a download cannot be interrupted.
    _on_signal(lambda _: os._exit(0))
    with ExitStack() as last, listen(settings.host, choose_port(settings, os.environ)) as listener:
        address = url_of(listener)
        logger.info("Listening on %s. Loading the model.", address)
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("No API key is set, so whoever reaches this port can use the model. See HANDRAIL_API_KEY.")
        with running(create_app(gateway, os.environ), gateway, listener) as thread:
            service = load()
            last.callback(service.close)
            _on_signal(signals.put)
            gateway.open(service)
            logger.info("Ready. OpenAI's base URL is %s/v1, and the playground is at %s/playground", address, address)
            while not _signalled(signals):
                if not thread.is_alive():
                    raise EngineError("The HTTP server stopped. The log above says why.")
            _on_signal(lambda number: os._exit(128 + number))
            logger.info("Stopping, with %d requests to finish. A second signal stops at once.", gateway.in_flight)
            _exit_after(gateway.settings.drain_timeout + _EXIT_SECONDS)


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
def running(app: ASGIApp, gateway: Gateway, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve from another thread. Leaving the block drains."""
    connections = Connections(gateway, raise_open_files_limit())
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
    server = _Server(config, gateway, connections)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), name="handrail-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, gateway: Gateway, connections: Connections) -> None:
        super().__init__(config)
        self._gateway = gateway
        self._connections = connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._connections.on_loop_error)
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for the kernel's queue and for its accepts at once

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own cut-off is silent to the caller, so ours comes first.
        self.config.timeout_graceful_shutdown = int(self._gateway.settings.drain_timeout) + _EXIT_SECONDS
        self._gateway.drain()
        await super().shutdown(sockets)


def _exit_after(seconds: float) -> None:
    """A step of the model, or one call of a tokenizer, cannot be interrupted, and a tidy exit would wait for it."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()


def _on_signal(act: Callable[[int], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: act(received))


def _signalled(signals: "queue.SimpleQueue[int]") -> bool:
    with suppress(queue.Empty):
        return bool(signals.get(timeout=0.5))
    return False
