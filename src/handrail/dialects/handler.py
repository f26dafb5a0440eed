"""The handler's payloads and replies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from handrail.core.errors import InputError, suggest
from handrail.core.events import Completion
from handrail.core.query import Chat, Query, Text
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.dialects.details import details_json
from handrail.dialects.messages import parse_messages, parse_text
from handrail.dialects.parameters import PARAMETER_NAMES, parse_parameters

# `options` and `model` are what Hub and OpenAI-style clients send to whatever serves them.
_KEYS = ("inputs", "messages", "parameters", "stream", "options", "model")
_BOOLEAN = TypeAdapter(bool)


@dataclass(frozen=True, slots=True)
class Call:
    queries: tuple[Query, ...]
    stream: bool = False  # the payload asks for a stream


def parse_call(payload: object, settings: Settings) -> Call:
    if not isinstance(payload, Mapping):
        raise InputError("payload", f'should be an object such as {{"inputs": "Hello"}}; got {brief(payload)}.')
    prompts = _prompts(payload)
    parameters, grammar = parse_parameters(_gathered_parameters(payload))
    # After the caller's own text, the reply's leading space is part of the sentence.
    queries = (
        Query(
            prompt,
            parameters,
            grammar,
            strip=not (parameters.return_full_text and isinstance(prompt, Text)),
            field=field,
        )
        for field, prompt in prompts.items()
    )
    try:
        return Call(tuple(queries), _BOOLEAN.validate_python(payload.get("stream") or False))
    except ValidationError:
        raise InputError("stream", f"should be true or false; got {brief(payload['stream'])}.") from None


def streamable(call: Call) -> Query:
    """The call's one query, if its reply can be streamed."""
    query, *others = call.queries
    if others:
        raise InputError("inputs", f"has {len(call.queries)} prompts, and a stream takes one. Stream each by itself.")
    if (query.parameters.best_of or 1) > 1:
        raise InputError("best_of", "cannot be streamed, as the best is known only at the end. Remove it.")
    if query.parameters.decoder_input_details:
        raise InputError("decoder_input_details", "cannot be streamed. Remove it.")
    return query


def echo(query: Query) -> str:
    """What `return_full_text` puts before the new text."""
    match query.prompt:
        case Text(text) if query.parameters.return_full_text:
            return text
        case Chat(messages) if query.parameters.return_full_text:
            return "".join(f"{message.content}\n" for message in messages)
    return ""


def reply_json(query: Query, completion: Completion) -> dict[str, Any]:
    reply = {
        "generated_text": echo(query) + completion.text,
        "finish_reason": completion.finish_reason,
        "generated_tokens": len(completion.tokens),
        "input_length": completion.prompt_tokens,
        "output_length": len(completion.tokens),
    }
    asked = query.parameters
    if asked.details or asked.decoder_input_details or asked.top_n_tokens:
        reply["details"] = details_json(completion) | {"cached_tokens": completion.cached_tokens}
    return reply


def _prompts(payload: Mapping[str, Any]) -> dict[str, Text | Chat]:
    """By the name that errors give each."""
    inputs, messages = payload.get("inputs"), payload.get("messages")
    if messages is not None:
        if inputs:  # an empty one gets past hosts that insist on the key
            raise InputError("inputs", "came together with messages. Send one of them.")
        return {"messages": Chat(parse_messages(messages, "messages"))}
    if inputs is None:
        raise InputError(
            "inputs", 'is missing. Send {"inputs": ...} with a string, a list of messages or a list of those.'
        )
    if isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], Mapping):
        return {f"inputs[{index}]": parse_prompt(item, f"inputs[{index}]") for index, item in enumerate(inputs)}
    return {"inputs": parse_prompt(inputs, "inputs")}


def parse_prompt(value: object, field: str) -> Text | Chat:
    if isinstance(value, list | tuple):
        return Chat(parse_messages(value, field))
    if not isinstance(value, str):
        raise InputError(field, f"should be a string or a list of messages; got {brief(value)}.")
    if not value.strip():
        raise InputError(field, "is empty. Send some text.")
    return Text(parse_text(value, field))


def _gathered_parameters(payload: Mapping[str, Any]) -> object:
    """Parameters beside `inputs`, where OpenAI-style callers put them, count as well."""
    inner = payload.get("parameters")
    outer = {name: value for name, value in payload.items() if name not in _KEYS and value is not None}
    if not outer or not isinstance(inner, Mapping | None):
        return inner
    for name, value in outer.items():
        if name not in PARAMETER_NAMES and (hint := suggest(str(name), _KEYS[:4])):
            raise InputError(str(name)[:60], f"is not a part of the payload.{hint}")
        if inner and inner.get(name) not in (None, value):
            raise InputError(name, "is given both in parameters and beside them, with different values. Send one.")
    return {**(inner or {}), **outer}
