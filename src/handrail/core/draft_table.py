"""A table of the likeliest next token in a model's replies, from which speculative decoding takes drafts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_CONTEXT = 12  # the most tokens that a guess looks back
# Token ids are kept as strings with one character each, which Python slices, hashes and searches quickly. Ids stay far
# below the highest code point, which stands for the start of a reply.
START = chr(0x10FFFF)


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class Follower(NamedTuple):
    """The token that most often followed a context."""

    token: str
    hits: int  # the number of replies in which it did
    total: int  # the same count, summed over all tokens that followed the context


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class DraftTable:
    """Maps the last tokens of a reply to their `Follower`. With each context, it also has all its shorter endings."""

    followers: dict[str, Follower] = field(default_factory=dict)

    def guess(self, reply: str) -> tuple[str, float] | None:
        """Return the token that the longest known ending of `reply` predicts, and the chance that it is right."""
        found = None
        for length in range(1, min(len(reply), MAX_CONTEXT) + 1):
            if (follower := self.followers.get(reply[-length:])) is None:
                break
            found = follower
        return found and (found.token, found.hits / (found.total + 0.5))


class ReplyCounter:
    """Counts the n-grams of replies, and keeps `table` up to date with them.

    A context is extended by a further token only once replies have differed after it. Once it holds `capacity`
    n-grams, it goes on counting those and adds no more.
    """

    def __init__(self, capacity: int) -> None:
        self.table = DraftTable()
        self._capacity = capacity
        self._counts: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, token_ids: Iterable[int]) -> None:
        """Count one reply, with its end token. An n-gram counts once, however often the reply has it."""
        text, counts, followers, counted = START + as_text(token_ids), self._counts, self.table.followers, set[str]()
        for end in range(1, len(text)):
            for start in range(end - 1, max(end - MAX_CONTEXT, 0) - 1, -1):
                context, ngram = text[start:end], text[start : end + 1]
                if ngram not in counted:
                    if ngram not in counts and len(counts) >= self._capacity:
                        break
                    counted.add(ngram)
                    counts[ngram] = count = counts.get(ngram, 0) + 1
                    token, hits, total = followers.get(context, ("", 0, 0))
                    followers[context] = Follower(text[end] if count > hits else token, max(hits, count), total + 1)
                if counts[ngram] == followers[context].total:
                    break

    def shared_by(self, least: int) -> DraftTable:
        """Return a table with only the n-grams that at least `least` replies have."""
        return DraftTable({context: each for context, each in self.table.followers.items() if each.hits >= least})
