"""Chat messages as people and libraries write them: OpenAI's shape, content parts, and ShareGPT's from/value."""

import json
from collections.abc import Mapping
from typing import Any

from handrail.core.errors import InputError, suggest
from handrail.core.prompt import Message, MessageToolCall, Role
from handrail.core.validation import brief, check_unicode

_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def parse_messages(value: object, field: str) -> tuple[Message, ...]:
    if not isinstance(value, list | tuple):
        raise InputError(field, f"should be a list of messages, each with a role and content; got {brief(value)}.")
    if not value:
        raise InputError(field, "is empty. Send at least one message.")
    return tuple(_message(item, f"{field}[{index}]") for index, item in enumerate(value))


def parse_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise InputError(field, f"should be a string; got {brief(value)}.")
    try:
        return check_unicode(value)
    except ValueError as error:
        raise InputError(field, f"{error}.") from None


def _message(item: object, field: str) -> Message:
    if not isinstance(item, Mapping):
        raise InputError(field, f"should be a message with a role and content; got {brief(item)}.")
    role = _role(item.get("role") or item.get("from"), f"{field}.role")
    calls = _tool_calls(item.get("tool_calls"), f"{field}.tool_calls")
    if calls and role != "assistant":
        raise InputError(f"{field}.tool_calls", "belongs in a message whose role is assistant.")
    if media := next((key for key in ("images", "image", "audio") if item.get(key)), None):
        raise InputError(f"{field}.{media}", "is not supported, as only text is. Remove it.")
    content = item.get("value") if item.get("content") is None else item["content"]
    text = "" if content is None and calls else _content(content, f"{field}.content")
    message = Message(role=role, content=text)
    if calls:
        message["tool_calls"] = calls
    for key in ("tool_call_id", "name", "reasoning_content"):
        if item.get(key) is not None:
            message[key] = parse_text(item[key], f"{field}.{key}")
    return message


def _role(value: object, field: str) -> Role:
    if isinstance(value, str) and value.lower() in _ROLES:
        return _ROLES[value.lower()]
    hint = suggest(value, set(_ROLES.values())) if isinstance(value, str) else ""
    raise InputError(field, f"should be system, user, assistant or tool; got {brief(value)}.{hint}")


def _content(value: object, field: str) -> str:
    if isinstance(value, list | tuple):
        return "".join(_part(part, f"{field}[{index}]") for index, part in enumerate(value))
    if isinstance(value, str):
        return parse_text(value, field)
    raise InputError(field, f"should be a string or a list of text parts; got {brief(value)}.")


def _part(part: object, field: str) -> str:
    if not isinstance(part, Mapping):
        return parse_text(part, field)
    if part.get("type", "text") not in _TEXT_PARTS:
        raise InputError(field, f"is of type {brief(part['type'])}, and only text is supported. Remove the part.")
    return parse_text(part.get("text"), f"{field}.text")


def _tool_calls(value: object, field: str) -> list[MessageToolCall]:
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise InputError(field, f"should be a list; got {brief(value)}.")
    return [_tool_call(call, f"{field}[{index}]", index) for index, call in enumerate(value)]


def _tool_call(call: Any, field: str, index: int) -> MessageToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(field, f"should hold a function with a name and arguments; got {brief(call)}.")
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = check_unicode(json.dumps(parsed, ensure_ascii=False)) if isinstance(parsed, dict) else None
    except (TypeError, ValueError, RecursionError):
        text = None
    if text is None:
        raise InputError(f"{field}.function.arguments", f"should be a JSON object; got {brief(arguments)}.")
    return {
        "id": parse_text(call.get("id") or f"call{index:05}", f"{field}.id"),
        "type": "function",
        "function": {"name": parse_text(function.get("name"), f"{field}.function.name"), "arguments": json.loads(text)},
    }
