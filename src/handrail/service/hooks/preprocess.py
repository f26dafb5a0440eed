"""Runs `preprocess` on one request, and settles which version answers it."""

from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.model_version import ModelVersion
from handrail.core.prompt import Chat, Text
from handrail.core.request import HookInputs, Request
from handrail.media.budget import count_images
from handrail.prompts.images import images_in
from handrail.protocols.base import unknown_field
from handrail.protocols.handler import missing_inputs
from handrail.protocols.hook_request import HookRequest, copied, to_hook_request, with_changes
from handrail.service.hooks.methods import Hooks, hook_errors
from handrail.service.interface import Service

_HOOKS_MAY_TAKE_IT = "If it is the handler's own, its preprocess must pop it from fields."


def preprocess(service: Service, hooks: Hooks, sent: Request, id: str) -> tuple[Request, HookRequest]:
    """Return the request as the hook has changed it, with its version, and the `HookRequest` that the hook left.

    What the caller sent is checked against `fixed`: that of the version it names, and that of any the hook chooses.
    """
    inputs, sent = sent.hook_inputs or HookInputs(), _named(service, sent)
    version = sent.version or service.find_version()
    _check_fixed(service, sent, version)
    before = to_hook_request(sent, lambda prompt: service.decode(prompt.ids), version.settings)
    shown = copied(before)
    shown.id, shown.user, shown.fields = id, inputs.user, deepcopy(dict(inputs.own_fields)) | shown.fields
    request = sent
    if hooks.preprocess:
        with hook_errors("preprocess", sent.field, lambda: False):
            shown = hooks.preprocess(shown) or shown
            if not isinstance(shown, HookRequest):
                raise TypeError(f"it should return the request, and returned a {type(shown).__name__}")
            request = with_changes(sent, before, _for_prompt(shown, before, inputs), version.settings)
    if sent.version is None or request.adapter_id != sent.adapter_id:
        version = (inputs.find_version or service.find_version)(request.adapter_id, request.model)
        if inputs.reparse:
            sent, inputs = _reparsed(sent, inputs.reparse(version))
            # What the hook left as it was shown must follow the new parse, and not count as the hook's own change.
            again = to_hook_request(sent, lambda prompt: service.decode(prompt.ids), version.settings)
            shown.parameters = _rebased(shown.parameters, before.parameters, again.parameters)
            with hook_errors("preprocess", sent.field, lambda: False):
                request = with_changes(sent, again, _for_prompt(shown, again, inputs), version.settings)
        _check_fixed(service, sent, version)
    if inputs.own_fields and _is_empty(request):
        raise missing_inputs(inputs.own_fields, version.settings)
    for name, advice in inputs.suspects.items():
        if name in shown.fields:
            raise unknown_field(name, f"is not a part of the payload.{advice} {_HOOKS_MAY_TAKE_IT}")
    if hooks.preprocess:
        count_images(image.source for image in images_in(request.prompt))
    sent_prompt = None if request.prompt == sent.prompt else sent.prompt
    return replace(request, version=version, preprocessed=True, sent_prompt=sent_prompt), shown


def _named(service: Service, sent: Request) -> Request:
    """Return the request without its `hook_inputs`, and with its version unless it names an unknown one.

    An adapter that `model` names moves to `adapter_id`, so that a hook finds it in one place.
    """
    version = sent.version
    with suppress(InputError):
        version = version or service.find_version(sent.adapter_id, sent.model)
    if version and not sent.adapter_id and version.identity.name != service.info.name:
        sent = replace(sent, adapter_id=version.identity.name, model=None)
    return replace(sent, version=version, hook_inputs=None)


def _check_fixed(service: Service, sent: Request, version: ModelVersion) -> None:
    if version.settings.fixed:
        service.check_fixed(replace(sent, version=version))


def _reparsed(sent: Request, again: Request) -> tuple[Request, HookInputs]:
    """Return the request as another version's settings parse it, with what was set after it was first parsed."""
    seed = {"seed": sent.params.seed} if "seed" in sent.params.given else {}  # a batch job gives each row one
    kept = replace(sent, prompt=again.prompt, params=again.params.replace(**seed))
    return replace(kept, strip=again.strip, split_reasoning=again.split_reasoning), again.hook_inputs or HookInputs()


def _rebased(changed: Json, old: Json, new: Json) -> Json:
    """Return `new` with the changes that turned `old` into `changed`."""
    own = {name: value for name, value in changed.items() if name not in old or old[name] != value}
    return {name: value for name, value in new.items() if name in changed or name not in old} | own


def _for_prompt(shown: HookRequest, before: HookRequest, inputs: HookInputs) -> HookRequest:
    """Return a copy of the hook's request without the caller's own keys, which are no part of the prompt."""
    own = inputs.own_fields.keys() - before.fields.keys()
    changed = copy(shown)
    changed.fields = {name: value for name, value in shown.fields.items() if name not in own}
    return changed


def _is_empty(request: Request) -> bool:
    prompt = request.prompt
    if isinstance(prompt, Text):
        return not (prompt.text or prompt.fields or prompt.images)
    return isinstance(prompt, Chat) and not prompt.messages
