"""The kinds of prompt that a caller can send, independent of any protocol and not yet tokenised."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Self, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]  # a dict, as chat templates expect, although OpenAI's API sends JSON text


class MessageToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


@dataclass(frozen=True, slots=True)
class Image:
    """An image as it was sent. It is fetched, checked and decoded when its request is prepared."""

    source: Any = field(repr=False)  # a file's bytes, base64, a data or http URL, or a Pillow image; never a path
    name: str = "image"  # what the caller named it, for errors
    offset: int = 0  # how many characters of its message or text come before it

    def __deepcopy__(self, memo: object) -> Self:
        """Return the image itself, because copying a Pillow image would decode it."""
        return self


class Message(TypedDict):
    """One turn of a chat, in the shape that chat templates take.

    A protocol validates it, and leaves out the optional keys that have no value.
    """

    role: Role
    content: str
    name: NotRequired[str]
    images: NotRequired[list[Image]]  # in order, and never empty
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]  # never empty
    tool_call_id: NotRequired[str]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON Schema


@dataclass(frozen=True, slots=True)
class ToolUse:
    tools: tuple[Tool, ...]
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # with "required": the one tool to call
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Text:
    """A plain string, which the settings and the template format. `text` may be empty if `fields` are given."""

    text: str
    # Values for the fields of `prompt_template`, which may be Images or lists of Images.
    fields: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None  # replaces the setting `system_prompt`
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class RawText:
    """A string that the caller has already formatted. Special tokens in it are encoded as special tokens."""

    text: str
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tool_use: ToolUse | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None  # None leaves it to the template
    continue_final_message: bool = True  # applies only if the last message is the assistant's
    # The caller's name for `reasoning_effort`, for errors. With None, a template that ignores the effort is no error.
    effort_field: str | None = "reasoning_effort"
    fields: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    add_generation_prompt: bool = True  # ignored if the last message is continued
    system_suffix: str = ""  # appended to the first system message, whether the caller's or the operator's

    @property
    def is_continued(self) -> bool:
        """Whether the reply goes on with the last turn, rather than opening one."""
        last = self.messages[-1]
        return self.continue_final_message and last["role"] == "assistant" and "tool_calls" not in last


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: tuple[int, ...]


Prompt = Text | RawText | Chat | TokenIds


def has_own_system(prompt: Text | Chat) -> bool:
    """Return whether the prompt brings a system prompt or a system message, which replaces `system_prompt`."""
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return prompt.system_prompt is not None or any(message["role"] == "system" for message in messages)
