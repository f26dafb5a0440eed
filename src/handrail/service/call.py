"""The way from a caller's payload to its response, on which the settings of one version apply throughout."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from handrail.core.errors import HandrailError, InputError
from handrail.core.model_version import ModelVersion
from handrail.core.output import RequestOutput
from handrail.core.prompt import Chat, Text
from handrail.core.request import HookInputs, Request
from handrail.core.settings import Settings
from handrail.protocols.base import GenerationRequest
from handrail.protocols.classification import protocol_for
from handrail.protocols.handler import HandlerRequest, VertexRequest, inline_error, instance_payloads, single_prompt
from handrail.protocols.handler.replies import check_details_fit
from handrail.service.prepared import PreparedRequest
from handrail.service.routing import VERSION_CHOICE, VersionChoice, named_user

if TYPE_CHECKING:
    from handrail.service.interface import Service

_Parsed = tuple[GenerationRequest, list[Request]]
_Find = Callable[[str | None, str | None], ModelVersion]
# Stands in for the prompt of a payload that has only keys of its own, from which `preprocess` is to make one.
_NO_PROMPT = "?"
_NO_STREAM = (
    "is not available, as this handler returns whole replies. Remove it. To stream, set extend_host = true in "
    "handrail.toml, run `handrail serve`, or in Python call handler.stream(payload)."
)


class Call:
    """One payload of a protocol. Call `parse`, give its requests to the service, and pass the outputs to `respond`.

    The payload is parsed with the settings of the version that it names, and its requests carry that version, so a swap
    in between changes nothing. If `preprocess` chooses another, the payload is parsed again with that one's settings.
    `stream`, if given, replaces the `stream` of a handler's payload. `adjust` changes each request after any parse.
    """

    body: GenerationRequest  # set by `parse`

    def __init__(
        self,
        service: "Service",
        payload: Any,
        protocol: type[GenerationRequest] = HandlerRequest,
        stream: bool | None = None,
        adjust: Callable[[Request], Request] = lambda request: request,
    ) -> None:
        self._service, self._payload, self._protocol = service, payload, protocol
        self._parser = _Parser(service, stream, adjust)

    def parse(self) -> list[Request]:
        """Validate the payload and return a request for each of its prompts, or raise InputError."""
        if self._protocol is VertexRequest:
            self.body, requests = self._parse_instances()
        else:
            self.body, requests = self._parser.parse(self._protocol, self._payload)
        return requests

    def respond(self, prepared: Sequence[PreparedRequest], outputs: Sequence[RequestOutput]) -> Any:
        """Return the response, with each reply shaped by the settings of the version that gave it."""
        return self.body.to_mixed_response(outputs, [each.version.settings for each in prepared])

    def inline_error(self, error: Exception) -> Any | None:
        """Return the handler's reply that reports `error` under `error_format`, or None if it is to be raised."""
        return inline_error(error, self._payload, self._parser.settings)

    def _parse_instances(self) -> _Parsed:
        """Parse each of Vertex AI's instances as a payload of its own, as each may name another adapter."""
        bodies, requests = [], []
        payloads = instance_payloads(self._payload, self._service.settings, bool(self._service.hook_names))
        for index, payload in enumerate(payloads):
            field = f"instances[{index}]"
            try:
                body, own = self._parser.parse(HandlerRequest, payload)
                assert isinstance(body, HandlerRequest)
                bodies.append(single_prompt(body))
            except InputError as error:
                raise type(error)(f"{field}.{error.field}" if error.field else field, error.problem) from None
            requests.append(replace(own[0], field=field))
        return VertexRequest.model_construct(instances=bodies), requests


class _Parser:
    """Parses the payloads of one call, in which a name stands for one version throughout."""

    def __init__(self, service: "Service", stream: bool | None, adjust: Callable[[Request], Request]) -> None:
        self._service, self._stream, self._adjust = service, stream, adjust
        self._choice = VERSION_CHOICE.get() or VersionChoice()
        self.settings = service.settings  # those that the latest payload was parsed with

    def parse(self, protocol: type[GenerationRequest], payload: Any) -> _Parsed:
        protocol = protocol_for(protocol, self._service.info.classifier)
        if not isinstance(payload, Mapping):
            protocol.parse(payload, self.settings)  # raises the error that says what a payload should be
        find = partial(self._choice.find, self._service.find_version, named_user(payload))
        version = self._find(find, *protocol.version_names(payload))
        body, requests = self._parse_as(protocol, payload, version)
        # Only a parsed payload shows a name that stands in an unusual place, such as inside `inputs`.
        if (named := self._find(find, requests[0].adapter_id, requests[0].model)) is not version:
            body, requests = self._parse_as(protocol, payload, named)
        if "preprocess" in self._service.hook_names:
            again = cache(partial(self._parse_as, protocol, payload))
            requests = [_with_reparse(request, again, find, index) for index, request in enumerate(requests)]
        return body, requests

    def _find(self, find: _Find, adapter_id: str | None, model: str | None) -> ModelVersion | None:
        """Return the version with these names, or None for an unknown name that `preprocess` may still replace."""
        try:
            return find(adapter_id, model)
        except InputError:
            if "preprocess" in self._service.hook_names:
                return None
            raise

    def _parse_as(
        self, protocol: type[GenerationRequest], payload: Mapping[str, Any], version: ModelVersion | None
    ) -> _Parsed:
        self.settings = settings = version.settings if version else self._service.settings
        inputs = _hook_inputs(protocol, payload, settings) if self._service.hook_names else None
        own = inputs.own_fields if inputs else {}
        given = {name: value for name, value in payload.items() if name not in own}
        may_lack_prompt = own and "preprocess" in self._service.hook_names and issubclass(protocol, HandlerRequest)
        if lacks_prompt := may_lack_prompt and not HandlerRequest.has_prompt(given, settings):
            given["inputs"] = _NO_PROMPT
        body = protocol.parse(given, settings)
        if isinstance(body, HandlerRequest) and self._stream is not None:
            body = body.with_stream(self._stream)
        elif isinstance(body, HandlerRequest) and not body.stream:  # only then does `reply_format` shape the reply
            check_details_fit(body.params, settings)
        requests = [replace(each, version=version, hook_inputs=inputs) for each in body.to_requests(settings)]
        requests = [replace(each, is_background=True) for each in requests] if self._choice.is_shadow else requests
        return body, [self._adjust(_without_text(each) if lacks_prompt else each) for each in requests]


def answer_payload(service: "Service", payload: Any) -> Any:
    """Return the handler's whole reply to a payload. An error is raised or returned, as `error_format` says."""
    call = Call(service, payload)
    try:
        requests = call.parse()
        if requests[0].stream:  # a client that waits for events would read nothing from JSON, and report no error
            raise InputError("stream", _NO_STREAM)
        prepared = service.prepare(requests)
        with closing(service.outputs(prepared)) as outputs:
            return call.respond(prepared, sorted(outputs, key=lambda output: output.index))
    except HandrailError as error:
        if (reply := call.inline_error(error)) is None:
            raise
        return reply


def _hook_inputs(protocol: type[GenerationRequest], payload: Mapping[str, Any], settings: Settings) -> HookInputs:
    own = protocol.own_keys(payload, settings)
    user = named_user({name: value for name, value in payload.items() if name not in own})
    suspects = {name: advice for name, advice in own.items() if advice and (name, payload[name]) != ("store", False)}
    return HookInputs(user, {name: payload[name] for name in own}, suspects)


def _with_reparse(request: Request, parse: Callable[[ModelVersion], _Parsed], find: _Find, index: int) -> Request:
    assert request.hook_inputs
    inputs = replace(request.hook_inputs, reparse=lambda version: parse(version)[1][index], find_version=find)
    return replace(request, hook_inputs=inputs)


def _without_text(request: Request) -> Request:
    prompt = request.prompt
    if isinstance(prompt, Text):
        return replace(request, prompt=replace(prompt, text=""))
    assert isinstance(prompt, Chat)  # the payload offers tools
    return replace(request, prompt=replace(prompt, messages=()))
