"""The formats of one model's thoughts and tool calls, found lazily from its chat template and its vocabulary."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from handrail.core.output import ToolCall
from handrail.core.output_format import OutputFormat, Region
from handrail.core.prompt import Message, ToolUse
from handrail.outputs.call_grammar import HERMES, SAMPLE_CALLS, SAMPLE_TOOLS, CallSpelling, learn_spelling
from handrail.outputs.detokenizer import Vocabulary
from handrail.outputs.regions import COMMON_CALLS, COMMON_MARKS, FORMATS, THINK, from_response_template, spelling
from handrail.outputs.response_parser import ResponseParser

_THOUGHT, _ANSWER = "Zqthought", "Zqanswer"
_OF_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)


class ParserConfig:
    def __init__(
        self, vocabulary: Vocabulary, source: str, write: Callable[[Message], str], response_template: Any = None
    ) -> None:
        """Keep the sources from which formats are found.

        `source` is the chat template's text. `write` renders an assistant message, and returns the part that the model
        would generate.
        """
        self._vocabulary = vocabulary
        self._source = source
        self._write = write
        self._response_template = response_template

    @cached_property
    def thoughts(self) -> tuple[Region, ...]:
        """Return the regions in which this model may write a thought, the likeliest first."""
        return _of_kind("reasoning", self._formats)

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """Return the regions to parse in a chat without tools: the model's thoughts, `<think>` and structural marks."""
        return (*self.thoughts, *([] if THINK in self.thoughts else [THINK]), *_of_kind("mark", self._formats))

    @cached_property
    def calls(self) -> tuple[Region, ...]:
        return (*_of_kind("tool_calls", self._find_formats(self._one_call)), *COMMON_CALLS)

    @cached_property
    def answer_start(self) -> str:
        """Return the marks that the template writes between the prompt and an answer without a thought, or ""."""
        before = self._without_thought(self._answer.partition(_ANSWER)[0]).strip()
        return before if self._read(before + _ANSWER) == (_ANSWER, []) else ""

    @cached_property
    def thought_lead(self) -> str:
        """Return the whitespace with which the template starts a reply that has a thought."""
        return self._thought.removesuffix(self._thought.lstrip())

    @cached_property
    def call_spelling(self) -> CallSpelling:
        """Return the format for forced calls, learnt from the template.

        If the template writes no calls that can be parsed, it is Hermes' format, which Handrail's tool prompt asks for.
        """
        two, bare = self._write_calls(0, 1), self._write_calls(1)
        learnt = learn_spelling(self._one_call, two, bare)
        return learnt if learnt and (isinstance(learnt.arguments, str) or self._reads_calls) else HERMES

    @cached_property
    def thought_markup(self) -> frozenset[str]:
        """Return the special tokens that stay in an unparsed reply, so that a caller can tell thought from answer."""
        regions = [region for format in self._formats if _of_kind("reasoning", [format]) for region in format]
        return self._tokens_of(region for region in regions if region.kind != "tool_calls") | self._unknown_thought

    @cached_property
    def chat_markup(self) -> frozenset[str]:
        """Return the special tokens that count as text in a chat without tools."""
        return self._tokens_of(self.regions) | self.thought_markup

    @cached_property
    def markup(self) -> frozenset[str]:
        """Return all the special tokens that give a reply its structure, including those of tool calls."""
        written = (self._one_call, self.call_spelling.link or "")
        return self.chat_markup | COMMON_MARKS | self._tokens_of(self.calls) | self._tokens_in("\n".join(written))

    @cached_property
    def thought_marks(self) -> frozenset[str]:
        """Return the added tokens that open and close a thought."""
        return self._tokens_of(self.thoughts)

    @cached_property
    def switches(self) -> frozenset[str]:
        """Return the added tokens whose names mention thinking, with which a system message may turn it on or off."""
        return frozenset(token for token in self._vocabulary.added if _OF_THOUGHT.search(token) and not token.isalnum())

    def notes(self) -> Iterator[str]:
        if fault := self._own[1]:
            yield f"The tokenizer's response_template is not used, as {fault}."
        fix = "Describe the format in a response_template in tokenizer_config.json."
        if self._unknown_thought or self._writes_unknown_thought:
            yield f"The template's format of reasoning is unknown: a thought stays in the text, with its marks. {fix}"
        if self._one_call and not self._reads_calls:
            yield f"The template's format of tool calls is unknown: a call stays in the text, with its marks. {fix}"

    @cached_property
    def _own(self) -> tuple[tuple[Region, ...], str]:
        """Return the regions of the tokenizer's `response_template` and "", or no regions and why it is unusable."""
        try:
            return from_response_template(self._response_template) if self._response_template else (), ""
        except ValueError as error:
            return (), str(error)

    @cached_property
    def _formats(self) -> list[tuple[Region, ...]]:
        return self._find_formats(self._thought)

    def _find_formats(self, written: str) -> list[tuple[Region, ...]]:
        """Return the formats that this model may use, the likeliest first.

        First comes its `response_template`. Then come the entries of `FORMATS` whose key is in `written`, in the chat
        template's source or among the added tokens.
        """
        places: tuple[Collection[str], ...] = (written, self._source, self._vocabulary.added)
        signs = dict.fromkeys(sign for place in places for sign in FORMATS if sign in place)
        return [self._own[0], *(FORMATS[sign] for sign in signs)]

    @cached_property
    def _answer(self) -> str:
        return self._write(Message(role="assistant", content=_ANSWER))

    @cached_property
    def _thought(self) -> str:
        """Return what the template writes before the answer in a sample message that has a thought."""
        if not _OF_THOUGHT.search(self._source):
            return ""
        return self._write(Message(role="assistant", content=_ANSWER, reasoning_content=_THOUGHT)).partition(_ANSWER)[0]

    @cached_property
    def _writes_unknown_thought(self) -> bool:
        after = self._thought.partition(_THOUGHT)[2]
        return _THOUGHT in self._thought and not any(spelling(region.close) in after for region in self.thoughts)

    @cached_property
    def _unknown_thought(self) -> frozenset[str]:
        """Return the added tokens of a thought format that Handrail does not know.

        A template that drops earlier thoughts never writes those tokens, so they are then looked for in its source.
        """
        if self._writes_unknown_thought:
            return self._tokens_in(self._thought)
        return frozenset() if self.thoughts else self.switches & self._tokens_in(self._source)

    @cached_property
    def _one_call(self) -> str:
        return self._write_calls(0)

    @cached_property
    def _reads_calls(self) -> bool:
        function = SAMPLE_CALLS[0]["function"]
        return self._read(self._one_call)[1] == [(function["name"], function["arguments"])]

    def _write_calls(self, *indices: int) -> str:
        """Return what the template writes for the `SAMPLE_CALLS` at `indices`, or "" if it leaves calls out."""
        calls = [SAMPLE_CALLS[index] for index in indices]
        written = self._write(Message(role="assistant", content="", tool_calls=calls))
        return self._without_thought(written) if calls[0]["function"]["name"] in written else ""

    def _without_thought(self, written: str) -> str:
        """Remove the empty thought that some templates write at the start of a message."""
        for close in filter(None, (spelling(region.close) for region in self.thoughts)):
            before, found, after = written.partition(close)
            written = after if found and "zq" not in before else written
        return written

    def _read(self, reply: str) -> tuple[str, list[tuple[str, Any]]]:
        parser = ResponseParser(OutputFormat(regions=(*self.calls, *self.regions), tool_use=ToolUse(SAMPLE_TOOLS)))
        parts = [*parser.push(reply), *parser.finish(cut_off=False)]
        calls = [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)]
        return "".join(part for part in parts if isinstance(part, str)).strip(), calls

    def _tokens_of(self, regions: Iterable[Region]) -> frozenset[str]:
        texts = [f"{region.open} {region.close} {region.link} {region.content_args}" for region in regions]
        return self._tokens_in(" ".join(texts).replace("\\", ""))

    def _tokens_in(self, text: str) -> frozenset[str]:
        return frozenset(token for token in self._vocabulary.added if token in text)


def _of_kind(kind: str, formats: Iterable[Iterable[Region]]) -> tuple[Region, ...]:
    return tuple(region for format in formats for region in format if region.kind == kind)
