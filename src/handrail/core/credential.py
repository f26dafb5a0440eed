"""Who is calling. The server sets this around each request, so every `Request` made for it knows its caller."""

from contextvars import ContextVar

# A digest of the key that the caller sent. It is empty only outside a server.
CREDENTIAL: ContextVar[str] = ContextVar("credential", default="")
