"""The figures of one run at one rate, and whether the server holds that rate."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from handrail.bench.load.open_loop import Timing
from handrail.core.json_values import Json

PERCENTILES = (50, 95, 99)
LIMITED_PERCENTILE = 95
MAX_FAILED = 0.01  # the share of requests that may fail at a rate that holds
TITLES = {"first_token": "First token", "between_tokens": "Between tokens", "total": "Whole reply"}

# A queue grows if latency rises by this many seconds each second, which is about the share by which the rate exceeds
# the server's capacity, and has risen by this factor, which a batch that is merely filling up seldom does.
_GROWTH, _GROWTH_FACTOR = 0.05, 1.5
_LEAST_RISE = 0.5  # seconds. In a short run, one burst of arrivals can cause a smaller rise.
_FEWEST_FOR_GROWTH = 12
# The client is behind if its p99 lag is over both of these: seconds, and a share of the median reply's time.
_LAG_SECONDS, _LAG_SHARE = 0.01, 0.05
_BUSY_CORES = 0.8  # Python's threads share one core


@dataclass(frozen=True, slots=True)
class Limits:
    """The most seconds that the 95th percentile may take. It is false if neither is set."""

    total: float | None = None
    first_token: float | None = None

    def __bool__(self) -> bool:
        return bool(self.by_figure)

    @property
    def by_figure(self) -> dict[str, float]:
        limits = {"total": self.total, "first_token": self.first_token}
        return {name: limit for name, limit in limits.items() if limit is not None}


def rank(percent: int, count: int) -> int:
    """Return the place of a percentile among `count` sorted values, from 1. It is always a value that was measured."""
    return -(-percent * count // 100)


def percentiles(values: Iterable[float]) -> Json | None:
    ordered = sorted(values)
    return {f"p{each}": ordered[rank(each, len(ordered)) - 1] for each in PERCENTILES} if ordered else None


def summarize_run(rate: float, timings: Sequence[Timing], limits: Limits, client_cores: float = 0.0) -> Json:
    """Return a run's figures. `client_cores` is how much of a core this process used meanwhile.

    A request that timed out is in the percentiles, with the time at which it was given up. To leave out the slowest
    requests would flatter an overloaded server. Other failures are left out, as a quick refusal would flatter it too.
    """
    answered = [each for each in timings if not each.error]
    timed = [each for each in timings if not each.error or each.timed_out]
    seconds = max(len(timings) / rate, *(each.arrival + each.total for each in timings))
    kinds = Counter(each.error.kind for each in timings if each.error)
    messages = {each.error.kind: each.error.message for each in reversed(timings) if each.error}
    cached = [each for each in answered if each.prompt_tokens and each.cached_tokens is not None]
    prompt_tokens = sum(each.prompt_tokens or 0 for each in cached)
    tokens = sum(each.tokens for each in answered)
    run: Json = {
        "rate": rate,
        "sent": len(timings),
        "answered": len(answered),
        "failed": kinds.total(),
        "errors": {kind: {"count": count, "first": messages[kind]} for kind, count in kinds.most_common()},
        "seconds": seconds,
        "requests_per_second": len(answered) / seconds,
        "tokens_per_second": tokens / seconds,
        "tokens_per_event": tokens / sum(len(each.gaps) + 1 for each in answered) if answered else None,
        "cached_share": sum(each.cached_tokens or 0 for each in cached) / prompt_tokens if cached else None,
        "first_token": percentiles(each.first_token for each in timed),
        "between_tokens": percentiles(gap for each in timed for gap in each.gaps),
        "total": percentiles(each.total for each in timed),
        "client_lag": percentiles(each.lag for each in timings),
        "queue_grows": any(_grows(timed, name) for name in ("first_token", "total")),
    }
    tolerated = max(_LAG_SECONDS, _LAG_SHARE * median(each.total for each in timings))
    run["client_fell_behind"] = run["client_lag"]["p99"] > tolerated or client_cores > _BUSY_CORES
    run["problems"] = list(_problems(run, timings, limits))
    run["holds"] = not run["problems"]
    run["requests"] = [
        {"arrival": t.arrival, "first_token": t.first_token, "total": t.total, "error": t.error and t.error.kind}
        for t in timings
    ]
    return run


def _problems(run: Json, timings: Sequence[Timing], limits: Limits) -> Iterator[str]:
    """Yield each reason why the server does not hold the run's rate."""
    if run["failed"] > MAX_FAILED * run["sent"]:
        yield f"{run['failed']:,} of {run['sent']:,} requests failed"
    for name, limit in limits.by_figure.items():
        ordered = sorted(math.inf if each.error else getattr(each, name) for each in timings)
        if limit < (seconds := ordered[rank(LIMITED_PERCENTILE, len(ordered)) - 1]) < math.inf:
            yield f"the {TITLES[name].lower()} takes {seconds:,.3f} s at p{LIMITED_PERCENTILE}, over {limit:g} s"
    if run["queue_grows"]:
        yield "the queue keeps growing"


def _grows(timings: Sequence[Timing], figure: str) -> bool:
    """Return whether the median latency rises from each third of the run to the next, and by enough."""
    if len(timings) < _FEWEST_FOR_GROWTH:
        return False
    size = len(timings) // 3
    thirds = timings[:size], timings[size:-size], timings[-size:]
    early, middle, late = (median(getattr(each, figure) for each in third) for third in thirds)
    elapsed = median(each.arrival for each in thirds[2]) - median(each.arrival for each in thirds[0])
    is_steep = late - early > max(_LEAST_RISE, _GROWTH * elapsed)
    return bool(early < middle < late and late > _GROWTH_FACTOR * early and is_steep)
