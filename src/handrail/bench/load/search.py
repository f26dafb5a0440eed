"""The search for the highest rate that a server holds."""

import math
from collections.abc import Callable

MAX_RUNS = 8
PRECISION = 1.1  # the search ends once a rate that fails is at most this many times one that holds


def find_highest_rate(holds: Callable[[float], bool], first: float, lowest: float) -> tuple[float | None, float | None]:
    """Return the highest rate that held and the lowest that did not, of at most MAX_RUNS. Either may be None.

    The rate is doubled or halved until there is one of each, and the gap between them is then halved.
    """
    held: float | None = None
    failed: float | None = None
    rate = max(first, lowest)
    for _ in range(MAX_RUNS):
        rate = float(f"{rate:.3g}")
        held, failed = (rate, failed) if holds(rate) else (held, rate)
        if held is None:
            if rate <= lowest * PRECISION:
                break
            rate = max(rate / 2, lowest)
        elif failed is None:
            rate *= 2
        elif failed <= held * PRECISION:
            break
        else:
            rate = math.sqrt(held * failed)
    return held, failed
