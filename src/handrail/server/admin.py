"""The endpoints that need the admin key: those that change a name's versions, and vLLM's two for adapters."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.identity import Identity
from handrail.core.rollout import Role, Rollout, VersionSource
from handrail.core.validation import Number
from handrail.protocols.base import RequestModel, StrictModel, String
from handrail.server.context import get_context
from handrail.server.models import model_card
from handrail.server.responses import JSONResponse
from handrail.server.state import Pool, ServerState

T = TypeVar("T", Identity, Rollout[VersionSource])
Share = Annotated[Number, Field(ge=0, le=1, description="The candidate's part of the requests. 1 makes it live.")]
_VLLM_FIELDS = {"name": "lora_name", "path": "lora_path"}


class VersionCard(TypedDict):
    name: str
    role: Role
    digest: str
    fingerprint: str
    path: str
    share: float
    shadow: bool
    requests: dict[str, int]  # by outcome
    shadow_requests: dict[str, int]


class VersionList(TypedDict):
    object: Literal["list"]
    data: list[VersionCard]


class RollbackRequest(StrictModel):
    name: String | None = Field(None, description="A named adapter. The default is the served model.")


class PromoteRequest(RollbackRequest):
    share: Share = 1


class CandidateRequest(RollbackRequest):
    path: String = Field(description="The adapter's absolute path on the server, or its Hub id.")
    share: Share = 0
    shadow: bool = Field(False, description="Let the candidate repeat requests while the server is idle.")

    @model_validator(mode="after")
    def _check_one_mode(self) -> Self:
        if self.share and self.shadow:
            raise InputError("shadow", "answers no caller, and so cannot have a share. Give one of them.")
        return self


class UnloadRequest(RequestModel):
    lora_name: str
    lora_int_id: int | None = None  # vLLM's number for the adapter, which is ignored because the name is enough


class LoadRequest(RequestModel):
    lora_name: str
    lora_path: str
    load_inplace: bool = True


async def list_versions(request: Request) -> Response:
    state = get_context(request).state
    return _version_list(state, *state.service.list_rollouts())


async def load_candidate(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, CandidateRequest.parse(context.body, context.state.settings)
    name = body.name or state.service.info.name

    def load() -> Rollout[VersionSource]:
        return state.service.load_candidate(name, *_permitted(body.path, state), body.share, body.shadow)

    return _version_list(state, await _change(state, "admin", load))


async def promote(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, PromoteRequest.parse(context.body, context.state.settings)
    step = partial(state.service.promote, body.name or state.service.info.name, body.share)
    return _version_list(state, await _change(state, "rollout", step))


async def roll_back(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, RollbackRequest.parse(context.body, context.state.settings)
    step = partial(state.service.roll_back, body.name or state.service.info.name)
    return _version_list(state, await _change(state, "rollout", step))


async def load_adapter(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, LoadRequest.parse(context.body, context.state.settings)

    def load() -> Identity:
        service = state.service
        if not body.load_inplace and any(body.lora_name == each.name for each in service.list_models()):
            raise InputError("load_inplace", "is false, and that name is taken. Remove it to replace the adapter.")
        return service.load_adapter(body.lora_name, *_permitted(body.lora_path, state))

    return JSONResponse(model_card(state, await _change(state, "admin", load, _VLLM_FIELDS)))


async def unload_adapter(request: Request) -> Response:
    context = get_context(request)
    state, body = context.state, UnloadRequest.parse(context.body, context.state.settings)
    unload = partial(state.service.unload_adapter, body.lora_name)
    return JSONResponse(model_card(state, await _change(state, "admin", unload, _VLLM_FIELDS)))


async def _change(
    state: ServerState, pool: Pool, change: Callable[[], T], fields: Mapping[str, str] | None = None
) -> T:
    """Make a change on a thread and save it, even if the caller leaves. `fields` renames the field of an error."""

    def change_and_save() -> T:
        changed = change()
        if state.versions_file:
            state.versions_file.save(changed.name)
        return changed

    try:
        return await state.run_in_thread(pool, change_and_save)
    except InputError as error:
        raise type(error)((fields or {}).get(error.field, error.field), error.problem) from None
    finally:
        state.metrics.versions.forget_unloaded(state.service.list_rollouts())


def _permitted(path: str, state: ServerState) -> tuple[str, bool]:
    """Check that `adapter_sources` allows a path or Hub id, and return it with whether it is a Hub id.

    A path is returned with its links resolved. A refusal does not reveal whether the path exists.
    """
    assert state.first_version
    sources = state.settings.adapter_sources or _default_sources(state.first_version)
    folders = [Path(source).resolve() for source in sources if Path(source).is_absolute()]
    owners = {source.casefold() for source in sources if not Path(source).is_absolute()}
    if Path(path).is_absolute() and "\0" not in path:
        real = Path(os.path.realpath(path))
        if any(real.is_relative_to(folder) for folder in folders):
            return str(real), False
    elif "/" in path and path.partition("/")[0].casefold() in owners:
        return path, True
    raise InputError(
        "path",
        "is no absolute path in a folder, and no id of a Hub owner, that adapter_sources lists. "
        f"This server loads from {', '.join(sources) or 'nowhere'}.",
    )


def _default_sources(model: VersionSource) -> list[str]:
    """Return the working directory, and the model's owner on the Hub or the folder that the model lies in.

    The root of the disk is left out, as that would allow every path.
    """
    folders = [Path.cwd(), *([] if model.on_hub else [Path(model.path).parent])]
    owners = [model.path.partition("/")[0]] if model.on_hub else []
    return [*(str(folder) for folder in dict.fromkeys(folders) if folder != folder.parent), *owners]


def _version_list(state: ServerState, *rollouts: Rollout[VersionSource]) -> Response:
    cards = [
        VersionCard(
            name=rollout.name,
            role=role,
            digest=source.identity.digest,
            fingerprint=source.identity.fingerprint,
            path=source.path,
            share=rollout.share_of(role),
            shadow=rollout.shadow and role == "candidate",
            requests=state.metrics.versions.requests(source.identity),
            shadow_requests=state.metrics.versions.shadow_requests(source.identity),
        )
        for rollout in rollouts
        for role, source in rollout.versions.items()
    ]
    return JSONResponse(VersionList(object="list", data=cards))
