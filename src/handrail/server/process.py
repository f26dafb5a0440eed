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
from handrail.server.gateway import Gateway
from handrail.server.hosts import choose_port

if TYPE_CHECKING:
    from handrail.service import Service

# Longer than a load balancer's idle time, commonly 60 s: if we close first, it sends a request into a dead connection.
_IDLE_SECONDS = 75
_BACKLOG = 2048

logger = logging.getLogger(__name__)


def serve(settings: Settings, load: Callable[[], "Service"]) -> None:
    """Call on the main thread. Returns once drained."""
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
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    server = _Server(config, gateway)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), name="handrail-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, gateway: Gateway) -> None:
        super().__init__(config)
        self._gateway = gateway

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own cut-off is silent to the caller, so ours comes first.
        self.config.timeout_graceful_shutdown = int(self._gateway.settings.drain_timeout) + 2
        self._gateway.drain()
        await super().shutdown(sockets)


def _on_signal(act: Callable[[int], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: act(received))


def _signalled(signals: "queue.SimpleQueue[int]") -> bool:
    with suppress(queue.Empty):
        return bool(signals.get(timeout=0.5))
    return False
