"""Finds out what a template can do by rendering small chats and looking for their words."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from handrail.core.prompt import Message, MessageToolCall, Tool
from handrail.prompts.sandbox import TemplateLimitError
from handrail.prompts.templates import Json, Shape, Template, describe

SYSTEM = Message(role="system", content="Zqsystem")
USER = Message(role="user", content="Zquser")
ANSWER = Message(role="assistant", content="Zqanswer")
AGAIN = Message(role="user", content="Zqagain")
TOOL = Tool("zqtool", "Zqpurpose", {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}})
CALL = MessageToolCall(id="zq0000001", type="function", function={"name": "zqcalled", "arguments": {"key": "zqvalue"}})
CALLING = Message(role="assistant", content="", tool_calls=[CALL])
RESULT = Message(role="tool", content="Zqresult", tool_call_id=CALL["id"], name="zqtool")


class UnusableTemplateError(Exception):
    """No shape of message gets a user's words through the template, or a small chat takes it over a limit."""


@dataclass(frozen=True, slots=True)
class Abilities:
    system: bool
    system_anywhere: bool  # kept when the chat does not end with a user turn
    late_system: bool  # a system message after the first message
    any_order: bool  # neighbours of one role, or an assistant first
    tools: bool
    bare_tools: bool  # without a description or parameters
    calls: bool
    parallel_calls: bool
    any_call_id: bool
    results: bool


class Probe:
    def __init__(self, template: Template, *, needs_tools: bool = False) -> None:
        self.template = template
        self._tools = [describe(TOOL)] if needs_tools else None
        self._failure = "it leaves out the text of the messages"
        self.shape = self._find_shape()
        if not self._shows([USER, CALLING, RESULT]):
            as_text = replace(self.shape, text_arguments=True)
            self.shape = as_text if self._shows([USER, CALLING, RESULT], as_text) else self.shape
        self.can = self._abilities()
        self.notes = tuple(self._notes())

    def render(
        self,
        messages: Sequence[Message],
        *,
        prompt: bool = True,
        tools: list[Json] | None = None,
        shape: Shape | None = None,
    ) -> str:
        """Empty if the template raises."""
        spelt = (shape or self.shape).spell(messages, lambda value, _: value)
        try:
            return self.template.render(spelt, tools or self._tools, prompt, {})
        except TemplateLimitError as error:
            raise UnusableTemplateError(str(error)) from None
        except Exception as error:
            self._failure = f"it fails with {type(error).__name__}: {error}"
            return ""

    def after_answer(self) -> str:
        """What follows the text of an assistant turn."""
        last = self.render([USER, ANSWER], prompt=False).partition(ANSWER["content"])[2].strip()
        return last or self.render([USER, ANSWER, AGAIN]).partition(ANSWER["content"])[2].strip()

    def openings(self) -> Iterator[str]:
        """What comes before the first text of a chat."""
        yield self.render([USER]).partition(USER["content"])[0]
        if self.can.system:
            yield self.render([SYSTEM, USER]).partition(SYSTEM["content"])[0]

    def _notes(self) -> Iterator[str]:
        if self.shape.keys == "parts":
            yield "The template reads content as a list of parts: messages are given to it so."
        elif self.shape.keys != "role":
            yield "The template reads ShareGPT's keys or roles: messages are mapped to them."
        asked, answered = self.render([USER]), self.render([USER, ANSWER], prompt=False)
        header = answered.partition(ANSWER["content"])[0].removeprefix(asked).strip()
        if asked == self.render([USER], prompt=False) and answered.startswith(asked) and header:
            yield "The template opens no assistant turn, so answers may be poor. Make it use add_generation_prompt."
        if "\\n" in asked:
            yield "The template writes a backslash and an n, not a new line. Was it pasted from a JSON string?"
        if not self.can.system:
            yield "The template has no system role: a system message opens the first user turn."
        if not self.can.any_order:
            yield "The template needs roles to alternate: neighbours of one role are merged."
        if not self.can.tools:
            yield "The template does not show tools: a request with tools gets Handrail's own tool prompt."

    def _find_shape(self) -> Shape:
        shapes = (Shape(), Shape("sharegpt"), Shape("from"), Shape("parts"))
        # Some templates for single questions show only the last turn.
        for chat in ([USER, ANSWER, AGAIN], [USER]):
            for shape in shapes:
                if self._shows(chat, shape):
                    return shape
        self.render([USER], shape=Shape())
        raise UnusableTemplateError(f"{self._failure}. It should read each message's `role` and `content`")

    def _shows(self, messages: Sequence[Message], shape: Shape | None = None) -> bool:
        text = self.render(messages, shape=shape).lower()
        words = [message["content"] for message in messages]
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        words += [word for call in calls for word in (call["function"]["name"], "zqvalue")]
        return bool(text) and all(word.lower() in text for word in words)

    def _abilities(self) -> Abilities:
        calls = self._shows([USER, CALLING, RESULT])
        other: MessageToolCall = CALL | {"id": "zq0000002", "function": CALL["function"] | {"name": "zqother"}}
        both: list[Message] = [
            USER,
            CALLING | {"tool_calls": [CALL, other]},
            RESULT,
            RESULT | {"tool_call_id": other["id"]},
        ]
        long_id: list[Message] = [
            USER,
            CALLING | {"tool_calls": [CALL | {"id": "call_1"}]},
            RESULT | {"tool_call_id": "call_1"},
        ]
        # Many templates print any role that they are given, though the model has never seen a `tool` turn.
        knows_role = re.search(r"""['"]tool['"]""", self.template.source) is not None
        return Abilities(
            system=self._shows([SYSTEM, USER]),
            system_anywhere=self._shows([SYSTEM, USER, ANSWER]) or not self._shows([USER, ANSWER]),
            late_system=self._shows([USER, ANSWER, SYSTEM, AGAIN]),
            any_order=self._shows([USER, AGAIN]) and self._shows([ANSWER, USER]),
            tools=TOOL.name in self.render([USER], tools=[describe(TOOL)]),
            bare_tools=TOOL.name in self.render([USER], tools=[describe(Tool(TOOL.name))]),
            calls=calls,
            parallel_calls=self._shows(both),
            any_call_id=self._shows(long_id),
            results=calls or (knows_role and self._shows([USER, ANSWER, RESULT])),
        )
