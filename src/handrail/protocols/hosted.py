"""The handler's payloads as they arrive over HTTP: by themselves, or as Vertex AI's `instances`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import InputError
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.validation import brief
from handrail.protocols.exchange import Context, Exchange, Json, parse_object
from handrail.protocols.handler import Call, parse_call, streamable
from handrail.protocols.handler_replies import whole_reply
from handrail.protocols.tgi_stream import TokenStream


def parse_payload(body: Mapping[str, Any], context: Context) -> Exchange:
    call = parse_call(body, context.settings)

    def whole(completions: Sequence[RequestOutput]) -> Any:
        return whole_reply(call, completions, context.settings)

    if not call.stream:
        return Exchange(call.queries, whole)
    query = streamable(call)
    return Exchange((query,), whole, TokenStream(query.params, lambda done: done.text))


def instance_payloads(body: Mapping[str, Any], most: int) -> list[Json]:
    """An instance is a prompt or a payload. Its own parameters win over those beside `instances`."""
    instances, shared = body.get("instances"), parse_object(body.get("parameters"), "parameters")
    if not isinstance(instances, list) or not instances:
        raise InputError("instances", f"should be a list of prompts or payloads; got {brief(instances)}.")
    if len(instances) > most:
        raise InputError("instances", f"has {len(instances):,} items, and the limit (max_inputs) is {most:,}.")
    payloads = []
    for index, instance in enumerate(instances):
        payload = instance if isinstance(instance, dict) else {"inputs": instance}
        own = parse_object(payload.get("parameters"), f"instances[{index}].parameters")
        inherited = {name: value for name, value in shared.items() if payload.get(name) is None}
        payloads.append(payload | {"parameters": {**inherited, **own}})
    return payloads


def parse_instances(body: Mapping[str, Any], context: Context) -> Exchange:
    payloads = instance_payloads(body, context.settings.max_inputs)
    queries = tuple(_instance(payload, context, f"instances[{index}]") for index, payload in enumerate(payloads))

    def whole(completions: Sequence[RequestOutput]) -> Json:
        calls = (Call((query,)) for query in queries)
        replies = [whole_reply(call, [one], context.settings) for call, one in zip(calls, completions, strict=True)]
        return {"predictions": [prediction(reply) for reply in replies]}

    return Exchange(queries, whole)


def prediction(reply: Any) -> Any:
    """An instance has one prompt, so its reply needs no list around it."""
    return reply[0] if isinstance(reply, list) and len(reply) == 1 else reply


def _instance(payload: Json, context: Context, field: str) -> Request:
    check_cancelled()  # shared parameters are parsed again for each instance
    try:
        call = parse_call(payload, context.settings)
    except InputError as error:
        raise InputError(f"{field}.{error.field}", error.problem) from None
    if call.stream or len(call.queries) > 1:
        raise InputError(field, "should hold one prompt, and cannot be streamed. Give each prompt its own instance.")
    return replace(call.queries[0], field=field)
