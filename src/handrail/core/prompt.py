"""What a caller asks about, in no protocol's terms and before any tokenizer has seen it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a streamed reply, a piece of the `index`th call. Only its first piece has the id and the name."""

    id: str
    name: str
    arguments: str  # a JSON object, as text
    index: int = 0


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: str | None = None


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
    """A string that the settings and the template decide how to format."""

    text: str


@dataclass(frozen=True, slots=True)
class RawText:
    """A string that the caller has formatted: control tokens in it are meant."""

    text: str


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tool_use: ToolUse | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_continued(self) -> bool:
        """Whether the reply goes on with the last turn, rather than opening one."""
        return self.messages[-1].role == "assistant" and not self.messages[-1].tool_calls


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: tuple[int, ...]


Prompt = Text | RawText | Chat | TokenIds
