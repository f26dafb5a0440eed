"""The handler's payloads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from pydantic import TypeAdapter, ValidationError

from handrail.core.errors import InputError, suggest
from handrail.core.prompt import Chat, Text
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols.messages import parse_messages, parse_text
from handrail.protocols.parameters import PARAMETER_NAMES, parse_parameters

# `options` and `model` are what Hub and OpenAI-style clients send to whatever serves them.
_KEYS = ("inputs", "messages", "parameters", "stream", "options", "model")
_BOOLEAN = TypeAdapter(bool)


@dataclass(frozen=True, slots=True)
class Call:
    queries: tuple[Request, ...]
    stream: bool = False  # the payload asks for a stream
    batch: bool = False  # `inputs` is a list of prompts, if only of one


def parse_call(payload: object, settings: Settings) -> Call:
    if not isinstance(payload, Mapping):
        raise InputError("payload", f'should be an object such as {{"inputs": "Hello"}}; got {brief(payload)}.')
    prompts = _prompts(payload, settings.max_inputs)
    lenient = settings.ignore_unknown_parameters
    given = _gathered_parameters(payload, lenient)
    if settings.clamp and isinstance(given, Mapping):  # first, as a clamp also rescues a value that is out of bounds
        given = {name: settings.clamped(name, value) for name, value in given.items()}
    parameters, grammar = parse_parameters(given, ignore_unknown=lenient)
    # After the caller's own text, the reply's leading space is part of the sentence.
    queries = (
        Request(
            prompt,
            parameters,
            grammar,
            strip=settings.strip_reply and not (parameters.return_full_text and isinstance(prompt, Text)),
            field=field,
        )
        for field, prompt in prompts.items()
    )
    try:
        stream = _BOOLEAN.validate_python(payload.get("stream") or False)
    except ValidationError:
        raise InputError("stream", f"should be true or false; got {brief(payload['stream'])}.") from None
    return Call(tuple(queries), stream, is_batch(payload.get("inputs")))


def streamable(call: Call) -> Request:
    """The call's one query, if its reply can be streamed."""
    query, *others = call.queries
    if others:
        raise InputError("inputs", f"has {len(call.queries)} prompts, and a stream takes one. Stream each by itself.")
    if query.params.best_of > 1:
        raise InputError("best_of", "cannot be streamed, as the best is known only at the end. Remove it.")
    if query.params.decoder_input_details:
        raise InputError("decoder_input_details", "cannot be streamed. Remove it.")
    return replace(query, stream=True)


def wants_stream(payload: Mapping[str, Any]) -> bool:
    """Also true of a value that cannot be read as a flag, which `parse_call` refuses."""
    try:
        return _BOOLEAN.validate_python(payload.get("stream") or False)
    except ValidationError:
        return True


def is_batch(inputs: object) -> TypeGuard[Sequence[object]]:
    """A list of messages is one prompt."""
    return isinstance(inputs, list | tuple) and bool(inputs) and not isinstance(inputs[0], Mapping)


def _prompts(payload: Mapping[str, Any], most: int) -> dict[str, Text | Chat]:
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
    if is_batch(inputs):
        if len(inputs) > most:  # before any work is done for each
            problem = f"asks for {len(inputs):,} replies, and the limit (max_inputs) is {most:,}."
            raise InputError("inputs", f"{problem} Split the call.")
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


def _gathered_parameters(payload: Mapping[str, Any], lenient: bool) -> object:
    """Parameters beside `inputs`, where OpenAI-style callers put them, count as well."""
    inner = payload.get("parameters")
    outer = {name: value for name, value in payload.items() if name not in _KEYS and value is not None}
    if not outer or not isinstance(inner, Mapping | None):
        return inner
    if lenient:
        return outer | {name: value for name, value in (inner or {}).items() if value is not None}
    for name, value in outer.items():
        if name not in PARAMETER_NAMES and (hint := suggest(str(name), _KEYS[:4])):
            raise InputError(str(name)[:60], f"is not a part of the payload.{hint}")
        if inner and inner.get(name) not in (None, value):
            raise InputError(name, "is given both in parameters and beside them, with different values. Send one.")
    return {**(inner or {}), **outer}
