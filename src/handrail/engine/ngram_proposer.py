"""Speculative decoding by prompt lookup: the draft is what followed an earlier occurrence of the last few tokens."""

from collections.abc import Sequence

# The initial estimate of the chance that a guess is right, for a match of 1, 2, 3... tokens.
_PRIOR = (0.12, 0.3, 0.5, 0.65, 0.8, 0.85)
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.92
# The least chance of acceptance at which a token is drafted: without a draft model, and with one to compete against.
_WORTHWHILE, _BETTER_THAN_A_MODEL = 0.22, 0.5


class NgramProposer:
    """The proposer of one sequence's n-gram drafts.

    It checks its guess against every new token, whether or not it drafted that guess. It can therefore stop drafting
    when its guesses fail, and start again when they succeed, without spending a row of any step to find out.
    """

    def __init__(self, token_ids: Sequence[int], has_draft_model: bool = False) -> None:
        self._least_chance = _BETTER_THAN_A_MODEL if has_draft_model else _WORTHWHILE
        # One character for each token makes the search a str.rfind. Ids stay far below the 1.1 million code points.
        self._text = "".join(map(chr, token_ids))
        self._hits = [0.0] * len(_PRIOR)
        self._tries = [0.0] * len(_PRIOR)
        self._follower, self._matched = self._search()

    def append(self, token: int) -> None:
        if self._matched:
            kind = self._matched - 1
            self._hits[kind] = self._hits[kind] * _MEMORY + (ord(self._text[self._follower]) == token)
            self._tries[kind] = self._tries[kind] * _MEMORY + 1
        self._text += chr(token)
        self._follower, self._matched = self._search()

    def propose(self, limit: int) -> tuple[int, ...]:
        draft: list[int] = []
        chance = 1.0
        period = len(self._text) - self._follower  # a draft that reaches the end of the text repeats with this period
        while self._matched and len(draft) < limit:
            kind = min(self._matched + len(draft), len(_PRIOR)) - 1
            chance *= (self._hits[kind] + _PRIOR[kind] * _PRIOR_WEIGHT) / (self._tries[kind] + _PRIOR_WEIGHT)
            if chance < self._least_chance:
                break
            draft.append(ord(self._text[self._follower + len(draft) % period]))
        return tuple(draft)

    def _search(self) -> tuple[int, int]:
        """Find the longest suffix that also occurs earlier. Return the end of its latest occurrence, and its length."""
        follower, matched, end = 0, 0, len(self._text) - 1
        for length in range(1, len(_PRIOR) + 1):
            found = self._text.rfind(self._text[-length:], 0, end)
            if found < 0:
                break
            follower = end = found + length
            matched = length
        return follower, matched
