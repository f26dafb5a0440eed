"""Speculative decoding by prompt lookup: the draft is what followed the last time the sequence ended this way."""

from collections.abc import Sequence

# The chance that a guess is right, by the length of the match behind it, before a sequence has shown its own.
_PRIOR = (0.12, 0.3, 0.5, 0.65, 0.8, 0.85)
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.92
# A drafted token must have this chance of being kept, to be worth its row in the step, or more than a model's draft.
_WORTHWHILE, _BETTER_THAN_A_MODEL = 0.22, 0.5


class NgramProposer:
    """Scores its guess at every token, drafted or not, so it backs off and comes back without wasting a row."""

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
        period = len(self._text) - self._follower  # a match near the end goes on into its own draft
        while self._matched and len(draft) < limit:
            kind = min(self._matched + len(draft), len(_PRIOR)) - 1
            chance *= (self._hits[kind] + _PRIOR[kind] * _PRIOR_WEIGHT) / (self._tries[kind] + _PRIOR_WEIGHT)
            if chance < self._least_chance:
                break
            draft.append(ord(self._text[self._follower + len(draft) % period]))
        return tuple(draft)

    def _search(self) -> tuple[int, int]:
        """Where the latest longest earlier match of the text's end stops, and its length."""
        follower, matched, end = 0, 0, len(self._text) - 1
        for length in range(1, len(_PRIOR) + 1):
            found = self._text.rfind(self._text[-length:], 0, end)
            if found < 0:
                break
            follower = end = found + length
            matched = length
        return follower, matched
