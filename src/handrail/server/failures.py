"""One table from error to status, and each dialect's wording of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from handrail.core.errors import (
    ClosedError,
    EngineError,
    HandrailError,
    InputError,
    OverloadedError,
    PromptTooLongError,
)
from handrail.protocols.exchange import Json

Dialect = Literal["tgi", "openai"]


class BadJsonError(InputError):
    """The body cannot be read."""


class TooLargeError(InputError):
    """The body is over a limit."""


class SlowBodyError(InputError):
    """The caller stopped sending."""


class UnauthorizedError(HandrailError):
    """The key is missing or wrong."""


class NoRouteError(HandrailError):
    """Nothing is served at that path."""


class WrongMethodError(HandrailError):
    """The path is served, but not for that method."""


class DeadlineError(EngineError):
    """The request took longer than `request_timeout`."""


class GoneError(HandrailError):
    """The caller left or stopped reading, so there is nobody to tell."""


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    kind: str  # TGI's `error_type`, by which its clients pick an exception
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    message: str = ""
    param: str | None = None

    def body(self, dialect: Dialect) -> Json:
        if dialect == "tgi":
            return {"error": self.message, "error_type": self.kind}
        family = "server_error" if self.status >= 500 else _FAMILIES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": family, "param": self.param, "code": self.code}
        return {"error": error, "error_type": self.kind}  # the second key is for huggingface_hub


# The first match wins.
_FAILURES: Mapping[type[Exception], Failure] = {
    BadJsonError: Failure(400, "validation", "invalid_json"),
    UnauthorizedError: Failure(401, "unauthorized", "invalid_api_key", {"www-authenticate": "Bearer"}),
    NoRouteError: Failure(404, "not_found"),
    WrongMethodError: Failure(405, "method_not_allowed"),
    SlowBodyError: Failure(408, "validation", headers={"connection": "close"}),
    TooLargeError: Failure(413, "validation", "request_too_large"),
    PromptTooLongError: Failure(422, "validation", "context_length_exceeded"),
    InputError: Failure(422, "validation"),
    OverloadedError: Failure(429, "overloaded", "overloaded", {"retry-after": "1"}),
    GoneError: Failure(499, "cancelled"),
    ClosedError: Failure(503, "healthcheck", "unavailable", {"retry-after": "5"}),
    DeadlineError: Failure(504, "incomplete_generation", "timeout", {"x-should-retry": "false"}),
    EngineError: Failure(424, "generation"),
}
_OPENAI_STATUS = {422: 400, 424: 500}
_FAMILIES = {401: "authentication_error", 429: "rate_limit_error"}


def describe(error: Exception, dialect: Dialect) -> Failure:
    """An error that nobody foresaw is not quoted: its text is the operator's to read, in the log."""
    failure = next((failure for kind, failure in _FAILURES.items() if isinstance(error, kind)), None)
    if failure is None:
        return Failure(500, "internal", message=f"The server failed with {type(error).__name__}. Its log has the rest.")
    return replace(
        failure,
        status=_OPENAI_STATUS.get(failure.status, failure.status) if dialect == "openai" else failure.status,
        message=str(error),
        param=error.field if isinstance(error, InputError) else None,
    )
