"""Builds the Starlette app and its routes from the table of routes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from http import HTTPMethod

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route

from handrail.core.errors import suggest
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.protocols import anthropic, openai, tgi
from handrail.protocols.base import ErrorInfo
from handrail.server.context import RequestContext, get_context, request_id
from handrail.server.logs import safe_path
from handrail.server.middleware import route_middleware
from handrail.server.openapi import openapi_document
from handrail.server.report import report_request
from handrail.server.responses import JSONResponse
from handrail.server.routes import HEALTH, ROUTES, APIRoute, vertex_route
from handrail.server.state import ServerState


def create_app(state: ServerState, environment: Mapping[str, str] | None = None) -> Starlette:
    app = Starlette(
        routes=create_routes(state, environment),
        middleware=cors_middleware(state.settings),
        exception_handlers=dict.fromkeys((404, 405), partial(_no_route, state)),
    )
    app.router.redirect_slashes = False
    return app


def cors_middleware(settings: Settings) -> list[Middleware]:
    """Return the middleware that lets pages from `cors_origins` call the server, or none if that setting is empty.

    Any header is allowed, because the SDKs send their own. Cookies are not, because the key travels in a header.
    """
    if not settings.cors_origins:
        return []
    allowed: Json = {"allow_methods": ("GET", "POST"), "allow_headers": ("*",), "expose_headers": ("*",)}
    return [Middleware(CORSMiddleware, allow_origins=settings.cors_origins, **allowed)]


def create_routes(state: ServerState, environment: Mapping[str, str] | None = None) -> list[Route]:
    """Return a route with its middleware for each method and path, ready for any Starlette app.

    Vertex AI's variables in `environment` may add a health route and a predict route.
    """
    table = {(route.method, route.path): route for route in ROUTES}
    if path := (environment or {}).get("AIP_HEALTH_ROUTE"):
        table["GET", _rooted(path)] = replace(HEALTH, path=_rooted(path))
    if path := (environment or {}).get("AIP_PREDICT_ROUTE"):
        table["POST", _rooted(path)] = vertex_route(_rooted(path), table.get(("POST", _rooted(path))))

    async def openapi(request: Request) -> Response:
        keyed = state.settings.api_key is not None
        context = get_context(request)
        return await context.run_in_thread(lambda: JSONResponse(openapi_document(list(table.values()), keyed)))

    table["GET", "/openapi.json"] = APIRoute("GET", "/openapi.json", openapi, "This", Json)
    routes = []
    # Paths without parameters go first, because Vertex AI's routes may lie under /v1/models/.
    for route in sorted(table.values(), key=lambda route: "{" in route.path):
        has_body = route.request_model is not None
        middleware = route_middleware(state, route.path, route.errors, access=route.access, has_body=has_body)
        routes.append(
            Route(route.path, route.answer, methods=[route.method], name=route.summary, middleware=middleware)
        )
    return routes


def _rooted(path: str) -> str:
    return f"/{path.lstrip('/')}"


async def _no_route(state: ServerState, request: Request, _: Exception) -> Response:
    """Answer with a 404 or 405 in the error format of the protocol that the path suggests.

    Starlette's own answers are plain text, and its `Allow` header lists the methods of only one route at the path.
    """
    routes, path = request.app.routes, request.scope["path"]
    headers = {"x-request-id": request_id(request.headers)}
    at_path = [route for route in routes if route.matches(request.scope)[0] is Match.PARTIAL]
    if allowed := ", ".join(sorted({method for route in at_path for method in route.methods})):
        error = ErrorInfo(405, "method_not_allowed", message=f"This route takes {allowed}.")
        headers["allow"] = allowed
    else:
        hint = suggest(path, [route.path for route in routes]) or " /openapi.json lists them."
        error = ErrorInfo(404, "not_found", message=f"There is no such route.{hint}")
    errors = anthropic.ERRORS if "/v1/messages" in path else openai.ERRORS if "/v1/" in path else tgi.ERRORS
    context = RequestContext(state, headers["x-request-id"], errors)
    context.error, method = error, request.method if request.method in HTTPMethod.__members__ else "*"
    report_request(context, method, at_path[0].path if at_path else "unknown", None if at_path else safe_path(path))
    return JSONResponse(errors.to_response(error), error.status, headers)
