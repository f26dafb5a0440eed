"""The handler's protocol on Vertex AI: payloads arrive as `instances`, and replies leave as `predictions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols import tgi
from handrail.protocols.base import (
    GenerationRequest,
)
from handrail.protocols.handler.parameters import PARAMETER_NAMES, HandlerParameters
from handrail.protocols.handler.replies import unlisted
from handrail.protocols.handler.request import HandlerRequest

_FOR_EACH_INSTANCE = frozenset({*PARAMETER_NAMES, *tgi.OTHER_NAMES, "user", "model", "parallel_tool_calls"})
_NOT_SHARED = ("instances", "parameters", "inputs", "input", "messages")


class VertexResponse(TypedDict):
    predictions: list[Any]


def single_prompt(instance: HandlerRequest) -> HandlerRequest:
    """Return the instance, or refuse it if it has several prompts or asks for a stream."""
    check_cancelled()  # a long list is slow, as the shared parameters are parsed again for each instance
    if instance.stream or len(instance.batch or ()) > 1:
        raise InputError("", "should hold one prompt, and cannot be streamed. Give each prompt its own instance.")
    return instance


class VertexRequest(GenerationRequest):
    """Vertex AI's request, in which each instance is a prompt or a handler's payload.

    An instance's own parameters override the parameters beside `instances`.
    """

    errors = tgi.ERRORS
    response_model = VertexResponse
    example: ClassVar[Json] = {"instances": ["Hello"], "parameters": {"max_new_tokens": 20}}

    instances: Annotated[list[Annotated[HandlerRequest, AfterValidator(single_prompt)]], Field(fail_fast=True)]
    parameters: HandlerParameters | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return {"instances": instance_payloads(given, settings)}

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        super().extend_schema(schema)
        instances = schema["properties"]["instances"]
        instances["items"] = {"anyOf": [instances["items"], {"type": ["string", "array"]}]}

    def to_requests(self, settings: Settings) -> list[Request]:
        requests = (instance.to_requests(settings)[0] for instance in self.instances)
        return [replace(request, field=f"instances[{index}]") for index, request in enumerate(requests)]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> VertexResponse:
        return self.to_mixed_response(outputs, [settings] * len(outputs))

    def to_mixed_response(self, outputs: Sequence[RequestOutput], settings: Sequence[Settings]) -> VertexResponse:
        predictions, at = [], 0
        for instance in self.instances:
            own = slice(at, at := at + instance.num_replies)
            response = instance.to_mixed_response(outputs[own], settings[own])
            is_listed = instance.batch is not None or settings[own.start].reply_format == "objects"
            predictions.append(unlisted(response) if is_listed else response)  # the model's own JSON stays whole
        return {"predictions": predictions}


def instance_payloads(body: Json, settings: Settings, has_hooks: bool = False) -> list[Json]:
    """Return a handler's payload for each instance, with what stands beside `instances` merged in.

    Unknown keys there are passed on only to hooks. They are otherwise ignored, because a host may have added them.
    """
    instances, shared = body.get("instances"), _object(body.get("parameters"), "parameters")
    if not isinstance(instances, list) or not instances:
        raise InputError("instances", f"should be a list of prompts or payloads; got {brief(instances)}.")
    if len(instances) > (most := settings.max_inputs):
        raise InputError("instances", f"has {len(instances):,} items, and the limit (max_inputs) is {most:,}.")
    names = (name for name in body if name in _FOR_EACH_INSTANCE or (has_hooks and name not in _NOT_SHARED))
    beside, payloads = {name: body[name] for name in names}, []
    for index, instance in enumerate(instances):
        payload = instance if isinstance(instance, dict) else {"inputs": instance}
        own = _object(payload.get("parameters"), f"instances[{index}].parameters")
        inherited = {name: value for name, value in shared.items() if payload.get(name) is None}
        taken = {*own, *(["model"] if payload.get("adapter_id") or own.get("adapter_id") else ())}
        payload = {name: value for name, value in beside.items() if name not in taken} | payload
        payloads.append(payload | {"parameters": inherited | own})
    return payloads


def to_predictions(replies: Sequence[Any]) -> VertexResponse:
    return {"predictions": list(map(unlisted, replies))}


def _object(value: object, field: str) -> Json:
    if not isinstance(value, dict | None):
        raise InputError(field, f"should be an object; got {brief(value)}.")
    return value or {}
