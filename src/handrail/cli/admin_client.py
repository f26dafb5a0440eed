"""Sends one request to a server's admin routes.

It uses `http.client`, which knows no proxies and follows no redirect, so the key goes only to the address given.
"""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from handrail.core.errors import HandrailError, InputError
from handrail.core.json_values import Json
from handrail.core.settings import ENV_PREFIX
from handrail.core.terminal import printable

_CONNECT_SECONDS = 10
_REPLY_SECONDS = 900  # a load may download an adapter, which the server gives up on at its `request_timeout`
_MAX_REPLY_BYTES = 16_000_000


def call_admin(url: str, key: str, route: str, body: Json | None = None) -> Json:
    """Post `body` to a route, or get the route if there is no body. Return the reply, or raise HandrailError."""
    if not (key := key.strip()):
        raise InputError("--admin-key", f"is missing. Set {ENV_PREFIX}ADMIN_KEY to the key that the server has.")
    if not key.isprintable():
        raise InputError("--admin-key", "has a line break or another control character. Remove it.")
    connection, prefix = _connection(url)
    headers = {"authorization": f"Bearer {key}".encode(), "content-type": b"application/json"}
    with closing(connection):
        try:
            connection.connect()
        except OSError as error:
            raise HandrailError(f"{url} cannot be reached: {error.strerror or error}. Is the server running?") from None
        try:
            connection.sock.settimeout(_REPLY_SECONDS)
            connection.request("POST" if body else "GET", prefix + route, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            data = response.read(_MAX_REPLY_BYTES)
        except (OSError, HTTPException) as error:
            problem = f"{url} gave no whole reply ({type(error).__name__})."
            raise HandrailError(f"{problem} `handrail versions` shows whether anything has changed.") from None
    if 300 <= response.status < 400:
        raise HandrailError(f"{url} answered with a redirect, which is not followed. Give the server's own address.")
    with suppress(ValueError, LookupError, TypeError):
        reply: Json = json.loads(data)
        if response.status != 200:
            raise HandrailError(printable(str(reply["error"]["message"])))
        if reply["object"] in ("list", "model"):
            return reply
    raise HandrailError(f"{url} answered with status {response.status}, and not as Handrail does. Check the address.")


def _connection(url: str) -> tuple[HTTPConnection, str]:
    """Return a connection that is not open yet, and the path under which the server's routes lie."""
    with suppress(ValueError, HTTPException):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and not (parts.query or "@" in parts.netloc):
            parts.hostname.encode("idna")  # fails for a path such as ./v2, given in the place of the address
            kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            connection = kind(parts.hostname, parts.port or kind.default_port, timeout=_CONNECT_SECONDS)
            return connection, parts.path.rstrip("/").removesuffix("/v1")
    raise InputError("URL", "should be the server's address, such as localhost:8080 or https://models.example.")
