"""Runs the server as its own process: opens the port, loads the model, serves until a signal comes, and drains."""

import asyncio
import ctypes
import ipaddress
import logging
import os
import platform
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from handrail.core.errors import EngineError, SettingsError
from handrail.core.settings import Settings
from handrail.server.app import create_app
from handrail.server.connections import Connections, raise_open_files_limit
from handrail.server.hosts import check_key, choose_port
from handrail.server.state import ServerState

if TYPE_CHECKING:
    from handrail.service.interface import Service

KEEP_ALIVE_TIMEOUT = 75  # seconds: longer than the 60 for which load balancers commonly keep a connection
_NEVER = 10**9  # seconds
_M_ARENA_MAX = -8  # the option of glibc's `mallopt` that limits the number of arenas
_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 8  # kept low, so that new connections are counted before they use up the file descriptors
_EXIT_SECONDS = 2  # the time after `drain_timeout` in which the remaining callers are sent an error

logger = logging.getLogger(__name__)


def serve(settings: Settings, load: Callable[[], "Service"], model: str = "") -> None:
    """Serve the model that `load` returns until a signal comes, and return once the requests have drained.

    Call this on the main thread. The process must end afterwards, as a timer has been started that forces it to exit.
    """
    check_key(settings, os.environ)
    _share_malloc_arenas()
    state = ServerState(settings, model=model)
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    # A signal during loading exits at once, as there is nothing to drain and a download cannot be interrupted.
    _on_signal(lambda _: os._exit(0))
    with ExitStack() as last, listen(settings.host, choose_port(settings, os.environ)) as listener:
        address = url_of(listener)
        logger.info("Listening on %s. Loading the model.", address)
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("No API key is set, so whoever reaches this port can use the model. See HANDRAIL_API_KEY.")
        with running(create_app(state, os.environ), state, listener) as thread:
            service = load()
            last.callback(service.close)
            last.callback(state.close)
            _on_signal(signals.put)
            state.open(service)
            logger.info("Ready. OpenAI's base URL is %s/v1, and the playground is at %s/playground", address, address)
            while not _signalled(signals):
                if not thread.is_alive():
                    raise EngineError("The HTTP server stopped. The log above says why.")
            if sys.platform != "win32":  # a closing terminal sends SIGHUP twice, which must not cut the drain short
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
    # Accepted connections inherit TCP_NODELAY. asyncio would not set it for them, and each token could wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def running(app: ASGIApp, state: ServerState, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve `app` from another thread while the block runs. Leaving the block drains the requests in flight."""
    connections = Connections(state, raise_open_files_limit(), KEEP_ALIVE_TIMEOUT)
    config = uvicorn.Config(
        connections.wrap_app(app),
        http=connections.protocol_class(),
        timeout_keep_alive=_NEVER,  # `connections` times idle connections instead
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_ACCEPTS_AT_ONCE,
    )
    stop: Future[None] = Future()
    main = _serve_until_stopped(config, state, connections, listener, stop)
    thread = threading.Thread(target=asyncio.run, args=[main], name="handrail-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        stop.set_result(None)
        thread.join()


async def _serve_until_stopped(
    config: uvicorn.Config, state: ServerState, connections: Connections, listener: socket.socket, stop: Future[None]
) -> None:
    """Run uvicorn on `listener` until `stop` has a result, and then drain the requests in flight."""
    asyncio.get_running_loop().set_exception_handler(connections.on_loop_error)
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0)
    # asyncio uses `backlog` both for its accepts at once and for the kernel's queue, which has to be long again.
    listener.listen(_BACKLOG)
    await asyncio.wait([serving, asyncio.wrap_future(stop)], return_when=asyncio.FIRST_COMPLETED)
    # uvicorn's own cut-off tells callers nothing, so it comes after the drain has sent them an error.
    config.timeout_graceful_shutdown = int(state.settings.drain_timeout) + _EXIT_SECONDS
    state.drain()
    server.should_exit = True
    await serving


def _share_malloc_arenas() -> None:
    """Limit glibc to two malloc arenas, unless the environment sets a limit.

    By default threads get their own arenas, and each arena keeps as much memory as its largest request needed.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def _exit_after(seconds: float) -> None:
    """Force the process to exit after `seconds`.

    A step of the model or a call of a tokenizer cannot be interrupted, and a normal exit would wait for it.
    """
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()


def _on_signal(act: Callable[[int], object]) -> None:
    """Call `act` with the signal's number whenever a signal asks the process to stop."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under `nohup`, it stays ignored
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda received, _: act(received))


def _signalled(signals: "queue.SimpleQueue[int]") -> bool:
    """Wait up to half a second for a signal, and return whether one came."""
    with suppress(queue.Empty):
        return bool(signals.get(timeout=0.5))
    return False
