"""Chat templates, and what each can do. That is found by probing: rendering small chats and looking for their words."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from jinja2 import Template

from handrail.core.errors import LoadError
from handrail.core.json_values import Json
from handrail.core.prompt import Message, MessageToolCall, ReasoningEffort, Tool
from handrail.core.prompt_template import field_names, fill, text_field
from handrail.outputs.call_grammar import common_prefix
from handrail.prompts import sandbox
from handrail.prompts.images import ImageFormat

_SHAREGPT = {"user": "human", "assistant": "gpt"}
# The template variables that control reasoning, each with a value for less reasoning and one for more.
_EFFORT_VARIABLES: Json = {
    "reasoning_effort": ("low", "high"),
    **dict.fromkeys(("enable_thinking", "thinking", "enable_reasoning"), (False, True)),
}
# The arguments of transformers' apply_chat_template, except `documents`, which a caller may set.
_OPTIONS = (
    "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize", "padding",
    "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
    "sanitize_control_tokens", "kwargs",
)  # fmt: skip

# Probe chats are made of words that occur in no template, so that they can be found in the rendered text.
_SYSTEM = Message(role="system", content="Zqsystem")
_USER = Message(role="user", content="Zquser")
_ANSWER = Message(role="assistant", content="Zqanswer")
_AGAIN = Message(role="user", content="Zqagain")
_TOOL = Tool("zqtool", "Zqpurpose", {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}})


def _call(id: str, name: str = "zqcalled") -> MessageToolCall:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": {"key": "zqvalue"}}}


def _result(call: MessageToolCall) -> Message:
    return Message(role="tool", content="Zqresult", name=_TOOL.name, tool_call_id=call["id"])


def _tool_round(*calls: MessageToolCall) -> list[Message]:
    return [_USER, Message(role="assistant", content="", tool_calls=list(calls)), *map(_result, calls)]


_CALL = _call("zq0000001")
_THINKER = Message(role="assistant", content="Zqanswer", reasoning_content="Zqthought")


class UnusableTemplateError(Exception):
    """A template drops the user's text in every message format, or exceeds the sandbox's limits on a small chat."""


class JinjaRenderer:
    """Renders a Jinja chat template with the variables that transformers gives it."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.source = source
        self._apply = getattr(tokenizer, "apply_chat_template", None)
        self._defaults = {"documents": None, **tokenizer.special_tokens_map}

    def render(self, messages: list[Json], tools: list[Json] | None, add_generation_prompt: bool, kwargs: Json) -> str:
        """Return the prompt for these messages. This may raise any exception, as a template is the model's own code."""
        variables = {"tools": tools, "add_generation_prompt": add_generation_prompt, **kwargs}
        # The tokenizer's class is the repo's trusted code, so let its own method render the chat.
        if self._apply and not self._apply.__module__.startswith("transformers."):
            return str(self._apply(messages, chat_template=self.source, tokenize=False, **variables))
        return sandbox.render(self._compiled, self._defaults | variables | {"messages": messages})

    @cached_property
    def _compiled(self) -> Template:
        return sandbox.compile_template(self.source)


class LiteralRenderer:
    """Renders a chat with the setting `prompt_template`, which wraps each user turn.

    The EOS token ends each answer. `render` reads two of its `kwargs`: `place` names the field that a user turn fills,
    and `values` fills the other fields.
    """

    def __init__(self, source: str, eos: str) -> None:
        self.source = source
        self._eos = eos
        self._place = text_field(source, {}) or field_names(source)[0]

    def render(self, messages: list[Json], tools: list[Json] | None, add_generation_prompt: bool, kwargs: Json) -> str:
        if any(message["role"] != ("user", "assistant")[at % 2] for at, message in enumerate(messages)):
            raise ValueError("roles must alternate")
        place, values = kwargs.get("place", self._place), kwargs.get("values", {})
        return "".join(
            message["content"] + self._eos if at % 2 else fill(self.source, values | {place: message["content"]})
            for at, message in enumerate(messages)
        )


@dataclass(frozen=True, slots=True)
class MessageFormat:
    """The shape in which a template expects its messages. The defaults suit most templates."""

    keys: Literal["role", "sharegpt", "from", "parts"] = "role"
    text_arguments: bool = False  # a call's arguments as JSON text, not as an object
    thought_part: bool = False  # a thought as the first part of the content, not under a key of its own

    def apply(self, message: Message) -> Json:
        role, content = message["role"], message["content"]
        formatted: Json = dict(message)
        if self.keys == "parts":
            formatted["content"] = [{"type": "text", "text": content}]
        elif self.keys != "role":
            speaker = _SHAREGPT.get(role, role) if self.keys == "sharegpt" else role
            formatted |= {"role": speaker, "from": speaker, "value": content}
        if role == "tool":
            formatted.setdefault("tool_call_id", "")
        if "reasoning_content" in message:
            thought = message["reasoning_content"]
            formatted |= dict.fromkeys(("reasoning", "thinking", "thought", "tool_plan"), thought)
            if self.thought_part:
                formatted["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]
        if self.text_arguments and "tool_calls" in message:
            formatted["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return formatted


def _with_text_arguments(call: MessageToolCall) -> Json:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """The features of a chat that a template renders. It refuses or drops those that are false."""

    system: bool
    system_anywhere: bool  # a system message is kept even if the chat does not end with a user turn
    late_system: bool  # a system message after the first message
    any_order: bool  # consecutive turns of one role, or an assistant turn first
    tools: bool
    bare_tools: bool  # tools without a description or parameters
    tool_calls: bool
    parallel_tool_calls: bool
    any_call_id: bool
    tool_results: bool


class ChatTemplate:
    """A chat template, with what probing has found out about it.

    An argument named `controls` maps the text of each control token to its id. `variables` are those that every request
    gives the template. A probe gets them only if it fails without them, as they may turn off what is being probed.
    """

    def __init__(
        self, renderer: JinjaRenderer | LiteralRenderer, variables: Json | None = None, *, needs_tools: bool = False
    ) -> None:
        self.renderer = renderer
        self._variables = variables or {}
        self.source = renderer.source
        self.is_literal = isinstance(renderer, LiteralRenderer)
        self._tools = [tool_json(_TOOL)] if needs_tools else None
        self._failure = "it leaves out the text of the messages"
        self.message_format = self._probe_message_format()
        self.supports = self._probe_capabilities()
        self.notes = tuple(self._notes())

    def samples(self) -> list[str]:
        """Return sample prompts that between them have every kind of turn."""
        return [self._probe(chat) for chat in ([_USER, _ANSWER, _AGAIN], [_SYSTEM, _USER], _tool_round(_CALL))]

    def first_turn(self, bos: str) -> str:
        return self._probe([_USER]).removeprefix(bos)

    def shows_images(self, format: ImageFormat) -> bool:
        """Return whether the template writes exactly one placeholder for an image part of a message."""
        return not self.is_literal and self._probe_with_image().count(format.placeholder) == 1

    @cached_property
    def supports_with_images(self) -> TemplateCapabilities:
        """The features of a chat that has images. Some templates refuse or drop a system message only there."""
        keeps_system = _SYSTEM["content"].lower() in self._probe_with_image(_SYSTEM).lower()
        return replace(self.supports, system=self.supports.system and keeps_system)

    def write_reply(self, message: Message, ends: Collection[str]) -> str:
        """Return the text that the model would generate for an assistant `message`, as the template spells it.

        The text runs from the end of the prompt to just before the first of `ends`. `message` must be made of probe
        words, which start with "Zq" or "zq".
        """
        tools = [tool_json(_TOOL)] if "tool_calls" in message and self.supports.tools else None
        arguments: Json = {"enable_thinking": True} if "reasoning_content" in message else {}
        try:
            asked, answered = (
                self._probe(chat, add_generation_prompt=len(chat) == 1, tools=tools, **arguments).partition("Zquser")[2]
                for chat in ([_USER], [_USER, message])
            )
        except UnusableTemplateError:  # the model has already loaded, and other chats may still render
            return ""
        shared = common_prefix(asked, answered)
        if shared != asked:  # if the prompt opens a thought, the two texts may diverge in the middle of a tag
            shared = re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)
        reply = answered.removeprefix(shared)
        last_word = max(reply.rfind("zq"), reply.rfind("Zq"), 0)
        return reply[: min((at for end in ends if (at := reply.find(end, last_word)) >= 0), default=None)]

    @cached_property
    def plain_turns(self) -> str:
        """The rendered text of sample chats that have neither thoughts nor tool calls."""
        chats = ([_SYSTEM, _USER], [_USER, _ANSWER, _AGAIN])
        return "".join(self._probe(chat, add_generation_prompt=False) for chat in chats)

    @cached_property
    def refuses_full_call(self) -> bool:
        """Whether the template fails on a turn that has a tool call, a thought and text all at once."""
        return self.supports.tool_calls and not self._probe([_USER, _THINKER | {"tool_calls": [_CALL]}, _result(_CALL)])

    def effort_arguments(self, effort: ReasoningEffort) -> Json:
        """Return the template variables that ask for this reasoning effort. They are empty if it reads none."""
        return {name: effort if name == "reasoning_effort" else effort != "none" for name in self._effort_variables}

    @cached_property
    def _effort_variables(self) -> list[str]:
        return [
            name
            for name, (less, more) in _EFFORT_VARIABLES.items()
            if name in self.source and self._probe([_USER], **{name: less}) != self._probe([_USER], **{name: more})
        ]

    def end_of_turn(self, controls: Mapping[str, int]) -> str | None:
        """Return the control token with which the template ends an assistant turn, or None."""
        if self.is_literal:
            # A `prompt_template` shows no answer, but formats like ChatML close every turn with the same token.
            tails = (self.source.rpartition(f"{{{name}}}")[2] for name in reversed(field_names(self.source)))
            closers = (_leading_control(tail.lstrip(), controls) for tail in tails)
            return next((closer for closer in closers if closer and re.search("end|eot", closer, re.IGNORECASE)), None)
        last = self._probe([_USER, _ANSWER], add_generation_prompt=False).partition(_ANSWER["content"])[2].strip()
        return _leading_control(last or self._after_answer().strip(), controls)

    def opening_markers(self, controls: Mapping[str, int], bos: str) -> Iterator[str]:
        """Yield the strings by which to recognise a prompt that is already in this template's format.

        They are the BOS, if the template starts with it, and the control token or else the first line after it.
        """
        for chat in ([_USER], [_SYSTEM, _USER]) if self.supports.system else ([_USER],):
            opening = self._probe(chat).partition(chat[0]["content"])[0].lstrip()
            if bos and opening.startswith(bos):
                yield bos
            if self.writes_bos(bos):
                opening = opening.removeprefix(bos).lstrip()
            marker = _leading_control(opening, controls) or opening.partition("\n")[0].strip()
            if len(marker) > 1 or marker in controls:
                yield marker

    def user_frame(self, controls: Mapping[str, int]) -> tuple[str, str]:
        """Return the text that the template writes before a user's text, and the text from there to the answer."""
        before, _, after = self._after_answer().lstrip().partition(_AGAIN["content"])
        return before.removeprefix(_leading_control(before, controls) or "").lstrip(), after.rstrip()

    def writes_bos(self, bos: str) -> bool:
        """Return whether the template starts a prompt with the BOS.

        It does not count if the BOS is merely the token that opens every turn, as with SmolLM2.
        """
        if not bos or not self._probe([_USER]).lstrip().startswith(bos):
            return False
        return self._probe([_USER, _ANSWER, _AGAIN]).count(bos) < 3

    def _probe(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: list[Json] | None = None,
        message_format: MessageFormat | None = None,
        **arguments: Any,
    ) -> str:
        """Render a probe chat, and return its prompt, or "" if the template raises."""
        formatted = [(message_format or self.message_format).apply(message) for message in messages]
        try:
            return self._render(formatted, tools, add_generation_prompt, arguments)
        except sandbox.TemplateLimitError as error:
            raise UnusableTemplateError(str(error)) from None
        except Exception as error:
            self._failure = f"it fails with {type(error).__name__}: {error}"
            return ""

    def _probe_with_image(self, *earlier: Message) -> str:
        """Render a chat that ends with a question about an image. Return its prompt, or "" if the template raises."""
        parts = [{"type": "image"}, {"type": "text", "text": _USER["content"]}]
        *messages, question = map(self.message_format.apply, (*earlier, _USER))
        try:
            return self._render([*messages, question | {"content": parts}], None, True, {})
        except Exception:
            return ""

    def _render(self, messages: list[Json], tools: list[Json] | None, opens_turn: bool, arguments: Json) -> str:
        render = partial(self.renderer.render, messages, tools or self._tools, opens_turn)
        try:
            return render(arguments)
        except Exception as error:
            if not self._variables or isinstance(error, sandbox.TemplateLimitError):
                raise
        return render(self._variables | arguments)

    def _shows(self, messages: Sequence[Message], message_format: MessageFormat | None = None) -> bool:
        """Return whether the rendered prompt holds every message's text and every call's name and arguments."""
        text = self._probe(messages, message_format=message_format).lower()
        words = [message["content"] for message in messages]
        for message in messages:
            for call in message.get("tool_calls", ()):
                words += [call["function"]["name"], *call["function"]["arguments"].values()]
        return bool(text) and all(word.lower() in text for word in words)

    def _after_answer(self) -> str:
        return self._probe([_USER, _ANSWER, _AGAIN]).partition(_ANSWER["content"])[2]

    def _probe_message_format(self) -> MessageFormat:
        formats = (MessageFormat(), MessageFormat("sharegpt"), MessageFormat("from"), MessageFormat("parts"))
        chats = ([_USER, _ANSWER, _AGAIN], [_USER])  # some templates for single questions show only the last turn
        found = next((format for chat in chats for format in formats if self._shows(chat, format)), None)
        if found is None:
            self._probe([_USER], message_format=MessageFormat())  # the failure to report is the usual format's
            raise UnusableTemplateError(f"{self._failure}. It should read each message's `role` and `content`")
        if re.search(r"""== ?['"]thinking['"]""", self.source):
            options = (found, replace(found, thought_part=True))
            probe = partial(self._probe, [_USER, _THINKER], add_generation_prompt=False)
            found = next((option for option in options if "Zqthought" in probe(message_format=option)), found)
        as_text = replace(found, text_arguments=True)
        return next((format for format in (found, as_text) if self._shows(_tool_round(_CALL), format)), found)

    def _probe_capabilities(self) -> TemplateCapabilities:
        tool_calls = self._shows(_tool_round(_CALL))
        # Many templates print any role that they are given, though the model has never seen a `tool` turn.
        knows_role = re.search(r"""['"]tool['"]""", self.source) is not None
        return TemplateCapabilities(
            system=self._shows([_SYSTEM, _USER]),
            system_anywhere=self._shows([_SYSTEM, _USER, _ANSWER]) or not self._shows([_USER, _ANSWER]),
            late_system=self._shows([_USER, _ANSWER, _SYSTEM, _AGAIN]),
            any_order=self._shows([_USER, _AGAIN]) and self._shows([_ANSWER, _USER]),
            tools=_TOOL.name in self._probe([_USER], tools=[tool_json(_TOOL)]),
            bare_tools=_TOOL.name in self._probe([_USER], tools=[tool_json(Tool(_TOOL.name))]),
            tool_calls=tool_calls,
            parallel_tool_calls=self._shows(_tool_round(_CALL, _call("zq0000002", "zqother"))),
            any_call_id=self._shows(_tool_round(_call("call_1"))),
            tool_results=tool_calls or (knows_role and self._shows([_USER, _ANSWER, _result(_CALL)])),
        )

    def _notes(self) -> Iterator[str]:
        if self.message_format.keys == "parts":
            yield "The template reads content as a list of parts: messages are given to it so."
        elif self.message_format.keys != "role":
            yield "The template reads ShareGPT's keys or roles: messages are mapped to them."
        asked, answered = self._probe([_USER]), self._probe([_USER, _ANSWER], add_generation_prompt=False)
        header = answered.partition(_ANSWER["content"])[0].removeprefix(asked).strip()
        if asked == self._probe([_USER], add_generation_prompt=False) and answered.startswith(asked) and header:
            yield "The template opens no assistant turn, so answers may be poor. Make it use add_generation_prompt."
        if "\\n" in asked:
            yield "The template writes a backslash and an n, not a new line. Was it pasted from a JSON string?"
        if not self.supports.system:
            yield "The template has no system role: a system message opens the first user turn."
        if not self.supports.any_order:
            yield "The template needs roles to alternate: neighbours of one role are merged."
        if not self.supports.tools:
            yield "The template does not show tools: a request with tools gets Handrail's own tool prompt."


def _leading_control(text: str, controls: Mapping[str, int]) -> str | None:
    """Return the longest control token that `text` starts with, or None."""
    return max((control for control in controls if text.startswith(control.lstrip())), key=len, default=None)


def template_sources(chat_template: Any) -> tuple[str | None, str | None]:
    """Return the source of the default chat template, and that of the `tool_use` template if there is one."""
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


def reserved_kwargs(tokenizer: Any) -> frozenset[str]:
    """Return the names that `chat_template_kwargs` may not set.

    They are options of transformers' `apply_chat_template`, or would replace the messages or a special token.
    """
    return frozenset({*_OPTIONS, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages", "conversations", "self"})


def tool_json(tool: Tool) -> Json:
    """Return a tool in OpenAI's JSON shape, which is the one that templates read."""
    function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
