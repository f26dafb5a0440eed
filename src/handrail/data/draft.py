"""A row while it is being read, with the steps that all layouts share: system prompt, tools, images and answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.chats import (
    answer_for_output,
    is_answer,
    is_chat,
    role_of,
    standard_tools,
    standard_turns,
    without_nulls,
)
from handrail.data.image_places import MARK, place_images
from handrail.data.layouts import Question
from handrail.data.rows import EXPECTED_REPLY, Row, folded, parse_value, prompt_key

_TEMPLATE_ARGUMENTS = "chat_template_kwargs"
_CONTEXT_COLUMNS = frozenset({"system", "system_prompt", "tools", "functions", _TEMPLATE_ARGUMENTS})


@dataclass(slots=True)
class Draft:
    """The parts of a `Row`, which each step changes in place."""

    own: Json
    keys: Mapping[str, str]  # each column's own name, by its folded name
    tabular: bool
    payload: Json = field(default_factory=dict)
    used: list[str] = field(default_factory=list)
    images: tuple[object, ...] = ()
    image_column: str = ""
    answer: Any = None
    answer_column: str | None = None
    tool_options: Json | None = None
    is_formatted: bool = False
    instruction: str = ""

    def key(self, name: str) -> str | None:
        """Return the row's own spelling of a column's name, or None if it has no such column, or it was taken."""
        key = name if name in self.own else self.keys.get(folded(name))
        return key if key in self.own else None

    def get(self, name: str) -> Any:
        return self.own.get(self.keys.get(name, name))

    def use(self, name: str) -> Any:
        """Return a cell that goes into the request and is copied to the output as well, or None."""
        if (key := self.key(name)) is None:
            return None
        self.used.append(key)
        return self.own[key]

    def take(self, key: str) -> Any:
        """Return a cell that goes into the request and not to the output."""
        self.used.append(key)
        return self.own.pop(key)

    @property
    def prompt(self) -> Any:
        return self.payload.get(prompt_key(self.payload))

    @prompt.setter
    def prompt(self, prompt: Any) -> None:
        self.payload[prompt_key(self.payload)] = prompt

    def put_question(self, question: Question) -> None:
        for key in filter(None, map(self.key, question.columns)):
            self.take(key)
        self.payload["messages" if isinstance(question.prompt, list) else "inputs"] = question.prompt
        self.is_formatted, self.instruction = question.is_formatted, question.instruction
        if question.answer is not None:
            self._keep_answer(question.answer, question.answer)

    def read_chat(self, keeps_answer: bool) -> None:
        """Bring the chat's turns into OpenAI's form, and cut off the answer that it ends with."""
        if not isinstance(chat := self.prompt, list):
            return
        name = prompt_key(self.payload)
        chat = standard_turns(without_nulls(chat) if self.tabular else chat, name)
        if not keeps_answer and len(chat) > 1 and is_answer(last := chat[-1]):
            self._keep_answer(last, answer_for_output(chat.pop(), name))
        self.prompt = chat

    def add_context(self, question: Question | None, fields: Sequence[str]) -> None:
        """Add the row's system prompt, tools and template arguments, unless they are `fields` of `prompt_template`.

        `system_prompt` counts only in a trainer's layout (`question`). Beside a request, it is as often mere data.
        """
        extras = question.extras if question else {}
        if self.is_formatted or not (extras or _CONTEXT_COLUMNS.intersection(self.keys)):
            return
        free = _CONTEXT_COLUMNS.difference(map(folded, fields), () if question else ("system_prompt",))
        filled = {name: cell for name in free if (cell := self.get(name)) not in (None, "")}
        if name := next((name for name in ("tools", "functions") if name in filled or extras.get(name)), None):
            self._add_tools(name, filled.get(name) or extras.get(name), extras)
        if name := next((name for name in ("system", "system_prompt") if name in filled), None):
            self._add_system(name, filled[name])
        if _TEMPLATE_ARGUMENTS in filled:
            cell = self.take(self.keys[_TEMPLATE_ARGUMENTS])
            arguments = parse_value(cell, _TEMPLATE_ARGUMENTS) if isinstance(cell, str) else without_nulls(cell)
            self.payload[_TEMPLATE_ARGUMENTS] = arguments

    def place_images(self, in_string: bool) -> None:
        """Give the row's images their places in its chat. With `in_string`, a string with a mark becomes a chat."""
        if in_string and self.images and isinstance(self.prompt, str) and MARK in self.prompt and not self.is_formatted:
            self._as_chat()
        if is_chat(self.prompt):
            self.image_column = self.image_column or prompt_key(self.payload)
            self.prompt, self.images = place_images(self.prompt, self.images, self.image_column)

    def find_answer(self, names: Sequence[str]) -> None:
        """Take the first of these columns that holds something for the row's answer, unless it has one already."""
        for name in names if self.answer is None else ():
            if (key := self.keys.get(name)) and key not in self.used and self.own.get(key) is not None:
                self.answer, self.answer_column = self.own[key], key
                return

    def to_row(self, number: int, fault: str | None) -> Row:
        return Row(
            number,
            self.own,
            self.payload,
            fault,
            self.images,
            self.image_column,
            tuple(self.used),
            self.answer,
            self.answer_column,
            self.tool_options,
            self.is_formatted,
            instruction=self.instruction,
        )

    def _keep_answer(self, answer: object, shown: object) -> None:
        if EXPECTED_REPLY in self.own:
            self.own[f"source_{EXPECTED_REPLY}"] = self.own.pop(EXPECTED_REPLY)
        self.answer, self.own[EXPECTED_REPLY] = answer, shown

    def _add_system(self, name: str, system: object) -> None:
        """Add a system prompt, unless the chat or the row's parameters have their own."""
        if not isinstance(system, str):
            raise InputError(name, f"should be a system prompt; got {brief(system)}. Rename it if it is only data.")
        self.use(name)
        if is_chat(self.prompt):
            if role_of(self.prompt[0]) not in ("system", "developer"):
                self.prompt = [{"role": "system", "content": system}, *self.prompt]
        elif isinstance(parameters := self.payload.get("parameters") or {}, dict):
            self.payload["parameters"] = parameters | {"system_prompt": parameters.get("system_prompt") or system}

    def _add_tools(self, name: str, cell: object, extras: Json) -> None:
        if (tools := standard_tools(without_nulls(cell) if self.tabular else cell, name)) is None:
            return
        self.use(name)
        if tools:
            options = {name: extras.get(name, self.use(name)) for name in ("tool_choice", "parallel_tool_calls")}
            self.tool_options = {"tools": tools} | {name: value for name, value in options.items() if value != ""}
            self._as_chat()

    def _as_chat(self) -> None:
        if isinstance(self.prompt, str):
            self.payload["messages"] = [{"role": "user", "content": self.payload.pop(prompt_key(self.payload))}]
