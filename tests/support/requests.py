"""Requests as the service and the engine get them, made without a tokenizer."""

from dataclasses import replace

from handrail.core.engine_request import EngineRequest
from handrail.protocols.handler import HandlerRequest


def request_for(token_ids, max_new_tokens=1, eos_token_ids=(), constraint=None, **params):
    request = EngineRequest.from_token_ids(token_ids, max_new_tokens, **params)
    return replace(request, eos_token_ids=frozenset(eos_token_ids), constraint=constraint)


def tool_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_payload(payload, settings):
    return HandlerRequest.parse(payload, settings).with_stream(False).to_requests(settings)
