"""Confidence intervals and significance tests for counts of right answers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist

LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval for `right` out of `total`.

    Unlike the normal approximation, it holds for few rows, and when none or all are right.
    """
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    low, high = ((centre + side) / (total + _Z**2) for side in (-spread, spread))
    return low if right else 0.0, high if right < total else 1.0


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Return the two-sided p-value of McNemar's exact test.

    `gained` and `lost` count the rows that only one of two models gets right. If the models are equally good, each such
    row is a fair coin toss.
    """
    tosses = gained + lost
    ways = accumulate(range(min(gained, lost)), lambda last, k: last * (tosses - k) // (k + 1), initial=1)
    return min(1.0, 2 * sum(ways) / (1 << tosses))


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values with Holm's correction for multiple comparisons, in their original order.

    Without it, one of many checkpoints would look better by luck.
    """
    order = sorted(range(len(p_values)), key=p_values.__getitem__)
    scaled = (min(1.0, p_values[index] * (len(order) - rank)) for rank, index in enumerate(order))
    return [value for _, value in sorted(zip(order, accumulate(scaled, max), strict=True))]
