"""HTTP to one server. It is built on `http.client`, which follows no redirect and knows no proxy or stored login."""

import json
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection

from handrail.client.address import Address
from handrail.core.errors import BatchError
from handrail.core.version import VERSION
from handrail.reports.section import shorten

MAX_RESPONSE_BYTES = 64_000_000
TIMEOUT, NO_CONNECTION, BAD_RESPONSE = "timeout", "connection", "bad response"


class RequestError(Exception):
    """A request got no whole reply. `kind` is one of the three above, or a status such as "HTTP 429"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(f"{kind}: {message}")
        self.kind, self.message = kind, message


class Connections:
    """Sends requests to one address from any number of threads, each over a connection of its own."""

    def __init__(self, address: Address, key: str | None, shown_error: int = 300) -> None:
        """A server's error is cut to `shown_error` characters."""
        if key and not (key.isascii() and key.isprintable()):
            raise BatchError("The key has a line break, or another character that a header cannot hold.")
        self._address, self._key, self._shown_error = address, key, shown_error
        self._headers = {"user-agent": f"handrail/{VERSION}", "content-type": "application/json", "connection": "close"}
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}
        self._tls = ssl.create_default_context() if address.scheme == "https" else None
        self._lock, self._open, self._is_closed = threading.Lock(), set[socket.socket](), False

    @contextmanager
    def request(self, route: str, body: bytes | None, deadline: float) -> Iterator[Iterator[bytes]]:
        """Post a body, or get the route if there is none, and yield the response's bytes in pieces as they arrive.

        Raise RequestError unless the status is 200 and the pieces come by `deadline`, a time of `perf_counter`.
        """
        try:
            with self._connected(deadline) as link:
                sock = link.sock
                link.request("GET" if body is None else "POST", self._address.target(route), body, self._headers)
                sock.settimeout(_time_left(deadline))
                with link.getresponse() as response:
                    pieces = _pieces(response, sock, deadline)
                    if response.status != 200:
                        raise RequestError(f"HTTP {response.status}", self._refusal(response.status, pieces))
                    yield pieces
        except TimeoutError:
            raise RequestError(TIMEOUT, "The reply was not complete in time.") from None
        except OSError as error:
            raise RequestError(NO_CONNECTION, f"{error.strerror or error}.") from None
        except HTTPException as error:
            raise RequestError(BAD_RESPONSE, f"It is cut short, or is not HTTP ({type(error).__name__}).") from None

    def error_message(self, body: object) -> str:
        """Return the message in a server's error, shortened, and without the key, which some servers quote."""
        match body:
            case {"error": {"message": found}} | {"error": found} | {"message": found} | {"detail": found}:
                body = found
        text = " ".join(str(body).split())
        return shorten(text.replace(self._key, "[key]") if self._key else text, self._shown_error)

    def close(self) -> None:
        """End the requests that are under way, and any later one, with a RequestError."""
        with self._lock:
            self._is_closed = True
            for sock in self._open:
                with suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)  # a TLS socket's own would break its reader

    @contextmanager
    def _connected(self, deadline: float) -> Iterator[HTTPConnection]:
        host, port, timeout = self._address.host, self._address.port, _time_left(deadline)
        link = HTTPConnection(host, port, timeout)
        if self._tls:
            link = HTTPSConnection(host, port, timeout=timeout, context=self._tls)
        with closing(link):
            link.connect()
            with self._lock:
                if self._is_closed:
                    raise RequestError(NO_CONNECTION, "The client is closed.")
                self._open.add(sock := link.sock)
            try:
                yield link
            finally:
                with self._lock:
                    self._open.remove(sock)

    def _refusal(self, status: int, pieces: Iterator[bytes]) -> str:
        if 300 <= status < 400:
            return "It redirects, and no redirect is followed. Give the address that it leads to, if you trust that."
        body: object = b"".join(pieces).decode(errors="replace")
        with suppress(ValueError, RecursionError):
            body = json.loads(str(body))
        return self.error_message(body)


def _pieces(response: HTTPResponse, sock: socket.socket, deadline: float) -> Iterator[bytes]:
    size = 0
    while not response.isclosed():
        sock.settimeout(_time_left(deadline))  # a socket's timeout starts again with each read
        if not (piece := response.read1(1 << 16)):
            return
        if (size := size + len(piece)) > MAX_RESPONSE_BYTES:
            raise RequestError(BAD_RESPONSE, f"It is over the limit of {MAX_RESPONSE_BYTES:,} bytes.")
        yield piece


def _time_left(deadline: float) -> float:
    if (left := deadline - time.perf_counter()) <= 0:
        raise TimeoutError
    return left
