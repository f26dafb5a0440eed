"""A chat, written out in one template."""

import secrets
from collections.abc import Collection
from typing import Any

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message
from handrail.prompts.guard import Guard
from handrail.prompts.probe import Probe
from handrail.prompts.repairs import filled_in, repair, with_tool_prompt
from handrail.prompts.templates import describe


class ChatWriter:
    def __init__(self, probe: Probe, guard: Guard, reply_markup: Collection[str]) -> None:
        """`reply_markup`: tokens that the model itself writes. An earlier answer or a system prompt may hold them."""
        self.probe = probe
        self._guard = guard
        self._reply_markup = reply_markup
        self._cut = f"{secrets.randbelow(10**20):020}"

    def write(self, chat: Chat, field: str) -> str:
        """The prompt, with the control tokens that the caller typed hidden by the guard."""
        try:
            return self._write(chat, field)
        except InputError:
            raise
        except Exception as error:
            reason = self._guard.reveal(str(error)).replace(self._cut, "")[:300]
            raise InputError(field, f"the model's chat template cannot show this chat: {reason}") from None

    def _write(self, chat: Chat, field: str) -> str:
        messages, use, tools = list(chat.messages), chat.tool_use, None
        if use and use.choice != "none":
            if all(message["role"] != "user" for message in messages):  # some templates show tools in a user turn
                messages.insert(int(messages[0]["role"] == "system"), Message(role="user", content=""))
            if self.probe.can.tools:
                shown = use.tools if self.probe.can.bare_tools else map(filled_in, use.tools)
                tools = self._guard.hide_within([describe(tool) for tool in shown])
            else:
                messages = with_tool_prompt(messages, use)
        messages = repair(messages, self.probe.can)
        continued = chat.is_continued
        if continued:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + f"{self._cut} "}
        spelt = self.probe.shape.spell(messages, self._hide)
        text = self.probe.template.render(spelt, tools, not continued, self._guard.hide_within(chat.template_arguments))
        if not continued:
            return text
        text, found, rest = text.rpartition(self._cut)
        if not found:
            raise InputError(field, "the model's chat template drops a final assistant turn. End with a user turn.")
        # A template that trims the space after the mark would have trimmed the turn's own.
        return text if rest.startswith(" ") else text.rstrip()

    def _hide(self, value: Any, role: str) -> Any:
        if role in ("assistant", "system"):
            return self._guard.hide(value, self._reply_markup)
        return self._guard.hide_within(value)
