"""Implements `extend_host`: Handrail's routes go before the host's own, which still answer every other request."""

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import generate_latest
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.core.errors import ClosedError
from handrail.protocols import tgi
from handrail.server.app import cors_middleware, create_routes
from handrail.server.auth import credential
from handrail.server.logs import configure_logs
from handrail.server.metrics import MEDIA_TYPE
from handrail.server.middleware import route_middleware
from handrail.server.state import ServerState

if TYPE_CHECKING:
    from handrail.service.interface import Service


def mount(app: Any, service: "Service", is_toolkit: bool) -> None:
    """Add Handrail's routes to a host's app. Only the last step changes the app, so a failure leaves it as it was."""
    state = ServerState.from_service(service)
    # hf-serve counts a request as in progress only until its reply begins, which for a stream is at once.
    gauge = getattr(sys.modules.get("hf_serve.middleware.prometheus"), "REQUEST_IN_PROGRESS", None)

    async def metrics(_: Request) -> Response:
        theirs = _toolkit_gauges(state) if is_toolkit else generate_latest()
        # The host reads this route without the API key. So if a key is set, the route shows only the host's metrics.
        ours = b"" if state.settings.api_key else state.metrics.render(service, state.capture)
        return Response(theirs + ours, media_type=MEDIA_TYPE)

    added: list[BaseRoute] = [Route("/metrics", metrics)]
    cors = cors_middleware(state.settings)  # added to each route, as a started app takes no more middleware
    for route in create_routes(state, os.environ):
        methods = list(route.methods or ())
        if _is_health(route):
            added.append(_WhenDown(route, service))
        elif route.path not in ("/metrics", "/ping", "/invocations"):
            endpoint = _Counted(route.app, gauge) if gauge is not None and "POST" in methods else route.app
            added.append(Route(route.path, endpoint, methods=methods, middleware=cors))
            if cors:
                added.append(Route(route.path, Response(status_code=204), methods=["OPTIONS"], middleware=cors))
    if state.settings.api_key:
        added.append(_KeyGuard(state))
    if state.settings.log_format == "json":  # otherwise the host's logging formats our lines
        configure_logs("json", service.info.name)
    app.router.routes[:0] = added


def mount_health(app: Any, service: "Service") -> None:
    """Add only the routes that make the host's health checks fail while the service is down."""
    state = ServerState(service.settings, service.info.name)
    state.loaded = service  # it is not opened, as these routes neither capture nor change versions
    routes = create_routes(state, os.environ)
    app.router.routes[:0] = [_WhenDown(route, service) for route in routes if _is_health(route)]


def _is_health(route: Route) -> bool:
    return "GET" in (route.methods or ()) and route.path in ("/", "/health", os.environ.get("AIP_HEALTH_ROUTE"))


def _toolkit_gauges(state: ServerState) -> bytes:
    """Return the toolkit's two gauges of load, computed from the engine's queue.

    The toolkit computes them from its lock around each call, which Handrail's routes never take. Its autoscaler would
    therefore see no load.
    """
    now = state.service.engine_status().scheduler_stats
    waiting = max(now.waiting, state.in_flight - now.running)
    return f"inf_batch_current_size {now.running}\ninf_queue_size {waiting}\n".encode()


class _WhenDown(Route):
    """A health route that matches only while the service is down.

    At other times the host's own route answers. That route would go on reporting health with a dead engine or hung
    hooks.
    """

    def __init__(self, route: Route, service: "Service") -> None:
        super().__init__(route.path, route.app, methods=["GET"])
        self._service = service

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        try:
            self._service.check_health()
        except ClosedError:
            return super().matches(scope)
        return Match.NONE, {}


class _KeyGuard(Route):
    """A route that catches and refuses requests without the key, before a host's route can pass them to the handler."""

    def __init__(self, state: ServerState) -> None:
        middleware = route_middleware(state, "unknown", tgi.ERRORS, access="caller", has_body=False)
        super().__init__("/{path:path}", Response(), methods=["POST", "PUT", "PATCH"], middleware=middleware)
        self._state = state

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match is Match.FULL and credential(Headers(scope=scope), self._state.settings.api_key) is None:
            return match, child_scope
        return Match.NONE, {}


@dataclass(frozen=True, slots=True)
class _Counted:
    """An ASGI wrapper that counts a reply in the host's gauge of requests in progress until the reply ends."""

    app: ASGIApp
    gauge: Any

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gauge = self.gauge.labels(method="POST", path=scope["path"])
        begun = False

        async def counting(message: Message) -> None:
            nonlocal begun
            if not begun:
                begun = True
                gauge.inc()
            await send(message)

        try:
            await self.app(scope, receive, counting)
        finally:
            gauge.dec(begun)
