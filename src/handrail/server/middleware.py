"""All that surrounds an endpoint: the request's id and log line, errors, the key, the deadline and disconnects.

It is each route's middleware, not the app's, so that it comes along when the routes are mounted in a host's app.
"""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from starlette import responses
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.core.credential import CREDENTIAL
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
from handrail.core.identity import Identity
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.protocols.base import ErrorFormat, ErrorInfo, encode_json
from handrail.server.auth import credential
from handrail.server.body import BadJsonError, SlowBodyError, TooLargeError, parse_json, read_body
from handrail.server.logs import log_request, safe_field
from handrail.server.state import LARGE_BODY, ServerState

T = TypeVar("T")
Access = Literal["public", "caller", "admin"]

logger = logging.getLogger(__name__)


class UnauthorizedError(HandrailError):
    """The key is missing or wrong."""


class RouteOffError(HandrailError):
    """The route is closed: it takes the admin key and none is set, or it would skip the handler's `__call__`."""


class DeadlineError(EngineError):
    """The request took longer than `request_timeout`."""


# The first match wins.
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
    HookError: ErrorInfo(500, "internal"),
    EngineError: ErrorInfo(424, "generation"),
}
# By error type. Any other is a refusal, and a warning.
_LEVELS = {"cancelled": logging.INFO, "generation": logging.ERROR, "internal": logging.ERROR}
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_CONTEXT = "handrail.context"  # its key in the ASGI scope


class JSONResponse(responses.JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode_json(content)


class RequestContext:
    """What the middleware and the endpoint know of one HTTP request."""

    def __init__(self, state: ServerState, id: str, errors: ErrorFormat) -> None:
        self.state = state
        self.id = id
        self.errors = errors  # on a route that takes several protocols, the endpoint changes it
        self.body: Json = {}
        self.body_size = 0
        self.cleanup = ExitStack()  # unwound when the request ends, however it does
        self.status: int | None = None  # set once the response has begun
        self.streaming = False  # a stream has begun and not ended
        self.num_submitted = 0  # replies that the engine was asked for
        self.identity: Identity | None = None  # of the model that they were asked of
        self.outputs: list[RequestOutput] = []  # those that have finished
        self.error: ErrorInfo | None = None
        self._arrival = time.perf_counter()
        self._timeout: asyncio.Timeout | None = None
        self._abort_reason: Exception | None = None

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._arrival

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """For work that grows with the body."""
        return await self.state.run_in_thread("large" if self.body_size > LARGE_BODY else "small", work)

    def fail(self, error: Exception) -> ErrorInfo:
        """Record the error for the log and the metrics, and say what to tell the caller."""
        if known := next((info for kind, info in _ERRORS.items() if isinstance(error, kind)), None):
            status = self.errors.statuses.get(known.status, known.status)
            param = error.field if isinstance(error, InputError) else None
            self.error = replace(known, status=status, message=str(error), param=param)
        else:  # nobody foresaw it, so its text is the operator's to read
            logger.error("Request %s failed.", self.id, exc_info=error)
            message = f"The server failed with {type(error).__name__}. Its log has the rest."
            self.error = ErrorInfo(500, "internal", message=message)
        return self.error

    def report(self, method: str, route: str, path: str | None = None) -> None:
        """Log and count the request, once it has ended. An error's message may quote the caller, and is left out."""
        error, outputs = self.error, self.outputs
        status = error.status if error else self.status or 0
        fields: Json = {"id": self.id, "status": status}
        level, code = logging.INFO, ""
        reasons = [str(output.finish_reason) for output in outputs]
        if error:
            code = error.code or ("invalid_value" if error.param else error.error_type)
            fields |= {"error": error.error_type, "code": code}
            fields |= {"field": safe_field(error.param)} if error.param else {}
            level = _LEVELS.get(error.error_type, logging.WARNING)
            reasons += ["cancelled" if error.error_type == "cancelled" else "error"] * (
                self.num_submitted - len(outputs)
            )
        if outputs:
            fields |= {
                "prompt_tokens": sum(output.num_prompt_tokens for output in outputs),
                "cached_tokens": sum(output.num_cached_tokens for output in outputs),
                "generated_tokens": sum(len(output.tokens) for output in outputs),
                "queue_ms": round(min(output.timing.started for output in outputs) * 1000),
                "first_token_ms": round(min(output.timing.first_token for output in outputs) * 1000),
            }
        fields |= {"finish_reason": "/".join(sorted(set(reasons)))} if reasons else {}
        self.state.metrics.count_route(route, status, code, reasons, self.elapsed)
        model = self.state.model
        if self.identity:
            model, fields = self.identity.name, fields | {"digest": self.identity.digest[:12]}
            self.state.metrics.count_model(model, outputs)
        log_request(level, model, method, path or route, fields | {"total_ms": round(self.elapsed * 1000)})

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """`request_timeout` and `abort` both cancel the block where it waits, and raise their reason from it."""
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
        if self._timeout and not self._timeout.expired():
            self._abort_reason = reason
            self._timeout.reschedule(0)


def get_context(request: Request) -> RequestContext:
    context: RequestContext = request.scope[_CONTEXT]
    return context


def request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)


def route_middleware(
    state: ServerState, path: str, errors: ErrorFormat, *, access: Access, has_body: bool
) -> list[Middleware]:
    """Outermost first."""
    middleware = [
        Middleware(ContextMiddleware, state=state, errors=errors, route=path, has_body=has_body),
        # For the endpoint too, these take the place of a host's handlers.
        Middleware(ExceptionMiddleware, handlers={Exception: _handle_error, HTTPException: _handle_error}),
    ]
    if access != "public":
        middleware.append(Middleware(AuthenticationMiddleware, admin=access == "admin"))
    if has_body:
        middleware.append(Middleware(AdmissionMiddleware))
    return middleware


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    context = get_context(request)
    info = context.fail(error)
    return JSONResponse(context.errors.to_response(info), info.status, info.headers)


@dataclass(frozen=True, slots=True)
class ContextMiddleware:
    """Makes the context and follows the response. Counts and logs a request with a body, and any refusal."""

    app: ASGIApp
    state: ServerState
    errors: ErrorFormat
    route: str
    has_body: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope[_CONTEXT] = RequestContext(self.state, request_id(Headers(scope=scope)), self.errors)
        gone = False

        async def send_in_time(message: Message) -> None:
            """Sending waits only while the connection's buffers are full: while the caller does not read."""
            nonlocal gone
            if gone:
                return
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(dict.fromkeys(context.errors.id_headers, context.id))
                context.status, context.streaming = message["status"], "content-length" not in headers
            elif not message.get("more_body"):
                context.streaming = False
            try:
                async with asyncio.timeout(self.state.settings.client_timeout):
                    await send(message)
            except OSError:  # TimeoutError is one, and so is what newer ASGI servers raise on a closed connection
                gone = True
                context.fail(ClientDisconnect())
                context.abort(ClientDisconnect())

        try:
            await self.app(scope, receive, send_in_time)
        finally:
            del scope[_CONTEXT]  # an idle connection keeps its last scope, and would keep the body and the outputs
        if self.has_body:
            self.state.metrics.count_request(context.error.error_type if context.error else None, context.elapsed)
        # Probes and scrapes would drown the rest, and a server that is not ready has said so already.
        if self.has_body or (context.error and context.error.status != 503):
            context.report(scope["method"], self.route)


@dataclass(frozen=True, slots=True)
class AuthenticationMiddleware:
    app: ASGIApp
    admin: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        settings = get_context(request).state.settings
        if self.admin and settings.admin_key is None:
            raise RouteOffError("This route is off. The operator turns it on with admin_key and adapter_sources.")
        keys = [settings.admin_key] if self.admin and settings.admin_key else settings.api_key
        if (caller := credential(request.headers, keys)) is None:
            which = "admin" if self.admin else "API"
            raise UnauthorizedError(
                f"The {which} key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            )
        token = CREDENTIAL.set(caller)
        try:
            await self.app(scope, receive, send)
        finally:
            CREDENTIAL.reset(token)


@dataclass(frozen=True, slots=True)
class AdmissionMiddleware:
    """Reads the body and admits the request, then ends it early at its deadline, a disconnect or a shutdown."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        context = get_context(request)
        try:
            async with context.deadline():
                body = await read_body(request, context.state.settings)
                with context.state.admit(context.abort, len(body)), context.cleanup:
                    context.cleanup.callback(asyncio.create_task(_watch_disconnect(receive, context)).cancel)
                    await _parse_body(body, context)
                    await self.app(scope, receive, send)
        except Exception as error:
            if context.status is None:
                raise
            info = context.fail(error)  # too late for a status
            if context.streaming:
                await send({"type": "http.response.body", "body": context.errors.to_event(info)})


async def _parse_body(body: bytes, context: RequestContext) -> None:
    context.body_size = len(body)
    if len(body) > LARGE_BODY:
        context.body = await context.run_in_thread(lambda: parse_json(body))
    else:
        context.body = parse_json(body)


async def _watch_disconnect(receive: Receive, context: RequestContext) -> None:
    """Waits, where `Request.is_disconnected` polls: a poll sees nothing through a host's BaseHTTPMiddleware."""
    while (await receive())["type"] != "http.disconnect":
        await asyncio.sleep(0)
    if context.status is None or context.streaming:  # a finished response is reported as a disconnect too
        context.abort(ClientDisconnect())
