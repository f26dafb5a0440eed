"""The table of routes, from which both the router and the OpenAPI document are made."""

from collections.abc import Mapping
from dataclasses import replace

from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from handrail.core.errors import suggest
from handrail.protocols import openai, tgi
from handrail.server import answers, status
from handrail.server.endpoint import Endpoint, Operation, report
from handrail.server.failures import NoRouteError, WrongMethodError, describe
from handrail.server.gateway import Gateway
from handrail.server.openapi import document
from handrail.server.visit import Visit
from handrail.server.wire import encode

_JSON, _EVENTS = "application/json", "text/event-stream"
_HANDLER = Operation(
    "POST", "/", answers.handler, "Call the handler", "Payload", {_JSON: "Replies", _EVENTS: "TokenEvent"}
)
_INVOCATIONS = Operation(
    "POST",
    "/invocations",
    answers.invocations,
    "Any of the bodies, for SageMaker",
    "Invocation",
    {_JSON: "AnyReply", _EVENTS: "AnyEvent"},
)
_HEALTH = Operation("GET", "/health", status.health, "200 when ready, and otherwise 503", guarded=False)
_OPERATIONS = (
    _HANDLER,
    replace(_HANDLER, path="/predict"),
    Operation(
        "POST",
        "/v1/chat/completions",
        answers.generating(openai.parse_chat),
        "Answer a chat",
        "ChatRequest",
        {_JSON: "ChatCompletion", _EVENTS: "ChatChunk"},
        "openai",
    ),
    Operation(
        "POST",
        "/v1/completions",
        answers.generating(openai.parse_completion),
        "Continue raw prompts",
        "CompletionRequest",
        {_JSON: "TextCompletion", _EVENTS: "TextCompletion"},
        "openai",
    ),
    Operation(
        "POST",
        "/generate",
        answers.generating(tgi.parse_generate),
        "Continue a raw prompt",
        "GenerateRequest",
        {_JSON: "Generated"},
    ),
    Operation(
        "POST",
        "/generate_stream",
        answers.generating(tgi.parse_generate_stream),
        "Continue a raw prompt, token by token",
        "GenerateRequest",
        {_EVENTS: "TokenEvent"},
    ),
    Operation("POST", "/tokenize", answers.tokenize, "Tokenise a raw prompt", "GenerateRequest", {_JSON: "Spans"}),
    Operation("POST", "/chat_tokenize", answers.chat_tokenize, "Template a chat", "ChatRequest", {_JSON: "ChatSpans"}),
    _INVOCATIONS,
    Operation("GET", "/v1/models", status.models, "List the one model", None, {_JSON: "Models"}, "openai"),
    Operation(
        "GET", "/v1/models/{name:path}", status.model, "The model, by any name", None, {_JSON: "Model"}, "openai"
    ),
    Operation("GET", "/info", status.info, "The model, its limits and its load plan", None, {_JSON: "Info"}),
    Operation("GET", "/metrics", status.metrics, "Prometheus metrics", None, {"text/plain": "Text"}),
    Operation("GET", "/playground", status.playground, "A page to try it", None, {"text/html": "Text"}, guarded=False),
    _HEALTH,
    replace(_HEALTH, path="/"),
    replace(_HEALTH, path="/ping"),
    replace(_HEALTH, path="/ping", method="POST"),
)


def routes(gateway: Gateway, environment: Mapping[str, str] | None = None) -> list[Route]:
    """One route for each method and path. `environment` may name Vertex AI's."""
    operations = {(operation.method, operation.path): operation for operation in _OPERATIONS}
    if path := (environment or {}).get("AIP_HEALTH_ROUTE"):
        operations["GET", _rooted(path)] = replace(_HEALTH, path=_rooted(path))
    if path := (environment or {}).get("AIP_PREDICT_ROUTE"):
        other = operations.get(("POST", _rooted(path)), _INVOCATIONS)
        answer = answers.instances_or(other.answer) if other.request else answers.invocations
        operations["POST", _rooted(path)] = replace(
            _INVOCATIONS, path=_rooted(path), answer=answer, summary="Predict, for Vertex AI", dialect=other.dialect
        )

    async def openapi(visit: Visit) -> None:
        await visit.reply(encode(document(operations.values(), gateway.settings)))

    operations["GET", "/openapi.json"] = Operation("GET", "/openapi.json", openapi, "This", None, {_JSON: "Object"})
    # Fixed paths first: a host's route may lie under /v1/models/.
    ordered = sorted(operations.values(), key=lambda operation: "{" in operation.path)
    return [Route(one.path, Endpoint(gateway, one), methods=[one.method], name=one.summary) for one in ordered]


def create_app(gateway: Gateway, environment: Mapping[str, str] | None = None) -> ASGIApp:
    return _App(gateway, routes(gateway, environment))


class _App(Router):
    """Starlette's own 404 and 405 are plain text, and its `Allow` names the methods of one route alone."""

    def __init__(self, gateway: Gateway, table: list[Route]) -> None:
        super().__init__(table)
        self._gateway = gateway
        self._table = table

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        matches = [(route.matches(scope)[0], route) for route in self._table]
        if scope["type"] != "http" or any(match is Match.FULL for match, _ in matches):
            await super().__call__(scope, receive, send)
            return
        visit = Visit(self._gateway, scope, send, "openai" if "/v1/" in scope["path"] else "tgi")
        methods = {method for match, route in matches if match is Match.PARTIAL for method in route.methods or ()}
        if allowed := ", ".join(sorted(methods)):
            failure = describe(WrongMethodError(f"This route takes {allowed}."), visit.dialect)
            await report(visit, replace(failure, headers={"allow": allowed}))
        else:
            hint = suggest(scope["path"], [route.path for route in self._table]) or " /openapi.json lists them."
            await report(visit, describe(NoRouteError(f"There is no such route.{hint}"), visit.dialect))


def _rooted(path: str) -> str:
    return f"/{path.lstrip('/')}"
