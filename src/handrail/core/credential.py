"""Who is calling. The server sets this around each request, so every `Request` made for it knows its caller."""

from contextvars import ContextVar

# A digest of the key that the caller sent. It is empty outside a server, and for a caller who sent none.
CREDENTIAL: ContextVar[str] = ContextVar("credential", default="")
