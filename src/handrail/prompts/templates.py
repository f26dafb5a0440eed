"""The two kinds of template, and the shapes in which they want their messages."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

from handrail.core.errors import LoadError
from handrail.core.prompt import Message, MessageToolCall, Tool
from handrail.prompts import sandbox

Json = dict[str, Any]
INPUT = "{input}"
_SHAREGPT = {"user": "human", "assistant": "gpt"}


class Template(Protocol):
    source: str

    def render(self, messages: list[Json], tools: list[Json] | None, prompt: bool, arguments: Json) -> str:
        """`prompt`: open an assistant turn at the end. May raise anything: a template is the model's own code."""


class Jinja:
    """The model's own template, with the variables that transformers gives it."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.source = source
        self._apply = tokenizer.apply_chat_template
        self._defaults = {"documents": None, **tokenizer.special_tokens_map}

    def render(self, messages: list[Json], tools: list[Json] | None, prompt: bool, arguments: Json) -> str:
        variables = {"tools": tools, "add_generation_prompt": prompt, **arguments}
        if not self._apply.__module__.startswith("transformers."):  # the repo's trusted code has a way of its own
            return str(self._apply(messages, chat_template=self.source, tokenize=False, **variables))
        return sandbox.render(self._compiled, self._defaults | variables | {"messages": messages})

    @cached_property
    def _compiled(self) -> Any:
        return sandbox.compile_template(self.source)


class Literally:
    """The `prompt_template` setting: it wraps each user turn, and the end token closes each answer."""

    def __init__(self, source: str, end: str) -> None:
        self.source = source
        self._end = end

    def render(self, messages: list[Json], tools: list[Json] | None, prompt: bool, arguments: Json) -> str:
        if any(message["role"] != ("user", "assistant")[at % 2] for at, message in enumerate(messages)):
            raise ValueError("roles must alternate")
        return "".join(
            message["content"] + self._end if at % 2 else self.source.replace(INPUT, message["content"])
            for at, message in enumerate(messages)
        )


def named_sources(chat_template: Any) -> tuple[str | None, str | None]:
    """The template for plain chats, and the one for chats with tools if that is another."""
    if isinstance(chat_template, list):
        chat_template = {entry["name"]: entry["template"] for entry in chat_template}
    if not chat_template or isinstance(chat_template, str):
        return chat_template or None, None
    if len(chat_template) == 1:
        return next(iter(chat_template.values())), None
    if "default" not in chat_template:
        names = ", ".join(sorted(chat_template))
        raise LoadError(f"The model has several chat templates ({names}). Name the one to use `default`.")
    return chat_template["default"], chat_template.get("tool_use")


def reserved_arguments(tokenizer: Any) -> frozenset[str]:
    """Names that would steer transformers or replace a control token, rather than reach the template."""
    options = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
    return frozenset({*options, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages", "conversations", "self"})


def describe(tool: Tool) -> Json:
    """A tool in OpenAI's shape, which is the one that templates read."""
    function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True, slots=True)
class Shape:
    """How a template wants a message spelt."""

    keys: Literal["role", "sharegpt", "from", "parts"] = "role"
    text_arguments: bool = False  # a call's arguments as JSON text, not as an object

    def spell(self, messages: Sequence[Message], hide: Callable[[Any, str], Any]) -> list[Json]:
        """`hide(value, role)` is applied to all that the caller wrote."""
        return [self._spell(message, hide) for message in messages]

    def _spell(self, message: Message, hide: Callable[[Any, str], Any]) -> Json:
        role, content = message["role"], hide(message["content"], message["role"])
        spelt: Json = {
            "role": role,
            "content": [{"type": "text", "text": content}] if self.keys == "parts" else content,
        }
        if self.keys in ("sharegpt", "from"):
            speaker = _SHAREGPT.get(role, role) if self.keys == "sharegpt" else role
            spelt |= {"role": speaker, "from": speaker, "value": content}
        extras: Json = {key: value for key, value in message.items() if key not in spelt}
        if role == "tool":
            extras.setdefault("tool_call_id", "")
        if "reasoning_content" in message:
            extras["thinking"] = message["reasoning_content"]
        if self.text_arguments and "tool_calls" in message:
            extras["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return spelt | {key: hide(value, "user") for key, value in extras.items()}


def _with_text_arguments(call: MessageToolCall) -> Json:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
