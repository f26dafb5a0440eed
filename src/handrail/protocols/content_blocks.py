"""A reply as a list of content blocks: a thought, text and tool calls.

OpenAI's Responses API and Anthropic's API both give a reply this shape. Both stream a reply by opening, filling and
closing each content block in turn.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, Token
from handrail.protocols.base import encode_event


@dataclass(slots=True)
class ContentBlock:
    """A thought, a text or a tool call in a reply, either whole or as the piece that one token adds.

    Only the first piece of a call has the call's id and name.
    """

    kind: Literal["reasoning", "text", "call"]
    text: str = ""  # for a call, the arguments as JSON
    call_id: str = ""
    name: str = ""
    tokens: list[Token] = field(default_factory=list)  # only a text block has tokens


def to_content_blocks(output: RequestOutput) -> list[ContentBlock]:
    """Return the content blocks of a whole reply.

    A reply that has tokens but says nothing gets one empty text block, because callers assume a first block.
    """
    tokens = list(output.tokens[output.num_reasoning_tokens :])
    return _pieces(output, tokens) or ([ContentBlock("text", tokens=tokens)] if tokens else [])


def _pieces(output: RequestOutput, tokens: list[Token]) -> list[ContentBlock]:
    written = (ContentBlock("reasoning", output.reasoning), ContentBlock("text", output.text, tokens=tokens))
    calls = (ContentBlock("call", call.arguments, call.id, call.name) for call in output.tool_calls)
    return [*(block for block in written if block.text), *calls]


def encode_named_event(event: Json) -> bytes:
    return b"event: %s\n%s" % (event["type"].encode(), encode_event(event))


class ContentBlockStream(ABC):
    """A `StreamEncoder` that streams one reply as content blocks.

    A subclass builds the protocol's events. `_open`, `_delta` and `_close` always concern the latest content block.
    """

    def __init__(self) -> None:
        self._blocks: list[ContentBlock] = []
        self._tokens: list[Token] = []  # tokens whose text has not been released yet
        self._started = False

    def __call__(self, output: RequestOutput, whole: RequestOutput | None) -> bytes:
        return self._encode(self._events(output, whole))

    def keep_alive(self) -> bytes:
        """Return events for a stream that has been silent. Agents time the gaps between events, and ignore comments."""
        started, self._started = self._started, True
        return self._encode([self._heartbeat()] if started else self._start())

    def _events(self, output: RequestOutput, whole: RequestOutput | None) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield from self._start()
        if output.reasoning:
            self._tokens = []
        else:
            self._tokens += output.tokens
        pieces = _pieces(output, self._tokens)
        if output.text:
            self._tokens = []
        if whole and not (self._blocks or pieces):
            pieces, self._tokens = to_content_blocks(whole), []
        for piece in pieces:
            yield from self._add(piece)
        if whole:
            if self._blocks:
                self._blocks[-1].tokens += self._tokens
                yield from self._close(self._blocks[-1], cut=whole.finish_reason == "length")
            yield from self._finish(whole)

    def _add(self, piece: ContentBlock) -> Iterator[Json]:
        """Append a piece to the latest content block, or to a new block if it starts one, and yield the events."""
        if not self._blocks or piece.call_id or piece.kind != self._blocks[-1].kind:
            if self._blocks:
                yield from self._close(self._blocks[-1], cut=False)
            self._blocks.append(replace(piece, text="", tokens=[]))
            yield from self._open(self._blocks[-1])
        self._blocks[-1].text += piece.text
        self._blocks[-1].tokens += piece.tokens
        if piece.text:
            yield from self._delta(piece)

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(encode_named_event, events))

    @abstractmethod
    def _start(self) -> Iterator[Json]: ...

    @abstractmethod
    def _heartbeat(self) -> Json:
        """Return an event that adds nothing to the reply."""

    @abstractmethod
    def _open(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, piece: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: ContentBlock, cut: bool) -> Iterator[Json]:
        """Yield the events that end a content block. `cut` is true if the token limit ended the block."""

    @abstractmethod
    def _finish(self, whole: RequestOutput) -> Iterator[Json]: ...
