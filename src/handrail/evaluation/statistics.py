"""How far a count of right answers can be trusted."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist

LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """Unlike the normal approximation, it holds for few rows, and at none or all right."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    low, high = ((centre + side) / (total + _Z**2) for side in (-spread, spread))
    return low if right else 0.0, high if right < total else 1.0


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Exact and two-sided. If two models are equally good, each row that only one gets right is a coin's toss."""
    tosses = gained + lost
    ways = accumulate(range(min(gained, lost)), lambda last, k: last * (tosses - k) // (k + 1), initial=1)
    return min(1.0, 2 * sum(ways) / (1 << tosses))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted for their number, since among many checkpoints one would look better by luck."""
    order = sorted(range(len(p_values)), key=p_values.__getitem__)
    scaled = (min(1.0, p_values[index] * (len(order) - rank)) for rank, index in enumerate(order))
    return [value for _, value in sorted(zip(order, accumulate(scaled, max), strict=True))]
