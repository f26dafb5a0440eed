"""A load test of a running server, at one rate or in search of the highest."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from handrail.bench.load.latency import LIMITED_PERCENTILE, Limits, rank, summarize_run
from handrail.bench.load.open_loop import Timing, send_all, time_request
from handrail.bench.load.search import MAX_RUNS, find_highest_rate
from handrail.bench.load.traffic import Traffic, arrival_times
from handrail.client.server import Server
from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.core.terminal import printable
from handrail.data.source import Source

_WARM_UPS = 3  # requests that go first, one at a time, and are not measured
_FEWEST_REQUESTS = 10  # the search tries no rate at which a run would have fewer

# A progress reporter. It takes the rate, how many of the run's requests have ended, and their total.
Progress = Callable[[float, int, int], None]


@dataclass(frozen=True, slots=True)
class LoadSpec:
    """What a load test is to do. Each run has arrivals for `duration` seconds, or until it has sent `requests`."""

    rate: float | None  # None asks for the highest rate that keeps the limits
    limits: Limits
    duration: float
    requests: int
    timeout: float
    seed: int = 0
    parameters: Json = field(default_factory=dict)  # a handler's parameters, for the rows that lack their own
    extra_body: Json = field(default_factory=dict)

    def count_at(self, rate: float) -> int:
        return max(1, round(min(self.requests, rate * self.duration)))


class _NoAnswerError(BatchError):
    """The server has answered none of several requests, although it had no other work from us."""


def load_test(server: Server, source: Source, spec: LoadSpec, progress: Progress = lambda *_: None) -> Json:
    """Return the results that `--json` prints. Raise BatchError if the server answers no request at all."""
    most = spec.count_at(spec.rate) + _WARM_UPS if spec.rate else MAX_RUNS * (spec.requests + _WARM_UPS)
    test = _LoadTest(server, Traffic(source, server, most, spec.seed, spec.parameters, spec.extra_body), spec, progress)
    alone, stopped = test.warm_up(_WARM_UPS), None
    try:
        if spec.rate:
            test.run(spec.rate)
        else:
            find_highest_rate(test.run, first=1 / alone, lowest=_FEWEST_REQUESTS / spec.duration)
    except _NoAnswerError as error:
        stopped = str(error)
    return {
        "server": server.address.name,
        "data": str(source.data),
        "seed": spec.seed,
        "limits": asdict(spec.limits),
        "searched": spec.rate is None,
        "highest_rate": max((run["rate"] for run in test.runs if run["holds"]), default=None),
        "stopped": stopped,
        "runs": test.runs,
    }


class _LoadTest:
    def __init__(self, server: Server, traffic: Traffic, spec: LoadSpec, progress: Progress) -> None:
        self._server, self._traffic, self._spec, self._progress = server, traffic, spec, progress
        self.runs: list[Json] = []

    def warm_up(self, wanted: int) -> float:
        """Send up to a few requests, one at a time, until `wanted` are answered. Return the quickest's seconds."""
        seconds, error = list[float](), None
        for _ in range(_WARM_UPS):
            [post] = posts = self._traffic.take(1)
            self._traffic.count_repeats(posts)
            timing = time_request(self._server, post, time.perf_counter(), 0, self._spec.timeout)
            seconds += [] if (error := timing.error) else [timing.total]
            if len(seconds) == wanted or timing.timed_out:
                break
        if not seconds:
            raise _NoAnswerError(printable(f"{self._server.address.name} does not answer even one request. {error}"))
        return min(seconds)

    def run(self, rate: float) -> bool:
        """Run the test at one rate, and return whether the server holds it."""
        spec, count = self._spec, self._spec.count_at(rate)
        if self.runs and self.runs[-1]["failed"]:  # the server may still be working on requests that were given up
            self.warm_up(1)
        posts, late, ended = self._traffic.take(count), Counter[str](), 0

        def goes_on(timings: list[Timing], ages: list[float]) -> bool:
            """Report progress, and end a search's run as soon as its rate cannot hold, to spare the server."""
            nonlocal ended
            ended += len(timings)
            self._progress(rate, ended, count)
            for name, limit in spec.limits.by_figure.items():
                late[name] += sum(bool(each.error) or getattr(each, name) > limit for each in timings)
            overdue = Counter(total=sum(age > (spec.limits.total or math.inf) for age in ages))
            return bool(spec.rate) or max((late + overdue).values(), default=0) <= count - rank(
                LIMITED_PERCENTILE, count
            )

        began, cpu = time.perf_counter(), time.process_time()
        timings = send_all(self._server, posts, arrival_times(rate, count, spec.seed), spec.timeout, goes_on)
        cores = (time.process_time() - cpu) / (time.perf_counter() - began)
        self._progress(rate, len(timings), count)
        repeated = self._traffic.count_repeats(posts[: len(timings)])
        self.runs.append({"planned": count, "repeated": repeated} | summarize_run(rate, timings, spec.limits, cores))
        return bool(self.runs[-1]["holds"])
