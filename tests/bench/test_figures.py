"""The arithmetic of a load test, on timings that come from a simulated queue and no clock."""

import heapq

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.bench.load.latency import Limits, percentiles, summarize_run
from handrail.bench.load.open_loop import Timing
from handrail.bench.load.search import MAX_RUNS, PRECISION, find_highest_rate
from handrail.bench.load.traffic import arrival_times
from handrail.client.connection import TIMEOUT, RequestError

pytestmark = pytest.mark.once


def simulated(rate, seed=0, seconds=30):
    """Return the timings of a server with 8 slots that can answer 20 requests a second."""
    free, draws = [0.0] * 8, np.random.default_rng(seed)
    for arrival in arrival_times(rate, round(rate * seconds), seed):
        start = max(arrival, free[0])
        heapq.heapreplace(free, end := start + draws.uniform(0.1, 0.7))
        yield Timing(arrival, start + 0.1 - arrival, end - arrival)


def steady(count=100):
    return [Timing(at / 10, 0.1, 1, (0.3,) * 3, tokens=4) for at in range(count)]


def test_arrivals_are_seeded_offer_exactly_the_rate_and_have_exponential_gaps():
    times = arrival_times(5, 20_000, seed=1)
    gaps = np.diff([0, *times])
    assert times == arrival_times(5, 20_000, seed=1) != arrival_times(5, 20_000, seed=2)
    assert gaps.min() >= 0 and 3990 < times[-1] < 4000
    for share in (0.1, 0.5, 0.9, 0.99):
        assert np.quantile(gaps, share) == pytest.approx(-np.log(1 - share) / 5, rel=0.06)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(0, 100), min_size=1, max_size=250))
def test_percentiles_are_numpys(values):
    assert percentiles(values) == {f"p{p}": np.percentile(values, p, method="inverted_cdf") for p in (50, 95, 99)}


@pytest.mark.parametrize("seed", range(10))
def test_a_queue_grows_only_past_saturation_however_generous_the_limit(seed):
    runs = [summarize_run(rate, list(simulated(rate, seed)), Limits(1000)) for rate in (1, 10, 17, 24, 40)]
    assert [run["problems"] for run in runs] == [[]] * 3 + [["the queue keeps growing"]] * 2


def test_a_small_rise_in_a_short_run_is_no_growing_queue():
    assert summarize_run(60, [Timing(at / 60, 0.02, 0.05 + at / 800) for at in range(180)], Limits(2))["holds"]


def test_failures_count_against_a_rate_and_never_flatter_its_percentiles():
    def run(count, error, seconds, limits):
        failed = [Timing(at, seconds, seconds, error=RequestError(error, "No.")) for at in range(count)]
        return summarize_run(10, failed + steady(100 - count), limits)

    assert run(1, "HTTP 429", 0.001, Limits(1))["holds"]
    refused = run(60, "HTTP 429", 0.001, Limits(1))
    assert refused["problems"] == ["60 of 100 requests failed"] and refused["total"]["p50"] == 1
    assert refused["errors"] == {"HTTP 429": {"count": 60, "first": "No."}}
    timed_out = run(2, TIMEOUT, 60, Limits())
    assert not timed_out["holds"] and timed_out["total"] == {"p50": 1, "p95": 1, "p99": 60}
    assert run(100, "HTTP 500", 0.1, Limits(1))["total"] is None


def test_each_limit_and_the_throughput():
    assert summarize_run(10, steady(), Limits(1, 0.1))["holds"]
    run = summarize_run(10, steady(), Limits(0.9, 0.09))
    assert [problem[:15] for problem in run["problems"]] == ["the whole reply", "the first token"]
    assert (run["seconds"], run["tokens_per_second"]) == pytest.approx((10.9, 400 / 10.9))


def test_a_client_that_is_late_or_busy_says_so():
    late = [Timing(10, 0.3, 1.2, lag=0.2)] * 2
    cases = [(steady(), 0.1), (steady() + late, 0.1), (steady(), 0.9)]
    assert [summarize_run(10, each, Limits(), cores)["client_fell_behind"] for each, cores in cases] == [0, 1, 1]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(0.01, 10_000), st.floats(0.01, 1000))
def test_the_search_is_bounded_and_brackets_the_capacity(capacity, first):
    tried = []
    held, failed = find_highest_rate(lambda rate: tried.append(rate) or rate <= capacity, first, lowest=0.3)
    assert len(set(tried)) == len(tried) <= MAX_RUNS and min(tried) >= 0.3
    assert held == max((rate for rate in tried if rate <= capacity), default=None)
    assert failed == min((rate for rate in tried if rate > capacity), default=None)
    if capacity > 0.4 and 1 / 7 < capacity / max(first, 0.3) < 7:
        assert failed <= held * PRECISION
