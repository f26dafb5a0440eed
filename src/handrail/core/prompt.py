"""What a caller asks about, in no protocol's terms and before any tokenizer has seen it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Self, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]  # an object, as templates take it, where OpenAI's API has JSON text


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
        """Copying a Pillow image would decode it."""
        return self


class Message(TypedDict):
    """A turn in the shape that chat templates take. A protocol validates it once, and leaves out what it lacks."""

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
    """A string that the settings and the template decide how to format. With `fields` it may be empty."""

    text: str
    fields: Mapping[str, Any] = field(default_factory=dict)  # for `prompt_template`; also Images, or lists of them
    system_prompt: str | None = None  # in place of the setting
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class RawText:
    """A string that the caller has formatted: control tokens in it are meant."""

    text: str
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tool_use: ToolUse | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None  # None leaves it to the template
    continue_final_message: bool = True  # if that is the assistant's
    effort_field: str | None = "reasoning_effort"  # the caller's name for it. None: a template need not read it
    fields: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    add_generation_prompt: bool = True  # unless it is continued
    system_suffix: str = ""  # ends the first system message, be that the caller's or the operator's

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
    """Whether the request puts something in the place of the setting `system_prompt`."""
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return prompt.system_prompt is not None or any(message["role"] == "system" for message in messages)
