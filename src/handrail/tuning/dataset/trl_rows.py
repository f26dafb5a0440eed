"""Writes a prompt and its reply as a row from which TRL makes the token ids that the server would make.

Rows have a `prompt` and a `completion`, so that TRL learns only the reply, and no earlier turn that nobody has checked.
"""

import json
from contextlib import suppress
from typing import Any

from handrail.check.training.rows.encoder import QUESTION, REPLY, TrainingEncoder, render
from handrail.check.training.trainers import Trainer
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Message, Prompt, Text
from handrail.core.prompt_template import field_names
from handrail.core.settings import Settings
from handrail.outputs.regions import COMMON_MARKS
from handrail.prompts.images import images_in
from handrail.prompts.prompter import NO_LIMIT, Prompter
from handrail.prompts.reply import reply_token_ids
from handrail.prompts.templates import tool_json
from handrail.prompts.truncation import TokenizedPrompt
from handrail.prompts.turns import as_chat, with_system

_SAMPLE_REPLY = Message(role="assistant", content=REPLY)
_DIFFERS = "that TRL would tokenise otherwise than the server, as when a caller has typed a control token"
_NO_TOOLS = "with tools, which the model's own chat template cannot write"
_RAW = "with a raw prompt, which cannot share a file with chats. For those, give --prompt-format raw"


class UnfitError(Exception):
    """A row cannot be trained on. The message says why, and is worded to follow a count of such rows."""


class TrlRows:
    """The rows for one model. They are chats if its saved chat template gives the served prompt, and otherwise text."""

    def __init__(self, tokenizer: Any, settings: Settings, eos_token_ids: frozenset[int]) -> None:
        self._settings, self._prompter = settings, Prompter(tokenizer, settings)
        self._encoder = TrainingEncoder(tokenizer, settings, Trainer(), ())
        self._ends = eos_token_ids | self._prompter.eos_token_ids
        names = field_names(settings.prompt_template)
        sample = Text("", dict.fromkeys(names, QUESTION)) if names else Text(QUESTION)
        self.are_chats = False
        with suppress(UnfitError, InputError):
            self.are_chats = not names and bool(self._as_chat(sample, self.served(sample), _SAMPLE_REPLY))

    def served(self, prompt: Prompt) -> TokenizedPrompt:
        """Return the prompt as the server gives it to the model, or raise InputError."""
        return self._prompter.encode(prompt, NO_LIMIT, False, "inputs")

    def row(self, prompt: Prompt, reply: Message) -> tuple[Json, str]:
        """Return the row, and the text of its served prompt. Raise UnfitError or InputError if it can have none."""
        if images_in(prompt):
            raise UnfitError("with images")
        if isinstance(prompt, Chat) and prompt.messages and prompt.is_continued:
            raise UnfitError("with a reply that the caller had begun")
        guard, marks = self._encoder.saved.tokenizer.guard, self._prompter.parser_config.thought_marks
        if set(guard.pattern.findall(json.dumps(reply, ensure_ascii=False))) - {*COMMON_MARKS, *marks}:
            raise UnfitError("with a control token in the reply")
        served = self.served(prompt)
        return (self._as_chat if self.are_chats else self._as_text)(prompt, served, reply), served.text

    def _as_chat(self, prompt: Prompt, served: TokenizedPrompt, reply: Message) -> Json:
        if not isinstance(prompt, Text | Chat) or self._prompter.is_raw(prompt):
            raise UnfitError(_RAW)
        chat = prompt if isinstance(prompt, Chat) else as_chat(prompt)
        if (template := self._encoder.saved.for_prompt(chat)) is None:
            raise UnfitError(_DIFFERS)
        chat = with_system(chat, self._settings.system_prompt if chat.system_prompt is None else chat.system_prompt)
        efforts = template.effort_arguments(chat.reasoning_effort) if chat.reasoning_effort else {}
        arguments = {**self._settings.chat_template_kwargs, **efforts, **chat.template_arguments}
        use = chat.tool_use
        tools = list(map(tool_json, use.tools)) if use and use.choice != "none" else None
        if "tool_calls" in reply and not template.supports.tool_calls:
            raise UnfitError(_NO_TOOLS)
        if self._encoder.encode(render(template, chat.messages, tools, arguments)) != served.ids:
            raise UnfitError(_NO_TOOLS if tools and not template.supports.tool_calls else _DIFFERS)
        render(template, [*chat.messages, reply], tools, arguments)  # a template that refuses it would stop TRL
        *asked, answer = map(template.message_format.apply, (*chat.messages, reply))
        # As text, because a data set would give each tool the parameters of all the others.
        extras = {"tools": tools and json.dumps(tools, ensure_ascii=False), "chat_template_kwargs": arguments}
        return {"prompt": asked, "completion": [answer]} | {key: value for key, value in extras.items() if value}

    def _as_text(self, prompt: Prompt, served: TokenizedPrompt, reply: Message) -> Json:
        if reply.keys() != {"role", "content"}:
            raise UnfitError("with a call of a tool or a separate thought, for which a row of text has no place")
        encoder = self._encoder
        text = served.text.removeprefix(encoder.decode(encoder.prefix_ids))  # TRL lets the tokenizer add that
        if encoder.prefix_ids + encoder.encode(text) != served.ids:
            raise UnfitError(_DIFFERS)
        ids = reply_token_ids(self._prompter, prompt, served.text, reply["content"], self._ends, None)
        return {"prompt": text, "completion": encoder.decode(ids)}
