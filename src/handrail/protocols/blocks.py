"""A reply as a list of blocks: a thought, text, and tool calls.

That is its shape in OpenAI's Responses API and in Anthropic's. Both stream it by opening, filling and closing each
block in turn.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, Token
from handrail.protocols.base import encode_event


@dataclass(slots=True)
class Block:
    """Whole, or the piece that one token adds. Only the first piece of a call has its id and name."""

    kind: Literal["reasoning", "text", "call"]
    text: str = ""  # of a call, its arguments as JSON
    call_id: str = ""
    name: str = ""
    tokens: list[Token] = field(default_factory=list)  # of text


def to_blocks(output: RequestOutput) -> list[Block]:
    """A reply that says nothing still has its text, as callers take a first block for granted."""
    tokens = list(output.tokens[output.num_reasoning_tokens :])
    return _pieces(output, tokens) or ([Block("text", tokens=tokens)] if tokens else [])


def _pieces(output: RequestOutput, tokens: list[Token]) -> list[Block]:
    written = (Block("reasoning", output.reasoning), Block("text", output.text, tokens=tokens))
    calls = (Block("call", call.arguments, call.id, call.name) for call in output.tool_calls)
    return [*(block for block in written if block.text), *calls]


def encode_named_event(event: Json) -> bytes:
    return b"event: %s\n%s" % (event["type"].encode(), encode_event(event))


class BlockStream(ABC):
    """A `StreamEncoder` for one reply. A subclass words the events, of which those for a block concern the last."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._tokens: list[Token] = []  # whose text is still held back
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
            pieces, self._tokens = to_blocks(whole), []
        for piece in pieces:
            yield from self._add(piece)
        if whole:
            if self._blocks:
                self._blocks[-1].tokens += self._tokens
                yield from self._close(self._blocks[-1], cut=whole.finish_reason == "length")
            yield from self._finish(whole)

    def _add(self, piece: Block) -> Iterator[Json]:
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
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, piece: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block, cut: bool) -> Iterator[Json]:
        """`cut`: the token limit ended it."""

    @abstractmethod
    def _finish(self, whole: RequestOutput) -> Iterator[Json]: ...
