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
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n"}
# Ollama's own defaults differ from Handrail's, so each of these is written even if it is neutral.
_PARAMETERS = {
    "temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}  # fmt: skip
CARRIED = frozenset({*_PARAMETERS, "do_sample", "max_new_tokens", "stop"})


@dataclass(frozen=True)
class Markup:
    """The text that the model's prompt has around the messages of a chat."""

    start: str  # before the first user turn, in a chat without a system message. It holds any default system prompt.
    before_system: str
    after_system: str  # up to the first user turn
    before_answer: str  # between a user turn and an earlier answer
    after_answer: str  # up to the next user turn
    end: str  # after the last user turn

    @classmethod
    def of(cls, served: ServedModel, bos: str) -> Self | None:
        """Return the markup without the `bos` that Ollama adds, or None if a user's text is not written just once."""

        def around(*texts: str, system: str | None = None) -> list[str]:
            try:
                text = served.prompt(turns(*texts, system=system)).text
            except InputError:
                return []
            return re.split(f"{_SYSTEM}|{_USER}|{_ANSWER}", text.removeprefix(bos))

        if not served.prompter.has_chat_template or len(single := around(_USER)) != 2:
            return None
        system, longer = around(_USER, system=_SYSTEM), around(_USER, _ANSWER, _USER)
        before_system, after_system = system[:2] if len(system) == 3 else (single[0], "\n\n")
        before_answer, after_answer = longer[1:3] if len(longer) == 4 else (single[1], single[0])
        return cls(single[0], before_system, after_system, before_answer, after_answer, single[1])

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt that `as_template` gives a chat that ends with a user turn."""
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        text, last = self.before_system + system + self.after_system if system else self.start, ""
        for message in messages:
            if message["role"] == "user":
                text += (self.after_answer if last else "") + message["content"]
            elif message["role"] == "assistant":
                text += self.before_answer + message["content"]
            else:
                continue
            last = message["role"]
        return text + self.end

    def as_template(self) -> str:
        return "\n".join(
            (
                '{{- $last := "" }}',
                "{{- if .System }}" + _text(self.before_system) + "{{ .System }}" + _text(self.after_system),
                "{{- else }}" + _text(self.start) + "{{ end }}",
                "{{- range .Messages }}",
                '{{- if eq .Role "user" }}{{ if $last }}' + _text(self.after_answer) + "{{ end }}",
                "{{- .Content }}{{ $last = .Role }}",
                '{{- else if eq .Role "assistant" }}' + _text(self.before_answer),
                "{{- .Content }}{{ $last = .Role }}",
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
