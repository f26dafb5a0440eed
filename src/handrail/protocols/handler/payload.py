"""Reads a payload before validation, and moves the keys that callers put in many places to one standard place."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from handrail.core.errors import InputError, suggest
from handrail.core.json_values import Json
from handrail.core.prompt_template import INPUT, example, field_names
from handrail.core.settings import Settings
from handrail.protocols.base import (
    parse_text,
    unknown_field,
)
from handrail.protocols.handler.inputs import TEXT_KEYS, holds_chat, is_batch
from handrail.protocols.hints import route_hint, with_advice
from handrail.protocols.images import (
    IMAGE_KEYS,
    has_images,
    holds_images,
    is_image,
)
from handrail.protocols.tgi import OTHER_NAMES

_KEYS = ("inputs", "messages", "parameters", "stream")
_CLIENT_KEYS = ("options", "model", "user")  # the Hub's and OpenAI's clients send these to any server
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls")
_BOOLEAN = TypeAdapter(bool)


def normalize_payload(given: Json, parameter_names: frozenset[str], settings: Settings) -> Json:
    """Return the payload with all parameters under `parameters`, and the template's fields under `<fields>`.

    This changes `given` in place. It refuses a payload with no prompt, or with more prompts than `max_inputs`.
    """
    names = field_names(settings.prompt_template)
    _lift_messages(given, settings)
    with_images = _pop_image_fields(given, parameter_names, settings)
    has_text = given.get("messages") or (given.get("inputs") and not isinstance(given["inputs"], Mapping))
    beside = set(names) - {*_KEYS, *([INPUT] if has_text else ())}
    fields = with_images | {name: given.pop(name) for name in names if name in beside and name in given}
    if given.get("store") is False:  # a server reads this, and keeps the request out of its captures
        del given["store"]
    if fields and not (given.get("inputs") or "messages" in given):
        given["inputs"], fields = fields, {}
    if INPUT in given and not given.keys() & {"inputs", "messages"}:  # as Vertex AI's samples spell it
        given["inputs"] = given.pop(INPUT)
    if "messages" in given:
        if given.pop("inputs", None):  # callers send an empty `inputs` to hosts that insist on the key
            raise InputError("inputs", "came together with messages. Send one of them.")
    elif "inputs" not in given:
        raise missing_inputs(given, settings)
    elif is_batch(inputs := given["inputs"]) and len(inputs) > settings.max_inputs:  # before they are validated
        problem = f"asks for {len(inputs):,} replies, and the limit (max_inputs) is {settings.max_inputs:,}."
        raise InputError("inputs", f"{problem} Split the call.")
    if isinstance(given.get("parameters", {}), Mapping):
        defaults = {"return_full_text": True} if settings.return_full_text else {}
        parameters = _gather_parameters(given, parameter_names, settings)
        given = {name: value for name, value in given.items() if name not in (*_TOOL_KEYS, "parameters")}
        given |= {name: parameters.pop(name) for name in _TOOL_KEYS if name in parameters}
        if parameters := defaults | _with_system_prompt(parameters):  # an empty object would be validated for nothing
            given["parameters"] = parameters
    return given | {"<fields>": fields}


def missing_inputs(keys: Collection[str], settings: Settings) -> InputError:
    """Return the error for a payload that has these keys and no prompt."""
    names = field_names(settings.prompt_template)
    wanted = '{"inputs": ...} with a string, a list of messages or a list of those'
    if len(names) > 1:
        wanted = f'{{"inputs": {example(names)}}}'
    other = f" You sent prompt.{route_hint('prompt', ())}" if "prompt" in keys else ""
    return InputError("inputs", f"is missing. Send {wanted}.{other}")


def own_payload_keys(payload: Mapping[str, Any], parameter_names: frozenset[str], settings: Settings) -> dict[str, str]:
    """Return the top-level keys that `normalize_payload` has no use for, with advice on those that look misspelt."""
    given = {name: value for name, value in payload.items() if value is not None}
    _pop_image_fields(given, parameter_names, settings)
    known = {*_KEYS, *_TOOL_KEYS, *parameter_names, *field_names(settings.prompt_template)}
    stands_for_inputs = () if given.keys() & {"inputs", "messages"} else (INPUT,)
    left = {name: value for name, value in payload.items() if name in given}
    own = with_advice(left, {*known, *_CLIENT_KEYS, *OTHER_NAMES, *stands_for_inputs}, known)
    return dict.fromkeys(own, "") if settings.ignore_unknown_parameters else own


def _lift_messages(payload: Json, settings: Settings) -> None:
    """Move a chat that came as `{"inputs": {"messages": ...}}` to the top level, with the keys that stand beside it."""
    inputs = payload.get("inputs")
    if not (isinstance(inputs, Mapping) and holds_chat(inputs, settings)) or has_images(inputs, settings):
        return
    del payload["inputs"]
    for name, value in inputs.items():
        if value is not None and payload.setdefault(name, value) != value:
            raise unknown_field(name, "is given both in inputs and beside it, with different values. Send one.")


def _with_system_prompt(parameters: Json) -> Json:
    """Return the parameters with `system`, which is Anthropic's name, under `system_prompt`."""
    system = parse_text(parameters.pop("system", ""), "system")
    if system and parameters.setdefault("system_prompt", system) != system:
        raise InputError("system", "means the same as system_prompt, but has another value. Send one of them.")
    return parameters


def _gather_parameters(payload: Json, names: frozenset[str], settings: Settings) -> Json:
    """Return the values under `parameters` together with those beside `inputs`, where OpenAI's clients put them."""
    inner = {name: value for name, value in payload.get("parameters", {}).items() if value is not None}
    outer = {name: value for name, value in payload.items() if name not in _KEYS + _CLIENT_KEYS}
    names = names | {"system", *_TOOL_KEYS}
    if settings.ignore_unknown_parameters:
        gathered = {name: value for name, value in (outer | inner).items() if name in names}
    else:
        fields = field_names(settings.prompt_template)
        if name := next((name for name in fields if name in inner and name not in names), None):
            raise InputError(name, "is a field of prompt_template, and no parameter. Put it in or beside inputs.")
        for name, value in outer.items():
            if name not in names and (hint := suggest(str(name), (*_KEYS, *fields))):
                raise unknown_field(name, f"is not a part of the payload.{hint}")
            if name in inner and inner[name] != value:
                problem = "is given both in parameters and beside them, with different values."
                raise unknown_field(name, f"{problem} Send one.")
        gathered = inner | outer
    # Values are clamped before validation, so that a clamp also rescues a value that is out of bounds.
    return {name: settings.clamped(name, value) for name, value in gathered.items()}


def _pop_image_fields(payload: Json, parameter_names: frozenset[str], settings: Settings) -> Json:
    """Remove and return the images, and the text for them, that a payload has outside `inputs`.

    Hand-written handlers put an image, its text and the parameters at any level, so this also tidies the payload in
    place. An input that is a bare image becomes an object, and parameters inside `inputs` move out of it.
    """
    inputs, names = payload.get("inputs"), field_names(settings.prompt_template)
    items = inputs if is_batch(inputs) else [inputs]
    if has_image := any(map(is_image, items)):
        objects = [{"image": item} if is_image(item) else item for item in items]
        payload["inputs"] = objects if is_batch(inputs) else objects[0]
    elif isinstance(inputs, Mapping) and has_images(inputs, settings):
        inner = {name for name in inputs if name in {*parameter_names, "parameters"} - {*names, *payload}}
        payload |= {name: inputs[name] for name in inner if inputs[name] is not None}
        payload["inputs"], has_image = {name: value for name, value in inputs.items() if name not in inner}, True
    levels = [payload]
    if isinstance(payload.get("parameters"), Mapping):
        payload["parameters"] = dict(payload["parameters"])
        levels.append(payload["parameters"])

    def pop(keys: Iterable[str], wanted: Callable[[str, Any], bool]) -> Json:
        return {key: level.pop(key) for level in levels for key in keys if key in level and wanted(key, level[key])}

    fields = pop(IMAGE_KEYS, lambda key, value: holds_images(key, value, settings))
    if has_image or (fields and not (inputs or "messages" in payload)):
        fields |= pop(TEXT_KEYS, lambda key, value: key != "inputs" and isinstance(value, str))
    return fields


def stream_flag(value: object) -> bool:
    try:
        return _BOOLEAN.validate_python(value or False)
    except ValidationError:
        raise ValueError("should be true or false") from None


def wants_stream(payload: Mapping[str, Any]) -> bool:
    """Return whether an unvalidated payload asks for a stream. A `stream` that is no valid flag counts as true."""
    try:
        return stream_flag(payload.get("stream"))
    except ValueError:
        return True
