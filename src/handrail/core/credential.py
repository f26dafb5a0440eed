"""The caller's identity and its request's id, which the server sets for each HTTP request."""

from contextvars import ContextVar

# A digest of the key that the caller sent, which every new `Request` reads. It is empty only outside a server.
CREDENTIAL: ContextVar[str] = ContextVar("credential", default="")
# The id under which the request is logged, which hooks see. It is empty only outside a server.
REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")
