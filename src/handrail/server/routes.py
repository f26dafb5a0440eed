"""The table of routes, from which both the router and the OpenAPI document are made."""

import operator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import Response

from handrail.capture.feedback import Feedback
from handrail.protocols import anthropic, handler, openai, tgi
from handrail.protocols.api import APIRequest, TokenCount
from handrail.protocols.base import ErrorFormat, GenerationRequest
from handrail.server import admin, capture, endpoints, models
from handrail.server.context import Endpoint, get_context
from handrail.server.middleware import Access


@dataclass(frozen=True, slots=True)
class APIRoute:
    """A row of the table of routes.

    The fields that end in `_model` are types that pydantic can describe. A route with a `request_model` takes a JSON
    body.
    """

    method: str
    path: str
    endpoint: Endpoint
    summary: str
    response_model: Any = None
    request_model: Any = None
    event_model: Any = None  # the type of each event, if the route can stream
    media_type: str = "application/json"
    errors: ErrorFormat = tgi.ERRORS
    access: Access = "caller"  # which key the route needs
    uses_call: bool = False  # whether the endpoint passes the body to a handler's own `__call__`, if there is one
    has_prompt: bool = True  # whether its body, if it takes one, reaches the model

    @property
    def skips_call(self) -> bool:
        """Return whether a caller's body would reach the model without passing through a handler's own `__call__`."""
        return self.request_model is not None and self.has_prompt and not self.uses_call

    async def answer(self, request: Request) -> Response:
        """Call the endpoint, unless the route is closed because it would skip a handler's own `__call__`."""
        if self.skips_call:
            endpoints.check_open(request, self.path)
        get_context(request).endpoint = self.endpoint
        return await self.endpoint(request)

    @classmethod
    def generating(cls, path: str, protocol: type[GenerationRequest], summary: str) -> Self:
        """Return a route that generates text in the given protocol."""
        endpoint = partial(endpoints.generate, protocol)
        types = (protocol.response_model, protocol, protocol.event_model)
        return cls("POST", path, endpoint, summary, *types, errors=protocol.errors)

    @classmethod
    def counting(cls, path: str, protocol: type[APIRequest]) -> Self:
        """Return a route that counts the prompt's tokens in a request of the given protocol."""
        endpoint = partial(endpoints.count_tokens, protocol)
        return cls("POST", path, endpoint, "Count a prompt's tokens", TokenCount, protocol, errors=protocol.errors)

    @classmethod
    def for_admin(
        cls, path: str, endpoint: Endpoint, summary: str, request: Any = None, response: Any = admin.VersionList
    ) -> Self:
        """Return a route that needs the admin key. Without a type for its request, it is read with GET."""
        method = "POST" if request else "GET"
        return cls(
            method, path, endpoint, summary, response, request, errors=openai.ERRORS, access="admin", has_prompt=False
        )


def union(*types: Any) -> Any:
    return reduce(operator.or_, types)


_PREDICT = replace(
    APIRoute.generating("/", handler.HandlerRequest, "Call the handler"), endpoint=endpoints.predict, uses_call=True
)
INVOCATION_PROTOCOLS = (
    handler.HandlerRequest,
    openai.ChatCompletionRequest,
    openai.CompletionRequest,
    handler.VertexRequest,
)
INVOCATIONS = APIRoute(
    "POST",
    "/invocations",
    endpoints.invocations,
    "Any of the bodies, for SageMaker",
    response_model=union(*(protocol.response_model for protocol in INVOCATION_PROTOCOLS)),
    request_model=union(*INVOCATION_PROTOCOLS),
    event_model=union(*(protocol.event_model for protocol in INVOCATION_PROTOCOLS if protocol.event_model)),
    uses_call=True,
)
HEALTH = APIRoute("GET", "/health", endpoints.health, "200 when ready, and otherwise 503", access="public")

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
        union(openai.ChatCompletionRequest, tgi.GenerateRequest),
    ),
    INVOCATIONS,
    APIRoute("GET", "/v1/models", models.list_models, "List the models", models.ModelList, errors=openai.ERRORS),
    APIRoute(
        "GET",
        "/v1/models/{name:path}",
        models.get_model,
        "Describe a model",
        models.ModelCard,
        errors=openai.ERRORS,
    ),
    APIRoute(
        "POST",
        "/v1/feedback",
        capture.feedback,
        "Rate or correct a reply",
        capture.FeedbackReceipt,
        Feedback,
        errors=openai.ERRORS,
        has_prompt=False,
    ),
    APIRoute.for_admin("/v1/versions", admin.list_versions, "List each name's versions"),
    APIRoute.for_admin("/v1/versions/load", admin.load_candidate, "Load a candidate", admin.CandidateRequest),
    APIRoute.for_admin("/v1/versions/promote", admin.promote, "Give the candidate traffic", admin.PromoteRequest),
    APIRoute.for_admin("/v1/versions/rollback", admin.roll_back, "Go back a version", admin.RollbackRequest),
    APIRoute.for_admin(
        "/v1/load_lora_adapter", admin.load_adapter, "Load or replace an adapter", admin.LoadRequest, models.ModelCard
    ),
    APIRoute.for_admin(
        "/v1/unload_lora_adapter", admin.unload_adapter, "Unload an adapter", admin.UnloadRequest, models.ModelCard
    ),
    APIRoute("GET", "/info", models.info, "The model, its limits and its load plan", models.Info),
    APIRoute("GET", "/metrics", endpoints.metrics, "Prometheus metrics", str, media_type="text/plain"),
    APIRoute(
        "GET", "/playground", endpoints.playground, "A page to try it", str, media_type="text/html", access="public"
    ),
    HEALTH,
    replace(HEALTH, path="/"),
    replace(HEALTH, path="/ping"),
    replace(HEALTH, path="/ping", method="POST"),
)


def vertex_route(path: str, taken: APIRoute | None) -> APIRoute:
    """Return Vertex AI's predict route, which answers a body with `instances` and passes any other body on.

    Vertex AI's `rawPredict` forwards any body, and its path may be one of Handrail's. `taken` is the route already at
    that path, if any, and gets the other bodies. Otherwise they are answered as on `/invocations`.
    """
    other = taken if taken and taken.request_model else INVOCATIONS

    async def endpoint(request: Request) -> Response:
        if "instances" in get_context(request).body:
            return await endpoints.predict_instances(request)
        return await other.answer(request)

    return replace(INVOCATIONS, path=path, endpoint=endpoint, summary="Predict, for Vertex AI", errors=other.errors)
