"""Measures a prompt against its limit and cuts it to fit, at a cost that follows the limit rather than the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from handrail.core.query import Message
from handrail.text.encoder import Cutter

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


def keep_end(cutter: Cutter, text: str, limit: int, measure: Callable[[str], Measured]) -> Measured:
    """Measure the longest end of `text` that fits. The result is over the limit if not even one token of it does."""
    room = max(1, limit - measure("").count)
    size = 4 * room + 64
    while len(offsets := cutter.offsets(tail := text[-size:])) <= room + 8 and size < len(text):
        size *= 2
    # Tokens of one character share its start, and a cut can change how its neighbours merge: so check, and step down.
    room = min(room, len(offsets))
    while True:
        measured = measure(tail[offsets[-room][0] :] if offsets else tail)
        if measured.count <= limit or room <= 1:
            return measured
        room = max(1, room // 2, room - (measured.count - limit))


def fit_chat(
    cutter: Cutter, messages: Sequence[Message], limit: int, measure: Callable[[Sequence[Message]], Measured]
) -> Measured:
    """Drop the oldest turns, then the start of the last turn's longest text. System messages stay."""
    starts = [at for at, message in enumerate(messages) if message.role == "user"] or [0]
    systems = [at for at, message in enumerate(messages) if message.role == "system"]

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


def _cut_last_turn(
    cutter: Cutter, turn: list[Message], limit: int, measure: Callable[[Sequence[Message]], Measured]
) -> Measured | None:
    texts = [at for at, message in enumerate(turn) if message.role in ("user", "tool")]
    if not texts:
        return None
    at = max(texts, key=lambda at: len(turn[at].content))

    def with_text(text: str) -> Measured:
        return measure([*turn[:at], replace(turn[at], content=text), *turn[at + 1 :]])

    return keep_end(cutter, turn[at].content, limit, with_text)
