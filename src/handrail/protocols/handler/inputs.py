"""The `inputs` of a handler's payload: the forms that they may take, and the prompt that each form becomes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeGuard, get_args

from pydantic import AfterValidator, Field, Tag

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Image, Role, Text
from handrail.core.prompt_template import field_names, text_field
from handrail.core.settings import Settings
from handrail.protocols.base import (
    String,
    one_of,
    parse_text,
)
from handrail.protocols.images import (
    attach,
    has_images,
    split_markdown,
    take_images,
)
from handrail.protocols.messages import Messages, parse_messages, to_messages

# The keys under which callers send the text that goes with an image.
TEXT_KEYS = ("text", "prompt", "question", "query", "instruction", "input", "inputs")


def is_batch(inputs: object) -> TypeGuard[Sequence[object]]:
    """Return whether `inputs` is a list of prompts. A list of messages is not, as it is one chat."""
    return isinstance(inputs, list | tuple) and bool(inputs) and not _is_message(inputs[0])


def holds_chat(fields: Mapping[str, Any], settings: Settings) -> bool:
    """Return whether an input object has a chat under `messages`, and `prompt_template` no field of that name."""
    messages = fields.get("messages")
    is_chat = isinstance(messages, list | tuple) and bool(messages) and _is_message(messages[0])
    return is_chat and "messages" not in field_names(settings.prompt_template)


def _is_message(value: object) -> bool:
    """Return whether a value is a chat message, and not an object of template fields.

    One key does not decide it, because fields may share a key with messages. An email has `from`, for example.
    """
    if not isinstance(value, Mapping):
        return False
    if "role" in value:
        return "content" in value or value["role"] in get_args(Role)
    return value.keys() >= {"from", "value"} or value.keys() <= {"content"}


def _not_empty(fields: Json) -> Json:
    if not fields:
        raise InputError("", "is empty. Send some text.")
    return fields


def _not_blank(text: str) -> str:
    if not text.strip():
        raise InputError("", "is empty. Send some text.")
    return text


_PROMPT = "a string or a list of messages"
Prompt = Annotated[
    Annotated[String, AfterValidator(_not_blank), Tag("<string>")]
    | Annotated[Messages, Tag("<array>")]
    | Annotated[Json, AfterValidator(_not_empty), Tag("<object>")],
    one_of(_PROMPT),
]
Inputs = Annotated[
    Annotated[Prompt, Tag("<one>")] | Annotated[list[Prompt], Field(min_length=1, fail_fast=True), Tag("<batch>")],
    one_of(_PROMPT, lambda inputs: "<batch>" if is_batch(inputs) else "<one>"),
]


def to_prompt(prompt: Any, shared: Json, field: str, settings: Settings) -> Text | Chat:
    """Convert one validated input into a prompt. `shared` holds the fields and images sent beside `inputs`."""
    fields, images = take_images(shared, "", settings)
    if isinstance(prompt, list):
        return Chat(attach(to_messages(prompt, field), images), fields=fields)
    if isinstance(prompt, str):
        text, inline = split_markdown(prompt, field, settings, addresses=bool(settings.image_hosts))
        return Text(text, fields, images=(*images, *inline))
    own, own_images = take_images(prompt, f"{field}.", settings)
    if has_images(shared | prompt, settings):
        return _prompt_with_images(fields | own, [*images, *own_images], field, settings)
    if own.keys() == {"messages"} and holds_chat(own, settings):  # one item of a list of inputs
        return Chat(parse_messages(own["messages"], f"{field}.messages"), fields=fields)
    return Text("", fields | own)


def _prompt_with_images(fields: Json, images: list[Image], field: str, settings: Settings) -> Text | Chat:
    """Build the prompt for an input object that has images, taking its text or messages from the other keys.

    If it is unclear which key holds the text, the keys stay fields, for a template or a hook to use.
    """
    template, names = settings.prompt_template, field_names(settings.prompt_template)
    free = {name: value for name, value in fields.items() if name not in names and value not in (None, "")}
    if free.keys() == {"messages"}:
        return Chat(attach(parse_messages(fields.pop("messages"), f"{field}.messages"), images), fields=fields)
    key = next((key for key in TEXT_KEYS if key in free), None)
    has_place = text_field(template, fields) if template else len(free) == 1
    text = parse_text(free[key], f"{field}.{key}") if key and has_place else ""
    if not (images or free or (template and fields)):
        raise InputError(field, "is empty. Send an image or some text.")
    return Text(text, fields if template else free, images=tuple(images))
