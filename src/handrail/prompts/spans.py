"""Where each token lies in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from handrail.outputs.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Span:
    """`start` and `stop` count bytes of UTF-8."""

    id: int
    text: str
    start: int
    stop: int


def locate(vocabulary: Vocabulary, ids: Sequence[int], text: str) -> tuple[Span, ...]:
    """Walks the text by the tokens' own bytes, so the tokens of a split character each get their share of it."""
    data, at, spans = text.encode(), 0, []
    for id in ids:
        utf8 = vocabulary.token(id).utf8
        start, stop = _find(data, at, utf8)
        spans.append(Span(id, data[start:stop].decode(errors="replace"), start, stop))
        at = stop
    return tuple(spans)


def _find(data: bytes, at: int, utf8: bytes) -> tuple[int, int]:
    # SentencePiece adds a space that the text lacks.
    for spelling in (utf8, utf8.removeprefix(b" ")):
        if data.startswith(spelling, at):
            return at, at + len(spelling)
    # A control token may swallow spaces, and a normaliser may have respelt the text: look a little ahead.
    start = data.find(utf8.strip(), at, at + len(utf8) + 64)
    return (at, at) if start < 0 else (start, start + len(utf8.strip()))
