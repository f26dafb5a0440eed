"""The state of one HTTP request, which the middleware and the endpoint share."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from handrail.core import request as core
from handrail.core.errors import (
    InputError,
)
from handrail.core.identity import Identity
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.protocols.base import ErrorFormat, ErrorInfo
from handrail.server.errors import DeadlineError, find_error_info
from handrail.server.state import LARGE_BODY, ServerState
from handrail.service.routing import VersionChoice

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
SCOPE_KEY = "handrail.context"  # the key of the `RequestContext` in an ASGI scope

logger = logging.getLogger(__name__)


class RequestContext:
    """The state of one HTTP request, from its arrival until it is logged."""

    def __init__(self, state: ServerState, id: str, errors: ErrorFormat, is_shadow: bool = False) -> None:
        self.state = state
        self.id = id
        self.errors = errors  # the endpoint replaces this on a route that takes several protocols
        self.body: Json = {}
        self.body_size = 0
        self.choice = VersionChoice(is_shadow)
        self.generates = False  # whether the route makes replies, and does not only count tokens or change the server
        # These three are kept so that a candidate in shadow mode can repeat the request.
        self.endpoint: Endpoint | None = None
        self.raw_body = b""
        self.credential = ""
        self.is_shadow = is_shadow  # whether this is such a repeat, which has no caller
        self.is_captured = False
        self.requests: Sequence[core.Request] = ()  # as the caller sent them, before any hook
        self.custom_payload: Json | None = None  # if it is captured, a copy of what a handler's own `__call__` got
        self.custom_reply = b""
        self.cleanup = ExitStack()  # its callbacks run when the request ends, in success or failure
        self.status: int | None = None  # set once the response has begun
        self.streaming = False  # whether a stream has begun and not yet ended
        self.num_submitted = 0  # the number of replies that the engine was asked for
        self.identity: Identity | None = None  # the model or adapter that generates the replies
        self.outputs: list[RequestOutput] = []  # the replies that have finished
        self.error: ErrorInfo | None = None
        self._arrival = time.perf_counter()
        self._timeout: asyncio.Timeout | None = None
        self._abort_reason: Exception | None = None

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._arrival

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """Run work whose cost grows with the body, in the thread pool for bodies of this size."""
        return await self.state.run_in_thread("large" if self.body_size > LARGE_BODY else "small", work)

    def fail(self, error: Exception) -> ErrorInfo:
        """Record an error for the log and the metrics, and return what to tell the caller."""
        if known := find_error_info(error):
            status = self.errors.statuses.get(known.status, known.status)
            param = error.field if isinstance(error, InputError) else None
            self.error = replace(known, status=status, message=str(error), param=param)
        else:  # an unexpected error's text may be private, so it goes only to the log
            logger.error("Request %s failed.", self.id, exc_info=error)
            message = f"The server failed with {type(error).__name__}. Its log has the rest."
            self.error = ErrorInfo(500, "internal", message=message)
        return self.error

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Cancel the enclosed block when `request_timeout` passes or `abort` is called, and raise the reason."""
        seconds = self.state.settings.request_timeout
        self._timeout = timeout = asyncio.timeout(seconds)
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            late = f"The request took over {seconds:g} s (request_timeout). Ask for fewer tokens, or raise the setting."
            raise self._abort_reason or DeadlineError(late) from None
        finally:
            self._timeout = None

    def abort(self, reason: Exception) -> None:
        """End the request early, by making the block under `deadline` raise `reason`."""
        if self._timeout and not self._timeout.expired():
            self._abort_reason = reason
            self._timeout.reschedule(0)


def get_context(request: Request) -> RequestContext:
    context: RequestContext = request.scope[SCOPE_KEY]
    return context


def request_id(headers: Headers) -> str:
    """Return the caller's `x-request-id` if it is safe to log, and otherwise a new random id."""
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
