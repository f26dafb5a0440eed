"""How far a draft model should go: from how often it was right, and from what steps have cost on this machine."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

_BINS = 8
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.97
_FOLLOW = 0.15  # how far one step's time moves an estimate
_FADE = 0.998  # an estimate that is not in use falls, so that it is tried again


class Acceptance:
    """The chance that a drafted token is accepted, if those before it are. Greedy and sampled drafts differ."""

    def __init__(self) -> None:
        self._hits: defaultdict[tuple[bool, int | None], float] = defaultdict(float)
        self._tries: defaultdict[tuple[bool, int | None], float] = defaultdict(float)

    def chance(self, greedy: bool, confidence: float | None = None) -> float:
        """`confidence` is the draft model's own probability for the token, once it is drafted."""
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
    """Seconds for a decoding step, by its rows. A size that was never timed seems cheap, so it gets tried."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def estimate(self, most_rows: int) -> list[float]:
        """For each number of rows from 0 to `most_rows`."""
        seconds = [self._seconds.get(rows) or self._at_least(rows) for rows in range(most_rows + 1)]
        # Fewer rows take no longer, whatever a step that was held up may have shown.
        return list(accumulate(reversed(seconds), min))[::-1]

    def record(self, rows: int, seconds: float) -> None:
        """A longer context or a busier machine slows every size, so all follow the one that was timed."""
        change = min(seconds / self._seconds.setdefault(rows, max(seconds, 1e-9)), 1.5) ** _FOLLOW
        for each in self._seconds:
            self._seconds[each] *= change * (change if each == rows else _FADE)

    def _at_least(self, rows: int) -> float:
        """More rows take no less time, and no more time for each."""
        return max((seconds * min(1, rows / timed) for timed, seconds in self._seconds.items()), default=0.0)


class DraftPolicy:
    """One step's decisions. A token is worth drafting if it is likely to save more time than it costs."""

    def __init__(self, target: Sequence[float], draft_seconds: float, rows: int, rates: list[float]) -> None:
        """`target` is `StepTimes.estimate`. Without a model's drafts, the step has `rows`, and each yields a token.

        `rates` has each drafting sequence's chance of acceptance.
        """
        self._target, self._draft_seconds = target, draft_seconds
        options = [(0.0, 0.0), *self._options(rows, [1.0] * len(rates), rates)]
        self._tokens_per_second = max((rows + gain) / (target[rows] + cost) for gain, cost in options)

    def goes_on(self, rows: int, chances: Sequence[float], rates: Sequence[float]) -> bool:
        """`chances` has, for each sequence that may go on, the chance that all of its draft so far is accepted."""
        # Short of the best speed by a little, since the option that gives that speed only breaks even.
        return any(gain > 0.98 * self._tokens_per_second * cost for gain, cost in self._options(rows, chances, rates))

    def keeps(self, rows: int, chance: float) -> bool:
        """Whether a token that is drafted already is worth its row, the last of `rows`."""
        return chance > self._tokens_per_second * (self._target[rows] - self._target[rows - 1])

    def _options(self, rows: int, chances: Sequence[float], rates: Sequence[float]) -> list[tuple[float, float]]:
        """The tokens gained and the seconds spent by one more token for each sequence, by two more, and so on."""
        options, gain = [], 0.0
        for steps, more_rows in enumerate(range(rows + len(rates), len(self._target), len(rates)), 1):
            gain += sum(chance * rate**steps for chance, rate in zip(chances, rates, strict=True))
            options.append((gain, steps * self._draft_seconds + self._target[more_rows] - self._target[rows]))
        return options
