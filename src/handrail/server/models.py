"""The endpoints that describe the served models, and that load and unload adapters."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.identity import Identity
from handrail.core.settings import Settings
from handrail.core.version import VERSION
from handrail.protocols import openai, tgi
from handrail.protocols.base import RequestModel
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


class UnloadRequest(RequestModel):
    lora_name: str
    lora_int_id: int | None = None  # vLLM's number for the adapter, which is ignored because the name is enough


class LoadRequest(RequestModel):
    lora_name: str
    lora_path: str
    load_inplace: bool = True


async def info(request: Request) -> Response:
    state = get_context(request).state
    service, settings = state.service, state.settings
    default, *adapters = service.list_models()
    facts = Info(
        model_id=default.name,
        model_sha=service.info.revision,
        base_model=default.base,
        digest=default.digest,
        adapters={adapter.name: adapter.digest for adapter in adapters},
        model_pipeline_tag="text-classification" if service.info.classifier else "text-generation",
        max_concurrent_requests=settings.max_batch_size + settings.max_queue,
        max_best_of=settings.max_best_of,
        max_stop_sequences=settings.max_stop_sequences,
        max_input_tokens=service.info.max_input_tokens,
        max_total_tokens=service.info.context_length,
        max_client_batch_size=settings.max_inputs,
        validation_workers=state.workers["small"],
        router="handrail",
        version=VERSION,
        sha=None,
        docker_label=None,
        plan=dict(service.info.plan),
        has_chat_template=service.info.has_chat_template,
        takes_images=service.info.takes_images,
        max_image_bytes=settings.max_image_bytes,
    )
    return JSONResponse(facts)


async def list_models(request: Request) -> Response:
    state = get_context(request).state
    cards = [_card(state, identity) for identity in state.service.list_models()]
    return JSONResponse(ModelList(object="list", data=cards))


async def get_model(request: Request) -> Response:
    context = get_context(request)
    find = partial(context.state.service.find_version, model=request.path_params["name"])
    return JSONResponse(_card(context.state, (await context.run_in_thread(find)).identity))


async def load_adapter(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, LoadRequest.parse(context.body, context.state.settings)

    def load() -> Identity:
        service = state.service
        if not body.load_inplace and any(body.lora_name == each.name for each in service.list_models()):
            raise InputError("load_inplace", "is false, and that name is taken. Remove it to replace the adapter.")
        path, on_hub = _permitted(body.lora_path, state.settings)
        return service.load_adapter(body.lora_name, path, on_hub)

    return JSONResponse(_card(state, await _change(state, load)))


async def unload_adapter(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, UnloadRequest.parse(context.body, context.state.settings)
    unload = partial(state.service.unload_adapter, body.lora_name)
    return JSONResponse(_card(state, await _change(state, unload)))


async def _change(state: ServerState, change: Callable[[], Identity]) -> Identity:
    """Load or unload an adapter on the admin thread. In an error, rename the field `name` to `lora_name`."""
    try:
        return await state.run_in_thread("admin", change)
    except InputError as error:
        raise (type(error)("lora_name", error.problem) if error.field == "name" else error) from None


def _permitted(path: str, settings: Settings) -> tuple[str, bool]:
    """Check that `adapter_sources` allows a path or Hub id, and return it with whether it is a Hub id.

    A path is returned with its links resolved. A refusal does not reveal whether the path exists.
    """
    folders = [Path(source).resolve() for source in settings.adapter_sources if Path(source).is_absolute()]
    owners = {source.casefold() for source in settings.adapter_sources if not Path(source).is_absolute()}
    if Path(path).is_absolute() and "\0" not in path:
        real = Path(os.path.realpath(path))
        if any(real.is_relative_to(folder) for folder in folders):
            return str(real), False
    elif "/" in path and path.partition("/")[0].casefold() in owners:
        return path, True
    raise InputError(
        "lora_path", "is no absolute path in a folder, and no id of a Hub owner, that adapter_sources lists."
    )


def _card(state: ServerState, identity: Identity) -> ModelCard:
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
