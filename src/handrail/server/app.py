"""The table of routes, from which both the router and the OpenAPI document are made."""

import operator
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from http import HTTPMethod, HTTPStatus
from typing import Any, Self

from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route, compile_path

from handrail.core.errors import suggest
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.core.version import VERSION
from handrail.protocols import anthropic, handler, openai, tgi
from handrail.protocols.api import APIRequest, TokenCount
from handrail.protocols.base import ErrorFormat, ErrorInfo, GenerationRequest
from handrail.server import endpoints, models
from handrail.server.logs import safe_path
from handrail.server.middleware import Access, JSONResponse, RequestContext, get_context, request_id, route_middleware
from handrail.server.state import ServerState

Endpoint = Callable[[Request], Awaitable[Response]]

_DESCRIPTION = (
    "Requests are described in their standard form. The server forgives more: numbers and booleans sent as strings, "
    "ShareGPT's messages, and other libraries' names for a parameter. It refuses, by name, a field that it does not "
    "know, a prompt that is too long, and a grammar that does not compile."
)
_POST_FAILURES = (400, 404, 408, 413, 422, 424, 429, 500, 504)
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


@dataclass(frozen=True, slots=True)
class APIRoute:
    """The models are types that pydantic can describe. A route with a `request_model` takes a JSON body."""

    method: str
    path: str
    endpoint: Endpoint
    summary: str
    response_model: Any = None
    request_model: Any = None
    event_model: Any = None  # of each event, if it can stream
    media_type: str = "application/json"
    errors: ErrorFormat = tgi.ERRORS
    access: Access = "caller"  # whose key it needs
    uses_call: bool = False  # its endpoint hands the body to a handler's own `__call__`, where there is one

    @property
    def skips_call(self) -> bool:
        """Whether a caller's body would reach the model without passing through a handler's own `__call__`."""
        return self.request_model is not None and self.access != "admin" and not self.uses_call

    async def answer(self, request: Request) -> Response:
        if self.skips_call:
            endpoints.check_open(request, self.path)
        return await self.endpoint(request)

    @classmethod
    def generating(cls, path: str, protocol: type[GenerationRequest], summary: str) -> Self:
        endpoint = partial(endpoints.generate, protocol)
        types = (protocol.response_model, protocol, protocol.event_model)
        return cls("POST", path, endpoint, summary, *types, errors=protocol.errors)

    @classmethod
    def counting(cls, path: str, protocol: type[APIRequest]) -> Self:
        endpoint = partial(endpoints.count_tokens, protocol)
        return cls("POST", path, endpoint, "Count a prompt's tokens", TokenCount, protocol, errors=protocol.errors)

    @classmethod
    def admin(cls, path: str, endpoint: Endpoint, summary: str, request_model: Any) -> Self:
        return cls(
            "POST", path, endpoint, summary, models.ModelCard, request_model, errors=openai.ERRORS, access="admin"
        )


def _union(*types: Any) -> Any:
    return reduce(operator.or_, types)


_PREDICT = replace(
    APIRoute.generating("/", handler.HandlerRequest, "Call the handler"), endpoint=endpoints.predict, uses_call=True
)
_INVOKED = (handler.HandlerRequest, openai.ChatCompletionRequest, openai.CompletionRequest, handler.VertexRequest)
_INVOCATIONS = APIRoute(
    "POST",
    "/invocations",
    endpoints.invocations,
    "Any of the bodies, for SageMaker",
    response_model=_union(*(protocol.response_model for protocol in _INVOKED)),
    request_model=_union(*_INVOKED),
    event_model=_union(*(protocol.event_model for protocol in _INVOKED if protocol.event_model)),
    uses_call=True,
)
_HEALTH = APIRoute("GET", "/health", endpoints.health, "200 when ready, and otherwise 503", access="public")

ROUTES = (
    _PREDICT,
    replace(_PREDICT, path="/predict"),
    APIRoute.generating("/v1/chat/completions", openai.ChatCompletionRequest, "Answer a chat"),
    APIRoute.generating("/v1/completions", openai.CompletionRequest, "Continue raw prompts"),
    APIRoute.generating("/v1/responses", openai.ResponsesRequest, "Answer a conversation, and store nothing"),
    APIRoute.counting("/v1/responses/input_tokens", openai.ResponsesRequest),
    APIRoute.generating("/v1/messages", anthropic.MessagesRequest, "Answer a chat, for Anthropic's clients"),
    APIRoute.counting("/v1/messages/count_tokens", anthropic.MessagesRequest),
    APIRoute.generating("/generate", tgi.GenerateRequest, "Continue a raw prompt"),
    APIRoute.generating("/generate_stream", tgi.GenerateStreamRequest, "Continue a raw prompt, token by token"),
    APIRoute(
        "POST", "/tokenize", endpoints.tokenize, "Tokenise a raw prompt", list[tgi.SimpleToken], tgi.GenerateRequest
    ),
    APIRoute(
        "POST",
        "/chat_tokenize",
        endpoints.chat_tokenize,
        "Show a chat, or a raw prompt, as the model gets it",
        tgi.ChatTokenizeResponse,
        _union(openai.ChatCompletionRequest, tgi.GenerateRequest),
    ),
    _INVOCATIONS,
    APIRoute("GET", "/v1/models", models.list_models, "List the models", models.ModelList, errors=openai.ERRORS),
    APIRoute(
        "GET",
        "/v1/models/{name:path}",
        models.get_model,
        "Describe a model",
        models.ModelCard,
        errors=openai.ERRORS,
    ),
    APIRoute.admin("/v1/load_lora_adapter", models.load_adapter, "Load or replace an adapter", models.LoadRequest),
    APIRoute.admin("/v1/unload_lora_adapter", models.unload_adapter, "Unload an adapter", models.UnloadRequest),
    APIRoute("GET", "/info", models.info, "The model, its limits and its load plan", models.Info),
    APIRoute("GET", "/metrics", endpoints.metrics, "Prometheus metrics", str, media_type="text/plain"),
    APIRoute(
        "GET", "/playground", endpoints.playground, "A page to try it", str, media_type="text/html", access="public"
    ),
    _HEALTH,
    replace(_HEALTH, path="/"),
    replace(_HEALTH, path="/ping"),
    replace(_HEALTH, path="/ping", method="POST"),
)


def create_app(state: ServerState, environment: Mapping[str, str] | None = None) -> Starlette:
    app = Starlette(
        routes=create_routes(state, environment),
        middleware=cors_middleware(state.settings),
        exception_handlers=dict.fromkeys((404, 405), partial(_no_route, state)),
    )
    app.router.redirect_slashes = False
    return app


def cors_middleware(settings: Settings) -> list[Middleware]:
    """The SDKs send headers of their own, so any are allowed. Cookies are not: the key travels in a header."""
    if not settings.cors_origins:
        return []
    allowed: Json = {"allow_methods": ("GET", "POST"), "allow_headers": ("*",), "expose_headers": ("*",)}
    return [Middleware(CORSMiddleware, allow_origins=settings.cors_origins, **allowed)]


def create_routes(state: ServerState, environment: Mapping[str, str] | None = None) -> list[Route]:
    """One for each method and path, ready for any Starlette app. `environment` may name Vertex AI's."""
    table = {(route.method, route.path): route for route in ROUTES}
    if path := (environment or {}).get("AIP_HEALTH_ROUTE"):
        table["GET", _rooted(path)] = replace(_HEALTH, path=_rooted(path))
    if path := (environment or {}).get("AIP_PREDICT_ROUTE"):
        table["POST", _rooted(path)] = _vertex_route(_rooted(path), table.get(("POST", _rooted(path))))

    async def openapi(request: Request) -> Response:
        keyed = state.settings.api_key is not None
        return await get_context(request).run_in_thread(lambda: JSONResponse(_document(list(table.values()), keyed)))

    table["GET", "/openapi.json"] = APIRoute("GET", "/openapi.json", openapi, "This", Json)
    routes = []
    # Fixed paths first: a host's route may lie under /v1/models/.
    for route in sorted(table.values(), key=lambda route: "{" in route.path):
        has_body = route.request_model is not None
        middleware = route_middleware(state, route.path, route.errors, access=route.access, has_body=has_body)
        routes.append(
            Route(route.path, route.answer, methods=[route.method], name=route.summary, middleware=middleware)
        )
    return routes


def _rooted(path: str) -> str:
    return f"/{path.lstrip('/')}"


def _vertex_route(path: str, taken: APIRoute | None) -> APIRoute:
    """Vertex AI's route may be one of ours, and its `rawPredict` forwards any body."""
    other = taken if taken and taken.request_model else _INVOCATIONS

    async def endpoint(request: Request) -> Response:
        if "instances" in get_context(request).body:
            return await endpoints.predict_instances(request)
        return await other.answer(request)

    return replace(_INVOCATIONS, path=path, endpoint=endpoint, summary="Predict, for Vertex AI", errors=other.errors)


async def _no_route(state: ServerState, request: Request, _: Exception) -> Response:
    """Starlette's own 404 and 405 are plain text, and its `Allow` names the methods of one route alone."""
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
    context.report(method, at_path[0].path if at_path else "unknown", None if at_path else safe_path(path))
    return JSONResponse(errors.to_response(error), error.status, headers)


def _document(routes: Sequence[APIRoute], keyed: bool) -> Json:
    types = {
        model
        for route in routes
        for model in (route.request_model, route.response_model, route.event_model, _error_model(route))
        if model is not None
    }
    found, definitions = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in types], ref_template="#/components/schemas/{model}"
    )
    schemas = {model: schema for (model, _), schema in found.items()}
    paths: dict[str, Json] = {}
    for route in routes:
        _, path, parameters = compile_path(route.path)
        operation = paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas, keyed)
        if parameters:
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameters
            ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Handrail", "version": VERSION, "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": _standard_bounds(definitions["$defs"]),
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(route: APIRoute, schemas: Mapping[Any, Json], keyed: bool) -> Json:
    error, guarded = schemas[_error_model(route)], route.access == "admin" or (keyed and route.access == "caller")
    content = {route.media_type: {"schema": schemas[route.response_model]}} if route.response_model else {}
    if route.event_model:
        data = {"contentMediaType": "application/json", "contentSchema": {"anyOf": [schemas[route.event_model], error]}}
        event = {"data": {"anyOf": [{"type": "string", **data}, {"const": "[DONE]"}]}}
        content["text/event-stream"] = {"schema": {"description": "Each event of the stream.", "properties": event}}
    responses = {"200": {"description": "OK"} | ({"content": content} if content else {})}
    failures = {503, 401} if guarded else {503}
    failures |= {403} if route.request_model else {404} if "{" in route.path else set()
    if route.request_model:
        renamed = {} if route.request_model is _INVOCATIONS.request_model else route.errors.statuses
        failures |= {renamed.get(status, status) for status in _POST_FAILURES}
    for status in sorted(failures):
        failure = {"application/json": {"schema": error}}
        responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": failure}
    if keyed and route.media_type == "text/html":
        responses["401"] = {"description": "The same page, which asks for the key", "content": content}
    operation: Json = {"summary": route.summary, "responses": responses}
    if route.request_model:
        body = {"application/json": {"schema": schemas[route.request_model]}}
        operation["requestBody"] = {"required": True, "content": body}
    if guarded:
        operation["security"] = [{"key": []}, {"x-api-key": []}]
    return operation


def _error_model(route: APIRoute) -> Any:
    if route.request_model is _INVOCATIONS.request_model:
        return _union(*(protocol.errors.response_model for protocol in _INVOKED))
    return route.errors.response_model


def _standard_bounds(schema: Any) -> Any:
    """pydantic leaves a bound under its own name when a validator stands between it and the type."""
    if isinstance(schema, dict):
        return {_BOUNDS.get(key, key): _standard_bounds(value) for key, value in schema.items()}
    return [_standard_bounds(item) for item in schema] if isinstance(schema, list) else schema
