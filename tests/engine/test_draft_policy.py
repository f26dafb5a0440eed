"""The choice of drafts from tables and n-grams, on runners whose steps take simulated time."""

import random
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from handrail.core.draft_table import ReplyCounter
from handrail.core.engine_request import CacheDivision, LoadedAdapter
from handrail.core.identity import Identity
from handrail.core.settings import Settings
from handrail.engine import learned_tables
from handrail.engine.engine import Engine
from handrail.engine.step_times import StepTimes
from tests.support.fake_runner import Collector, FakeRunner
from tests.support.requests import request_for

pytestmark = pytest.mark.once

COSTS = {
    "cpu": lambda rows: max(1, rows / 6),
    "gpu": lambda rows: 1 + rows / 500,
    "cliff": lambda rows: 1 if rows <= 16 else 12,
    "linear": lambda rows: rows,
    "spill": lambda rows: 1 if rows <= 1 else 5,
}


def task(number):
    """Return a reply in which one token of six cannot be guessed."""
    rng = random.Random(number)
    return [rng.randrange(100, 900) if place % 6 == 5 else 10 + place for place in range(30)]


def prose(number):
    return random.Random(number).choices(range(10, 900), k=30)


def table():
    counter = ReplyCounter(10_000)
    for number in range(1000, 1100):
        counter.add(task(number))
    return counter.shared_by(3)


@pytest.fixture
def seconds(monkeypatch):
    """Return a function that answers a request for each of `fields`, and gives the simulated seconds of each wave."""
    now, noise = [0.0], random.Random(0)
    monkeypatch.setattr("handrail.engine.executor.time", SimpleNamespace(perf_counter=lambda: now[0]))

    def run(cost, replies, fields, together=1, timed=False, **settings):
        def before_step(works):
            now[0] += 0.01 * COSTS[cost](sum(work.size for work in works)) * noise.uniform(0.9, 1.1)

        step_seconds = [0.01 * COSTS[cost](rows) for rows in range(289) if timed]
        runner, waves = FakeRunner(400, 288, speculative_budget=6, step_seconds=step_seconds), []
        runner.before_step, runner.next_token = before_step, lambda ids: [*replies(ids[0]), *[0] * 20][len(ids) - 1]
        streamers = [Collector(replace(request_for((1000 + n,), 30), **own)) for n, own in enumerate(fields, 200)]
        with closing(Engine(runner, Settings(**settings))) as engine:
            for first in range(0, len(streamers), together):
                began, wave = now[0], streamers[first : first + together]
                engine.submit([(each.request, each) for each in wave])
                assert [each.wait().error for each in wave] == [None] * len(wave)
                waves.append(now[0] - began)
        assert all(each.tokens == replies(each.request.prompt_token_ids[0]) for each in streamers)
        return waves

    return run


@pytest.mark.parametrize(
    ("cost", "together", "gain"),
    [("cpu", 1, 3.2), ("gpu", 1, 3.2), ("gpu", 16, 2.7), ("cpu", 16, 0.97), ("cliff", 16, 0.97), ("linear", 1, 0.97)],
)
def test_a_table_saves_what_the_runners_costs_allow(seconds, cost, together, gain):
    """A reply takes 30 steps without drafts, and 9 at best. The first two waves are the time to learn the costs."""
    count = max(20, 8 * together)
    plain = seconds(cost, task, [{}] * count, together, speculation=False)
    assert sum(plain[2:]) / sum(seconds(cost, task, [{"draft_table": table()}] * count, together)[2:]) > gain


@pytest.mark.parametrize(("cost", "together"), [("cpu", 1), ("cpu", 16), ("gpu", 16)])
def test_replies_unlike_the_table_lose_next_to_nothing(seconds, cost, together):
    plain = seconds(cost, prose, [{}] * 64, together, speculation=False)
    assert sum(plain[1:]) / sum(seconds(cost, prose, [{"draft_table": table()}] * 64, together)[1:]) > 0.97


def test_times_from_load_spare_the_first_user_the_drafts_that_cost_more_than_they_save(seconds):
    def repetitive(number):
        return random.Random(number).choices(range(10, 14), k=30)

    [plain], [guessed] = (seconds("spill", repetitive, [{}], speculation=on) for on in (False, True))
    [timed] = seconds("spill", repetitive, [{}], timed=True)
    assert plain / guessed < 0.8 and plain / timed > 0.95


def owned_by(*owners):
    return {"learns_drafts": True, "cache_divisions": tuple(CacheDivision(0, owner) for owner in owners)}


@pytest.mark.parametrize(
    "other",
    [
        owned_by("b"),
        owned_by("a", "a user"),
        owned_by("a") | {"cache_salt": "salt"},
        owned_by("a") | {"adapter": LoadedAdapter(Identity("name", "base", "digest"), 0)},
        owned_by("a") | {"learns_drafts": False},
    ],
)
def test_what_is_learnt_speeds_up_only_the_same_caller(seconds, other):
    first, *_, learnt, stranger = seconds("cpu", task, [*[owned_by("a")] * 10, other])
    assert learnt < first / 3
    assert stranger > 0.9 * first


def test_nothing_is_learnt_from_a_request_that_does_not_ask(seconds):
    first, *_, last = seconds("cpu", task, [*[owned_by("a") | {"learns_drafts": False}] * 10, owned_by("a")])
    assert last > 0.9 * first


def test_learnt_tables_stay_within_their_bound(monkeypatch):
    monkeypatch.setattr(learned_tables, "_NGRAMS_IN_ALL", 300)
    tables = learned_tables.LearnedTables()
    for number in range(100):
        for owner in ("regular", str(number)):
            tables.learn(replace(request_for((1,), 1), **owned_by(owner)), task(0))
    assert sum(map(len, tables._counters.values())) == tables._size < 400
    assert (
        max(
            each.hits
            for each in tables.table_for(replace(request_for((1,), 1), **owned_by("regular"))).followers.values()
        )
        == 100
    )


def test_step_times_find_the_shape_despite_a_slow_start_and_a_drift():
    times, rng = StepTimes(6), random.Random(0)
    times.record(1, 30.0)
    for step in range(400):
        rows = rng.choice([1, 1, 3, 6, 12, 24])
        times.record(rows, COSTS["cpu"](rows) * (1 + step / 400) * rng.uniform(0.9, 1.1))
    assert [times.estimate(24)[rows] for rows in (1, 6, 12, 24)] == pytest.approx([2, 2, 4, 8], rel=0.12)
