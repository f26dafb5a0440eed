"""The choice of which drafts a step checks, from their chances and from measured step times.

One rule serves every source of drafts: a step should give the most expected tokens per second.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

_BINS = 8
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.97
_LEAST_CHANCE = 0.1  # rarer hits would not repay the search for them


def least_chance(seconds: Sequence[float], num_sequences: int) -> float:
    """Return a chance below which no drafted token pays. `seconds` is `StepTimes.estimate` up to the step's limit."""
    plain = seconds[num_sequences]
    per_row = min((each - plain) / more for more, each in enumerate(seconds[num_sequences + 1 :], 1))
    return max(_LEAST_CHANCE, per_row * num_sequences / plain)


def draft_lengths(seconds: Sequence[float], rows: int, chances: Sequence[Sequence[float]]) -> list[int]:
    """Return how many tokens of each sequence's draft are worth a row, in a step that has `rows` without them.

    `chances` has each draft's falling chances, and is empty for a sequence without one. The step may also hold prompts.
    A token is then still worth the time that it takes in a step without them.
    """
    count = len(chances)
    ranked = sorted(((chance, index) for index, own in enumerate(chances) for chance in own), reverse=True)
    gains = list(accumulate((chance for chance, _ in ranked[: len(seconds) - 1 - rows]), initial=0.0))
    rate = max((count + gain) / seconds[count + size] for size, gain in enumerate(gains))
    lengths = [0] * count
    for _, index in ranked[: max(range(len(gains)), key=lambda size: gains[size] - rate * seconds[rows + size])]:
        lengths[index] += 1
    return lengths


def draft_gain(seconds: Sequence[float], rows: int, chances: Sequence[Sequence[float]], lengths: list[int]) -> float:
    """Return the share by which drafts of these lengths are expected to raise a step's tokens per second."""
    tokens = len(chances) + sum(sum(own[:length]) for own, length in zip(chances, lengths, strict=True) if length)
    return max(0.0, tokens / len(chances) * seconds[rows] / seconds[rows + sum(lengths)] - 1)


class AcceptanceRate:
    """A running estimate of the chance that a draft model's token is accepted, given that those before it were.

    Greedy and sampled requests are counted apart.
    """

    def __init__(self) -> None:
        self._hits: defaultdict[tuple[bool, int | None], float] = defaultdict(float)
        self._tries: defaultdict[tuple[bool, int | None], float] = defaultdict(float)

    def chance(self, greedy: bool, confidence: float | None = None) -> float:
        """Return the estimated chance that a drafted token is accepted.

        `confidence` is the draft model's own probability for the token, or None if the token is not drafted yet.
        """
        key = _key(greedy, confidence)
        prior = 0.7 if confidence is None else 0.4 + 0.55 * confidence
        return (self._hits[key] + prior * _PRIOR_WEIGHT) / (self._tries[key] + _PRIOR_WEIGHT)

    def record(self, greedy: bool, confidence: float, accepted: bool) -> None:
        for key in (_key(greedy, None), _key(greedy, confidence)):
            self._hits[key] = self._hits[key] * _MEMORY + accepted
            self._tries[key] = self._tries[key] * _MEMORY + 1


def _key(greedy: bool, confidence: float | None) -> tuple[bool, int | None]:
    return greedy, None if confidence is None else min(int(confidence * _BINS), _BINS - 1)


class DraftPolicy:
    """The decisions of one step about a draft model, whose tokens cost its own time as well as their rows."""

    def __init__(self, target: Sequence[float], draft_seconds: float, rows: int, rates: list[float]) -> None:
        """Find the best rate, in tokens per second, that any length of draft is expected to give.

        `target` is the target model's `StepTimes.estimate`, and `draft_seconds` is the time of one draft step. `rows`
        is the step's size without the draft model's tokens, and each of those rows counts as one token. `rates` has
        each drafting sequence's chance that a token is accepted.
        """
        self._target, self._draft_seconds = target, draft_seconds
        options = [(0.0, 0.0), *self._options(rows, [1.0] * len(rates), rates)]
        self._tokens_per_second = max((rows + gain) / (target[rows] + cost) for gain, cost in options)

    def beats(self, chances: Sequence[Sequence[float]], rows: int) -> bool:
        """Return whether the draft model is likely to be faster than drafts that were looked up, with these chances."""
        size = min(rows + sum(map(len, chances)), len(self._target) - 1)
        return self._tokens_per_second > (rows + sum(map(sum, chances))) / self._target[size]

    def goes_on(self, rows: int, chances: Sequence[float], rates: Sequence[float]) -> bool:
        """Return whether another step of the draft model is likely to pay.

        `chances` has, for each sequence that is still drafting, the chance that its whole draft so far is accepted.
        """
        # The bar is a little below the best rate, because the option that gives that rate only breaks even.
        return any(gain > 0.98 * self._tokens_per_second * cost for gain, cost in self._options(rows, chances, rates))

    def keeps(self, rows: int, chance: float) -> bool:
        """Return whether a drafted token with this `chance` is worth its row, the last in a step of `rows`."""
        return chance > self._tokens_per_second * (self._target[rows] - self._target[rows - 1])

    def _options(self, rows: int, chances: Sequence[float], rates: Sequence[float]) -> list[tuple[float, float]]:
        """Return (expected tokens gained, seconds spent) for drafting 1, 2, 3... more tokens for every sequence."""
        options, gain = [], 0.0
        for steps, more_rows in enumerate(range(rows + len(rates), len(self._target), len(rates)), 1):
            gain += sum(chance * rate**steps for chance, rate in zip(chances, rates, strict=True))
            options.append((gain, steps * self._draft_seconds + self._target[more_rows] - self._target[rows]))
        return options
