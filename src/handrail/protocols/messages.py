"""Chat messages as people and libraries write them: OpenAI's shape, content parts, and ShareGPT's from/value."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Tag, TypeAdapter, ValidationError, WithJsonSchema, model_validator
from pydantic_core import from_json

from handrail.core.errors import InputError, suggest
from handrail.core.json_values import Json
from handrail.core.prompt import FunctionCall, Image, Message, MessageToolCall, Role
from handrail.core.settings import Settings
from handrail.core.validation import brief, check_unicode
from handrail.protocols.base import RequestModel, String, expect, input_error, json_type, one_of
from handrail.protocols.images import PART_TYPES, ImagePart, attach, to_images, with_images
from handrail.protocols.results import readable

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
_CONTENT = "a string or a list of parts"


def _known_role(value: object) -> str:
    if isinstance(value, str) and value.lower() in _ROLES:
        return _ROLES[value.lower()]
    hint = suggest(value, set(_ROLES.values())) if isinstance(value, str) else ""
    raise InputError("", f"should be system, user, assistant or tool; got {brief(value)}.{hint}")


def parse_arguments(text: str) -> Json:
    """Parse a tool call's arguments into an object, without ever failing.

    If the token limit cut the JSON short, the complete arguments are kept. Text that is no JSON object becomes the
    value of the key `arguments`.
    """
    with suppress(ValueError):
        if isinstance(arguments := from_json(text.strip() or "{}", allow_partial=True), dict | None):
            return arguments or {}
    return {"arguments": text}


def _json_object(value: object) -> Any:
    try:
        parsed = parse_arguments(value) if isinstance(value, str) else value or {}
        if isinstance(parsed, dict):
            return json.loads(check_unicode(json.dumps(parsed, ensure_ascii=False)))  # a copy in JSON's own types
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError("should be a JSON object")


def not_empty(messages: Sequence[object]) -> Sequence[object]:
    if not messages:
        raise InputError("", "is empty. Send at least one message.")
    return messages


class TextPart(RequestModel):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: String

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if (kind := given.pop("type", "text")) == "refusal":  # another model refused earlier in the chat
            return {"text": given.get("refusal")}
        if kind not in ("text", "input_text", "output_text"):
            raise InputError("", f"is of type {brief(kind)}, and only text and images are supported. Remove the part.")
        return given


def _part_type(part: object) -> str | None:
    return "<image>" if isinstance(part, Mapping) and part.get("type") in PART_TYPES else json_type(part)


ContentPart = Annotated[
    Annotated[String, Tag("<string>")] | Annotated[TextPart, Tag("<object>")] | Annotated[ImagePart, Tag("<image>")],
    one_of("a string or a part", _part_type),
]
Content = Annotated[
    Annotated[String, Tag("<string>")] | Annotated[list[ContentPart], Field(fail_fast=True), Tag("<array>")],
    one_of(_CONTENT),
]
ResultContent = Annotated[Content, BeforeValidator(readable)]
Arguments = Annotated[Json, BeforeValidator(_json_object), WithJsonSchema({"type": ["string", "object"]})]


def to_turn(role: Role, content: str | Sequence[object] | None, field: str, separator: str = "") -> Message:
    """Build one message from the text and image parts of `content`, and skip any other part.

    `separator` goes between two texts that have no image between them.
    """
    texts, images, length, gap = [], [], 0, ""
    for index, part in enumerate([content] if isinstance(content, str) else content or ()):
        if isinstance(part, ImagePart):
            images.append(Image(part.source, f"{field}[{index}]", length))
            gap = ""
        elif isinstance(part, str | TextPart):
            texts.append(gap + (part if isinstance(part, str) else part.text))
            length, gap = length + len(texts[-1]), separator
    return with_images(Message(role=role, content="".join(texts)), images)


def tool_call(id: str, name: str, arguments: Json) -> MessageToolCall:
    return MessageToolCall(id=id, type="function", function=FunctionCall(name=name, arguments=arguments))


class ChatFunctionCall(RequestModel):
    arguments: Arguments
    name: String


class ChatToolCall(RequestModel):
    function: ChatFunctionCall
    id: String | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_function(cls, call: object) -> Json:
        """Find the call's name and arguments, which some libraries put in the call itself and not under `function`."""
        if isinstance(call, Mapping) and isinstance(function := call.get("function", call), Mapping):
            return {"function": function, "id": call.get("id") or None}
        raise ValueError("should hold a function with a name and arguments")

    def to_tool_call(self, index: int) -> MessageToolCall:
        return tool_call(self.id or f"call{index:05}", self.function.name, self.function.arguments)


class ChatMessage(RequestModel):
    expected = "a message with a role and content"

    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_known_role)]
    tool_calls: Annotated[list[ChatToolCall], Field(fail_fast=True), expect(list | tuple, "a list")] | None = None
    content: Content | None = None
    tool_call_id: String | None = None
    name: String | None = None
    reasoning_content: String | None = None
    images: Any = Field(None, description="Base64 or URLs of images that come before the content.")

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if given.get("audio"):
            raise InputError("audio", "is not supported, as only text and images are. Remove it.")
        if given.get("role") == "tool" and "content" in given:
            given["content"] = readable(given["content"])
        given.setdefault("images", given.get("image"))
        thoughts = (given.get(key) for key in ("reasoning", "thinking"))  # vLLM's and Ollama's names for a thought
        given.setdefault("reasoning_content", next((text for text in thoughts if text and isinstance(text, str)), None))
        return {"content": given.get("value"), **given, "role": given.get("role") or given.get("from")}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise InputError("tool_calls", "belongs in a message whose role is assistant.")
        if self.content is None and self.images is None and not (self.tool_calls or self.reasoning_content):
            raise InputError("content", f"should be {_CONTENT}; got None.")
        return self

    def to_message(self, field: str) -> Message:
        turn = to_turn(_ROLES[self.role], self.content, f"{field}.content")
        [message] = attach([turn], to_images(self.images, f"{field}.images"))
        if self.tool_calls:
            message["tool_calls"] = [call.to_tool_call(index) for index, call in enumerate(self.tool_calls)]
        for key in ("tool_call_id", "name", "reasoning_content"):
            if (value := getattr(self, key)) is not None:
                message[key] = value
        return message


Messages = Annotated[
    list[ChatMessage],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(not_empty),
    expect(list | tuple, "a list of messages, each with a role and content"),
]
_MESSAGES: TypeAdapter[list[ChatMessage]] = TypeAdapter(Messages)


def to_messages(messages: Sequence[ChatMessage], field: str) -> tuple[Message, ...]:
    return tuple(message.to_message(f"{field}[{index}]") for index, message in enumerate(messages))


def parse_messages(value: object, field: str) -> tuple[Message, ...]:
    try:
        return to_messages(_MESSAGES.validate_python(value), field)
    except ValidationError as error:
        raise input_error(error, field) from None


def join_turns(parts: Iterable[Message]) -> tuple[Message, ...]:
    """Merge each run of assistant messages into one message.

    Some APIs list a thought, text and calls as separate items, while a chat template takes them as one turn.
    """
    messages: list[Message] = []
    for role, group in groupby(parts, lambda part: part["role"]):
        run = list(group)
        messages += [_one_turn(run)] if role == "assistant" else run
    return tuple(messages)


def _one_turn(parts: Sequence[Message]) -> Message:
    text, images = "", []
    for part in parts:
        text += "\n\n" if text and part["content"] else ""
        images += [replace(image, offset=len(text) + image.offset) for image in part.get("images", ())]
        text += part["content"]
    turn = with_images(Message(role="assistant", content=text), images)
    if thoughts := [thought for part in parts if (thought := part.get("reasoning_content"))]:
        turn["reasoning_content"] = "\n\n".join(thoughts)
    if calls := [call for part in parts for call in part.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn
