"""The choice of how many tokens a draft model drafts, from its acceptance rate and from measured step times."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

_BINS = 8
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.97
_FOLLOW = 0.15  # how far one step's time moves an estimate
_FADE = 0.998  # an estimate that is not in use falls, so that it is tried again


class AcceptanceRate:
    """A running estimate of the chance that a drafted token is accepted, given that the tokens before it were.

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


class StepTimes:
    """Running estimates of a decoding step's seconds, by its number of rows (tokens fed).

    A size that was never timed gets a lower bound as its estimate, so that it gets tried.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def estimate(self, most_rows: int) -> list[float]:
        """Return the estimated seconds of a step for each number of rows from 0 to `most_rows`."""
        seconds = [self._seconds.get(rows) or self._at_least(rows) for rows in range(most_rows + 1)]
        # A smaller step is never estimated above a larger one, even if one measurement of it was slow.
        return list(accumulate(reversed(seconds), min))[::-1]

    def record(self, rows: int, seconds: float) -> None:
        """Update the estimates with one step's time.

        A longer context or a busier machine slows steps of every size, so all estimates move, not only that for `rows`.
        """
        change = min(seconds / self._seconds.setdefault(rows, max(seconds, 1e-9)), 1.5) ** _FOLLOW
        for each in self._seconds:
            self._seconds[each] *= change * (change if each == rows else _FADE)

    def _at_least(self, rows: int) -> float:
        """Return a lower bound on a step's seconds, given that a larger step takes no less time and no more per row."""
        return max((seconds * min(1, rows / timed) for timed, seconds in self._seconds.items()), default=0.0)


class DraftPolicy:
    """The drafting decisions of one step. A token is worth drafting if it is likely to save more time than it costs."""

    def __init__(self, target: Sequence[float], draft_seconds: float, rows: int, rates: list[float]) -> None:
        """Find the best rate, in tokens per second, that any length of draft is expected to give.

        `target` is the target model's `StepTimes.estimate`, and `draft_seconds` is the time of one draft step. `rows`
        is the step's size without the draft model's tokens, and each of those rows counts as one token. `rates` has
        each drafting sequence's chance that a token is accepted.
        """
        self._target, self._draft_seconds = target, draft_seconds
        options = [(0.0, 0.0), *self._options(rows, [1.0] * len(rates), rates)]
        self._tokens_per_second = max((rows + gain) / (target[rows] + cost) for gain, cost in options)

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
