"""What a caller asks for, in no dialect's terms and before any tokenizer has seen it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from handrail.core.parameters import Parameters

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, as text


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


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: tuple[int, ...]


Prompt = Text | RawText | Chat | TokenIds


@dataclass(frozen=True, slots=True)
class Grammar:
    """The form that a reply must take. `value` is a schema, a pattern, strings to choose from, or Lark source."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "lark"]
    value: Any = None
    field: str = "grammar"  # what the caller named it, for errors


@dataclass(frozen=True, slots=True)
class Query:
    """One prompt, for one reply."""

    prompt: Prompt
    parameters: Parameters = field(default_factory=Parameters)
    grammar: Grammar | None = None
    strip: bool = True  # drop whitespace around the reply
    split_reasoning: bool = False  # report <think> spans apart from the text
    fill_context: bool = False  # with no token limit given or set, use all the room left rather than 512
    field: str = "inputs"  # what the caller named the prompt, for errors
