"""Writes Ollama's Modelfile. Ollama's templates are in Go's language, so one is built from what Handrail renders."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from handrail.core.errors import InputError
from handrail.core.prompt import Message
from handrail.export.report import ExportReport
from handrail.export.samples import turns
from handrail.export.served import ServedModel

_SYSTEM, _USER, _ANSWER = "Zqsystem", "Zquser", "Zqanswer"  # words that occur in no template
_WORDS = re.compile(f"{_SYSTEM}|{_USER}|{_ANSWER}")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
# Ollama's own defaults differ from Handrail's, so each of these is written even if it is neutral.
_PARAMETERS = {
    "temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}  # fmt: skip
CARRIED = frozenset({*_PARAMETERS, "do_sample", "max_new_tokens", "stop"})


@dataclass(frozen=True)
class Markup:
    """The text that the model's prompt has around the messages of a chat."""

    opening: str  # before everything
    is_late: bool  # the system message goes before the last user turn, and not before the first
    without_system: str  # takes its place if the chat has none, and holds any default system prompt
    before_system: str
    after_system: str  # up to the user turn
    before_answer: str  # between a user turn and an earlier answer
    after_answer: str  # up to the next user turn
    end: str  # after the last user turn

    @classmethod
    def of(cls, served: ServedModel, bos: str) -> Self | None:
        """Return the markup without the `bos` that Ollama adds, or None if a user's text is not written just once."""

        def rendered(*texts: str, system: str | None = None) -> str:
            try:
                return served.prompt(turns(*texts, system=system)).text.removeprefix(bos)
            except InputError:
                return ""

        if not served.prompter.has_chat_template or len(single := _WORDS.split(rendered(_USER))) != 2:
            return None
        start, end = single
        system, longer = _WORDS.split(rendered(_USER, system=_SYSTEM)), _WORDS.split(rendered(_USER, _ANSWER, _USER))
        before_system, after_system = system[:2] if len(system) == 3 else (start, "\n\n")
        first, before_answer, after_answer = longer[:3] if len(longer) == 4 else (start, end, start)
        is_late = _SYSTEM in rendered(_USER, _ANSWER, _USER, system=_SYSTEM).partition(_ANSWER)[2]
        if opening := first if is_late else "":
            start, before_system = start.removeprefix(opening), before_system.removeprefix(opening)
            after_answer = after_answer.removesuffix(start)
        return cls(opening, is_late, start, before_system, after_system, before_answer, after_answer, end)

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt that `as_template` gives a chat that ends with a user turn."""
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        head = self.before_system + system + self.after_system if system else self.without_system
        chat, text = [message for message in messages if message["role"] in ("user", "assistant")], self.opening
        for at, message in enumerate(chat):
            if message["role"] == "assistant":
                text += self.before_answer + message["content"]
            else:
                has_head = at == (len(chat) - 1 if self.is_late else 0)
                text += (self.after_answer if at else "") + (head if has_head else "") + message["content"]
        return text + self.end

    def as_template(self) -> str:
        has_head = "eq (len (slice $.Messages $at)) 1" if self.is_late else "not $last"
        return "\n".join(
            (
                '{{- $last := "" }}' + _text(self.opening),
                "{{- range $at, $_ := .Messages }}",
                '{{- if eq .Role "user" }}{{ if $last }}' + _text(self.after_answer) + "{{ end }}",
                "{{- if " + has_head + " }}",
                "{{- if $.System }}" + _text(self.before_system) + "{{ $.System }}" + _text(self.after_system),
                "{{- else }}" + _text(self.without_system) + "{{ end }}",
                "{{- end }}{{ .Content }}{{ $last = .Role }}",
                '{{- else if eq .Role "assistant" }}' + _text(self.before_answer) + "{{ .Content }}{{ $last = .Role }}",
                "{{- end }}{{ end }}",
                '{{- if ne $last "assistant" }}' + _text(self.end) + "{{ end }}",
            )
        )


def modelfile(served: ServedModel, weights_file: str, markup: Markup | None, report: ExportReport) -> str:
    """Return the Modelfile's text. Without `markup`, Ollama gives the model a prompt as it was sent."""
    template = markup.as_template() if markup else "{{ .Prompt }}"
    lines = [f"FROM ./{weights_file}", "", f'TEMPLATE """{template}"""', ""]
    return "\n".join([*lines, *(f"PARAMETER {line}" for line in _parameters(served, report)), ""])


def _parameters(served: ServedModel, report: ExportReport) -> Iterator[str]:
    params = served.params
    yield from (f"{theirs} {getattr(params, ours)}" for ours, theirs in _PARAMETERS.items())
    if params.repetition_penalty != 1:
        yield "repeat_last_n -1"  # the whole context, as in Handrail
    if served.max_new_tokens:
        yield f"num_predict {served.max_new_tokens}"
    special = served.checkpoint.tokenizer.added_tokens_decoder
    for stop in (*(special[token].content for token in served.end_tokens if token in special), *params.stop):
        # A Modelfile has no escapes, and Ollama drops the characters that cannot be printed.
        if '"""' in stop or not re.sub(r"[\n\r\t]", "", stop).isprintable():
            report.left_behind.append(f"A Modelfile cannot hold the stop string {stop!r}. Send it with each request.")
        else:
            yield f'stop """{stop}"""'


def _text(text: str) -> str:
    """Return Go's action that writes `text`. Its quotes and braces then mean nothing to Go or to the Modelfile."""
    escaped = (_ESCAPES.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
