"""Measures a prompt against its limit and cuts it to fit, at a cost that follows the limit rather than the input."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.prompt import Message
from handrail.prompts.encoder import Cutter

_CHUNK = 1 << 15
_ALWAYS_COUNTED = 1 << 18  # characters


@dataclass(frozen=True, slots=True)
class Measured:
    """`ids` is None where the text is so far over the limit that its count was estimated from its start."""

    text: str
    count: int
    ids: Sequence[int] | None


def estimate_if_far_over(cutter: Cutter, text: str, limit: int) -> int | None:
    if len(text) <= max(_ALWAYS_COUNTED, 2 * limit):
        return None
    count = 0
    for chunks, start in enumerate(range(0, len(text), _CHUNK), 1):
        count += len(cutter.ids(text[start : start + _CHUNK]))
        seen = min(len(text), start + _CHUNK)
        # A cut between chunks can add a few tokens that the whole text would not have.
        if count - 16 * chunks > limit and seen >= _ALWAYS_COUNTED:
            return count * len(text) // seen
    return None


def _starts(cutter: Cutter, text: str) -> list[int]:
    """Where each token starts. The byte tokens of a run of unknown characters all claim the whole run: spread them."""
    starts: list[int] = []
    for (start, stop), sharing in itertools.groupby(cutter.offsets(text)):
        count = len(list(sharing))
        starts += (start + (stop - start) * at // count for at in range(count))
    return starts


def keep_end(cutter: Cutter, text: str, limit: int, measure: Callable[[str], Measured]) -> Measured:
    """Measure the longest end of `text` that fits. The result is over the limit if not even one token of it does."""
    room = max(1, limit - measure("").count)
    size = 4 * room + 64
    while len(starts := _starts(cutter, tail := text[-size:])) <= room + 8 and size < len(text):
        size *= 2
    # The count in place can differ: tokens of one character share its start, and typed control tokens are spelt out.
    # So the offsets only give the first two guesses, which are nearly always enough, and bisection does the rest.
    best: Measured | None = None
    fits, over = 0, min(room, len(starts)) + 1
    kept = over - 1
    for guess in itertools.count():
        measured = measure(tail[starts[-kept] :] if starts else tail)
        if measured.count <= limit:
            fits, best = kept, measured
        else:
            over = kept
        if over - fits <= 1 or measured.count == limit:
            break
        kept = (fits + over) // 2 if guess else max(1, kept - (measured.count - limit))
    return best or measured


def fit_chat(
    cutter: Cutter, messages: Sequence[Message], limit: int, measure: Callable[[Sequence[Message]], Measured]
) -> Measured:
    """Drop the oldest turns, then the start of the last turn's longest text. System messages stay."""
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
    systems = [at for at, message in enumerate(messages) if message["role"] == "system"]

    def last_turns(count: int) -> list[Message]:
        start = starts[-count]
        return [*(messages[at] for at in systems if at < start), *messages[start:]]

    best = measure(last_turns(1))
    if best.count > limit:
        return _cut_last_turn(cutter, last_turns(1), limit, measure) or best
    fits, over = 1, len(starts) + 1
    while over - fits > 1:
        trial = min(2 * fits, (fits + over) // 2)
        measured = measure(last_turns(trial))
        if measured.count <= limit:
            fits, best = trial, measured
        else:
            over = trial
    return best


def fit_formatted(
    cutter: Cutter, text: str, frame: tuple[str, str], limit: int, measure: Callable[[str], Measured]
) -> Measured:
    """Cut a chat that the caller has formatted as `fit_chat` would. `frame` is what surrounds a user's text."""
    opening, closing = frame
    head, *turns = text.split(opening)
    cut = turns[-1].rfind(closing) if closing and closing in turns[-1] else len(turns[-1])
    turns[-1], tail = turns[-1][:cut], turns[-1][cut:]

    def measure_turns(kept: Sequence[Message]) -> Measured:
        return measure(head + "".join(opening + turn["content"] for turn in kept) + tail)

    return fit_chat(cutter, [Message(role="user", content=turn) for turn in turns], limit, measure_turns)


def _cut_last_turn(
    cutter: Cutter, turn: list[Message], limit: int, measure: Callable[[Sequence[Message]], Measured]
) -> Measured | None:
    texts = [at for at, message in enumerate(turn) if message["role"] in ("user", "tool")]
    if not texts:
        return None
    at = max(texts, key=lambda at: len(turn[at]["content"]))

    def with_text(text: str) -> Measured:
        return measure([*turn[:at], turn[at] | {"content": text}, *turn[at + 1 :]])

    return keep_end(cutter, turn[at]["content"], limit, with_text)
