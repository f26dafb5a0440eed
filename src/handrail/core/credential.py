"""The caller's identity. The server sets `CREDENTIAL` for each HTTP request, and every new `Request` reads it."""

from contextvars import ContextVar

# A digest of the key that the caller sent. It is empty only outside a server.
CREDENTIAL: ContextVar[str] = ContextVar("credential", default="")
