"""Drafts that need no model. They come from the grammar, from tables of replies, and from the sequence's own text."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from handrail.core.draft_table import MAX_CONTEXT, START, DraftTable, as_text
from handrail.core.engine_request import EngineRequest

# The initial chance that an n-gram's guess is right, for a match of 1, 2, 3... tokens.
_NGRAM_PRIOR = (0.12, 0.3, 0.5, 0.65, 0.8, 0.85)
_FORCED_PRIOR = 0.95  # a grammar forces text, which the model may split into other tokens
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.92
_HIGHEST_CHANCE = 0.995


class Draft(NamedTuple):
    """Proposed tokens, with the chance for each that it and all before it are accepted."""

    token_ids: tuple[int, ...] = ()
    chances: tuple[float, ...] = ()


class _Source:
    """The record of one kind of guess in one sequence, by which the chances that it claims are corrected."""

    __slots__ = ("_claimed", "_hits", "_prior")

    def __init__(self, typical_chance: float) -> None:
        self._prior, self._hits, self._claimed = _PRIOR_WEIGHT * typical_chance, 0.0, 0.0

    def chance(self, claimed: float) -> float:
        return min(_HIGHEST_CHANCE, claimed * (self._hits + self._prior) / (self._claimed + self._prior))

    def record(self, claimed: float, was_right: bool) -> None:
        self._hits = self._hits * _MEMORY + was_right
        self._claimed = self._claimed * _MEMORY + claimed


_Guess = tuple[_Source, str, float]  # the source, its token, and the chance that it claims
# The record of each table's guess at a reply's first token. It spans requests, as each makes that guess only once.
Openings = WeakKeyDictionary[DraftTable, _Source]


class LookupProposer:
    """The proposer of one sequence's drafts. At each position it takes the guess with the best chance.

    It checks each source's guess against every new token, whether or not that guess was drafted. It can therefore stop
    trusting a source whose guesses fail, and start again when they succeed, without spending a row of any step.
    """

    def __init__(self, request: EngineRequest, tables: Sequence[DraftTable], openings: Openings) -> None:
        self._request, self._text, self._reply = request, as_text(request.prompt_token_ids), START
        self._tables = [(table, _Source(0.5)) for table in tables]
        self._openings = [(table, openings.setdefault(table, _Source(0.5))) for table in tables]
        self._ngrams, self._grammar = [_Source(prior) for prior in _NGRAM_PRIOR], _Source(_FORCED_PRIOR)
        self._match = _search(self._text)
        self._forced = ""  # what the grammar forces here, once `propose` has asked it

    def append(self, token: int) -> None:
        new = chr(token)
        for source, guessed, claimed in self._guesses(self._text, self._reply, self._match, self._forced):
            source.record(claimed, guessed == new)
        self._text, self._reply, self._forced = self._text + new, (self._reply + new)[-MAX_CONTEXT:], ""
        self._match = _search(self._text)

    def propose(self, limit: int, least_chance: float) -> Draft:
        """Return up to `limit` tokens, none with less than `least_chance`."""
        if constraint := self._request.constraint:
            self._forced = as_text(constraint.forced())
        text, reply, (follower, matched), forced = self._text, self._reply, self._match, self._forced
        chances, chance = list[float](), 1.0
        while len(chances) < limit and (guesses := self._guesses(text, reply, (follower, matched), forced)):
            best, token = max((source.chance(claimed), token) for source, token, claimed in guesses)
            # A step samples one token after its draft, so an end token needs no row.
            if (chance := chance * best) < least_chance or ord(token) in self._request.eos_token_ids:
                break
            chances.append(chance)
            text, reply, forced = text + token, reply + token, forced[1:] if forced.startswith(token) else ""
            follower, matched = (follower + 1, matched + 1) if matched and text[follower] == token else _search(text)
        return Draft(tuple(map(ord, text[len(self._text) :])), tuple(chances))

    def _guesses(self, text: str, reply: str, match: tuple[int, int], forced: str) -> list[_Guess]:
        tables = self._openings if reply == START else self._tables
        guesses = [(source, *guess) for table, source in tables if (guess := table.guess(reply))] if tables else []
        follower, matched = match
        if matched:
            kind = min(matched, len(_NGRAM_PRIOR)) - 1
            guesses.append((self._ngrams[kind], text[follower], _NGRAM_PRIOR[kind]))
        if forced:
            guesses.append((self._grammar, forced[0], _FORCED_PRIOR))
        return guesses


def _search(text: str) -> tuple[int, int]:
    """Find the longest ending that also occurs earlier. Return the end of its latest occurrence, and its length."""
    follower, matched, end = 0, 0, len(text) - 1
    for length in range(1, len(_NGRAM_PRIOR) + 1):
        found = text.rfind(text[-length:], 0, end)
        if found < 0:
            break
        follower = end = found + length
        matched = length
    return follower, matched
