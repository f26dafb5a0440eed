"""The server's own errors, and the HTTP status that each kind of error gets."""

from collections.abc import Mapping

from starlette.requests import ClientDisconnect

from handrail.core.errors import (
    ClosedError,
    EngineError,
    HandrailError,
    HookError,
    InputError,
    LoadError,
    OverloadedError,
    PromptTooLongError,
    UnknownModelError,
)
from handrail.protocols.base import ErrorInfo
from handrail.server.body import BadJsonError, SlowBodyError, TooLargeError


class UnauthorizedError(HandrailError):
    """The key is missing or wrong."""


class RouteOffError(HandrailError):
    """The route is closed, because the setting that it needs is not set, or it would skip the handler's `__call__`."""


class NotSavedError(HandrailError):
    """A change to the versions has taken effect, and `versions_file` could not be written."""


class DeadlineError(EngineError):
    """The request took longer than `request_timeout`."""


# The first class that an error is an instance of decides, so subclasses come before their bases.
_ERRORS: Mapping[type[Exception], ErrorInfo] = {
    BadJsonError: ErrorInfo(400, "validation", "invalid_json"),
    UnauthorizedError: ErrorInfo(401, "unauthorized", "invalid_api_key", {"www-authenticate": "Bearer"}),
    RouteOffError: ErrorInfo(403, "unauthorized", "route_off"),
    SlowBodyError: ErrorInfo(408, "validation", headers={"connection": "close"}),
    TooLargeError: ErrorInfo(413, "validation", "request_too_large"),
    PromptTooLongError: ErrorInfo(422, "validation", "context_length_exceeded"),
    UnknownModelError: ErrorInfo(404, "validation", "model_not_found"),
    LoadError: ErrorInfo(422, "validation", "adapter_not_loaded"),
    InputError: ErrorInfo(422, "validation"),
    OverloadedError: ErrorInfo(429, "overloaded", "overloaded", {"retry-after": "1"}),
    ClientDisconnect: ErrorInfo(499, "cancelled"),
    ClosedError: ErrorInfo(503, "healthcheck", "unavailable", {"retry-after": "5"}),
    DeadlineError: ErrorInfo(504, "incomplete_generation", "timeout", {"x-should-retry": "false"}),
    NotSavedError: ErrorInfo(500, "internal", "not_saved", {"x-should-retry": "false"}),
    HookError: ErrorInfo(500, "internal"),
    EngineError: ErrorInfo(424, "generation"),
}


def find_error_info(error: Exception) -> ErrorInfo | None:
    """Return the status, code and headers for an error, or None if the error is of no expected kind."""
    return next((info for kind, info in _ERRORS.items() if isinstance(error, kind)), None)
