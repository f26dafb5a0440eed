"""The address of a server, as a user writes it on a command line."""

import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from handrail.core.errors import BatchError

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-f:]+\]):[0-9]+([/#].*)?", re.IGNORECASE)
_ROUTE = re.compile(r"(/chat/completions|/completions|/models)\Z")
_VERSION = re.compile(r"/v[0-9]")
_PORTS = {"http": 80, "https": 443}
_KEPT = "%/:=&?~+!$,;'@()*[]"


def is_url(text: str) -> bool:
    """Return whether an argument names a server, and not a model. `localhost:8080` does, unless it is a folder."""
    return bool(_SCHEME.match(text) or (_HOST_AND_PORT.fullmatch(text) and not os.path.exists(text)))  # noqa: PTH110


@dataclass(frozen=True, slots=True)
class Address:
    name: str  # as the user wrote it, but without a query, which may hold a key
    scheme: str
    host: str
    port: int
    path: str  # what comes before each route, such as /v1
    query: str = field(repr=False)
    model: str | None  # the name after a #

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a server's root, its base URL for OpenAI's library, or the URL of one of its routes."""
        try:
            url = urlsplit(text if _SCHEME.match(text) else f"http://{text}")
            port, host = url.port, (url.hostname or "").encode("idna").decode()
        except ValueError:
            host = ""
        if not host or url.scheme not in _PORTS or port == 0 or re.search(r"[\x00-\x20\x7f]", host):
            raise BatchError("A server's address should look like http://localhost:8080 or https://host/v1.")
        if "@" in url.netloc:
            raise BatchError("A server's address cannot hold a login. Give its key with --api-key.")
        path, is_route = _ROUTE.subn("", url.path.rstrip("/"))
        path += "" if is_route or _VERSION.search(path) else "/v1"
        name = text.replace(f"?{url.query}", "", 1)
        return cls(name, url.scheme, host, port or _PORTS[url.scheme], path, url.query, unquote(url.fragment) or None)

    @property
    def origin(self) -> tuple[str, str, int]:
        return self.scheme, self.host, self.port

    def target(self, route: str) -> str:
        return quote(f"{self.path}{route}{self.query and '?'}{self.query}", safe=_KEPT)
