"""The middleware around each endpoint, which sets up the context, formats errors, checks the key and admits requests.

Each route carries this middleware itself, and the app does not, so that it still applies when the routes are mounted in
a host's app.
"""

import asyncio
from dataclasses import dataclass
from typing import Literal

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.core.credential import CREDENTIAL, REQUEST_ID
from handrail.protocols.base import ErrorFormat
from handrail.server.auth import credential
from handrail.server.body import parse_json, read_body
from handrail.server.capture import capture_replies, honour_query
from handrail.server.context import SCOPE_KEY, RequestContext, get_context, request_id
from handrail.server.errors import RouteOffError, UnauthorizedError
from handrail.server.report import report_request
from handrail.server.responses import JSONResponse
from handrail.server.shadow import queue_shadow
from handrail.server.state import LARGE_BODY, ServerState
from handrail.service.routing import VERSION_CHOICE

Access = Literal["public", "caller", "admin"]
VERSION_HEADER = "x-model-fingerprint"


def route_middleware(
    state: ServerState, path: str, errors: ErrorFormat, *, access: Access, has_body: bool
) -> list[Middleware]:
    """Return the middleware for one route, outermost first."""
    middleware = [
        Middleware(ContextMiddleware, state=state, errors=errors, route=path, has_body=has_body),
        # These handlers replace a host's exception handlers, also for errors that the endpoint raises.
        Middleware(ExceptionMiddleware, handlers={Exception: _handle_error, HTTPException: _handle_error}),
    ]
    if access != "public":
        middleware.append(Middleware(AuthenticationMiddleware, admin=access == "admin"))
    if has_body:
        middleware.append(Middleware(AdmissionMiddleware, admin=access == "admin"))
    return middleware


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    context = get_context(request)
    info = context.fail(error)
    return JSONResponse(context.errors.to_response(info), info.status, info.headers)


@dataclass(frozen=True, slots=True)
class ContextMiddleware:
    """Middleware that creates the request's context and tracks the response as it is sent.

    Afterwards it logs and counts the request, if the route takes a body or the request was refused. Only
    then does it capture the replies and queue a shadow, so that neither keeps the caller waiting.
    """

    app: ASGIApp
    state: ServerState
    errors: ErrorFormat
    route: str
    has_body: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope[SCOPE_KEY] = RequestContext(self.state, request_id(Headers(scope=scope)), self.errors)
        gone = False

        async def send_in_time(message: Message) -> None:
            """Send a message, and treat the caller as gone if that takes longer than `client_timeout`.

            Sending waits only while the connection's buffers are full, which means that the caller is not reading.
            """
            nonlocal gone
            if gone:
                return
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(dict.fromkeys(context.errors.id_headers, context.id))
                if versions := context.choice.identities:
                    headers[VERSION_HEADER] = ", ".join(version.fingerprint for version in versions)
                context.status, context.streaming = message["status"], "content-length" not in headers
            elif not message.get("more_body"):
                context.streaming = False
            try:
                async with asyncio.timeout(self.state.settings.client_timeout):
                    await send(message)
            except OSError:  # covers TimeoutError, and what newer ASGI servers raise on a closed connection
                gone = True
                context.fail(ClientDisconnect())
                context.abort(ClientDisconnect())

        token, choice_token = REQUEST_ID.set(context.id), VERSION_CHOICE.set(context.choice)
        try:
            await self.app(scope, receive, send_in_time)
        finally:
            REQUEST_ID.reset(token)
            VERSION_CHOICE.reset(choice_token)
            context.choice.release()
            del scope[SCOPE_KEY]  # an idle connection keeps its last scope, and would keep the body and the outputs
        if self.has_body:
            self.state.metrics.count_request(context.error.error_type if context.error else None, context.elapsed)
        # Health probes and metrics scrapes would flood the log. Their 503s are skipped too, as the log has the cause.
        if self.has_body or (context.error and context.error.status != 503):
            report_request(context, scope["method"], self.route)
        if context.generates and not context.error:
            honour_query(context, scope["query_string"])
            capture_replies(context, self.route)
            queue_shadow(context, self.route, scope["query_string"])


@dataclass(frozen=True, slots=True)
class AuthenticationMiddleware:
    """Middleware that refuses a request without the right key, and sets `CREDENTIAL` to identify the caller."""

    app: ASGIApp
    admin: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        settings = get_context(request).state.settings
        if self.admin and settings.admin_key is None:
            raise RouteOffError("This route is off. The operator turns it on with admin_key.")
        keys = [settings.admin_key] if self.admin and settings.admin_key else settings.api_key
        if (caller := credential(request.headers, keys)) is None:
            which = "admin" if self.admin else "API"
            raise UnauthorizedError(
                f"The {which} key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            )
        get_context(request).credential, token = caller, CREDENTIAL.set(caller)
        try:
            await self.app(scope, receive, send)
        finally:
            CREDENTIAL.reset(token)


@dataclass(frozen=True, slots=True)
class AdmissionMiddleware:
    """Middleware that reads the body, and admits the request if the server has room.

    It ends the request early at its deadline, when the caller disconnects, or when the server shuts down.
    """

    app: ASGIApp
    admin: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        context = get_context(request)
        try:
            async with context.deadline():
                body = await read_body(request, context.state.settings)
                with context.state.admit(context.abort, len(body), self.admin), context.cleanup:
                    context.cleanup.callback(asyncio.create_task(_watch_disconnect(receive, context)).cancel)
                    await _parse_body(body, context)
                    await self.app(scope, receive, send)
        except Exception as error:
            if context.status is None:
                raise
            info = context.fail(error)  # the status has been sent, so only an event can report the error
            if context.streaming:
                await send({"type": "http.response.body", "body": context.errors.to_event(info)})


async def _parse_body(body: bytes, context: RequestContext) -> None:
    context.raw_body, context.body_size = body, len(body)
    if len(body) > LARGE_BODY:
        context.body = await context.run_in_thread(lambda: parse_json(body))
    else:
        context.body = parse_json(body)


async def _watch_disconnect(receive: Receive, context: RequestContext) -> None:
    """Wait for the caller to disconnect, and then abort the request.

    Polling with `Request.is_disconnected` would not do, as a poll sees nothing through a host's BaseHTTPMiddleware.
    """
    while (await receive())["type"] != "http.disconnect":
        await asyncio.sleep(0)
    if context.status is None or context.streaming:  # a finished response is reported as a disconnect too
        context.abort(ClientDisconnect())
