"""The endpoints that describe the served models."""

from functools import partial
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from handrail.core.identity import Identity
from handrail.core.version import VERSION
from handrail.protocols import openai, tgi
from handrail.server.context import get_context
from handrail.server.responses import JSONResponse
from handrail.server.state import ServerState


class ModelCard(openai.ModelCard):
    parent: str | None  # for an adapter, the name of the model that it is served beside
    base_model: str
    digest: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Info(tgi.Info):
    base_model: str
    digest: str
    adapters: dict[str, str]  # maps each adapter's name to its digest
    takes_images: bool
    max_image_bytes: int


async def info(request: Request) -> Response:
    context = get_context(request)
    state, service = context.state, context.state.service
    live = await context.run_in_thread(service.find_version)
    default, adapters, settings = live.identity, service.list_models()[1:], live.settings
    facts = Info(
        model_id=default.name,
        model_sha=service.info.revision if state.first_version and state.first_version.identity == default else None,
        base_model=default.base,
        digest=default.digest,
        adapters={adapter.name: adapter.digest for adapter in adapters},
        model_pipeline_tag="text-classification" if service.info.classifier else "text-generation",
        max_concurrent_requests=settings.max_batch_size + settings.max_queue,
        max_best_of=settings.max_best_of,
        max_stop_sequences=settings.max_stop_sequences,
        max_input_tokens=min(service.info.max_input_tokens, settings.max_input_tokens or service.info.context_length),
        max_total_tokens=service.info.context_length,
        max_client_batch_size=settings.max_inputs,
        validation_workers=state.workers["small"],
        router="handrail",
        version=VERSION,
        sha=None,
        docker_label=None,
        plan=dict(service.info.plan),
        has_chat_template=live.has_chat_template,
        takes_images=service.info.takes_images,
        max_image_bytes=settings.max_image_bytes,
    )
    return JSONResponse(facts)


async def list_models(request: Request) -> Response:
    state = get_context(request).state
    cards = [model_card(state, identity) for identity in state.service.list_models()]
    return JSONResponse(ModelList(object="list", data=cards))


async def get_model(request: Request) -> Response:
    context = get_context(request)
    find = partial(context.state.service.find_version, model=request.path_params["name"])
    return JSONResponse(model_card(context.state, (await context.run_in_thread(find)).identity))


def model_card(state: ServerState, identity: Identity) -> ModelCard:
    service = state.service
    return ModelCard(
        id=identity.name,
        object="model",
        created=state.started,
        owned_by="handrail",
        max_model_len=service.info.context_length,
        parent=None if identity.name == service.info.name else service.info.name,
        base_model=identity.base,
        digest=identity.digest,
    )
