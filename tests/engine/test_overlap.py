"""The engine on a runner that takes a step while the one before is still running."""

import gc
import random
from types import SimpleNamespace

import pytest

from handrail.core.errors import ClosedError, DeviceLostError, EngineError
from handrail.core.runner import PENDING
from handrail.engine.overlap import OverlapPolicy
from tests.engine.test_engine import engine_on, run
from tests.support.fake_runner import POISON, Collector, OverlappingFakeRunner, reply_to
from tests.support.requests import request_for

pytestmark = pytest.mark.once


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(OverlapPolicy, "pays", lambda *_: True)


def test_each_token_is_delivered_after_the_next_step_is_queued_and_no_step_is_wasted_on_a_known_end(always):
    runner, streamer, queued = OverlappingFakeRunner(), Collector(request_for((1, 2, 3), 20)), []
    receive = streamer.on_token
    streamer.on_token = lambda *given: queued.append(len(runner.queue)) or receive(*given)
    with engine_on(runner, speculation=False) as engine:
        engine.submit([(streamer.request, streamer)])
        streamer.wait()
    assert streamer.tokens == reply_to(streamer.request)
    assert queued == [1] * 19 + [0]
    assert (engine.stats.steps, engine.stats.overlapped_steps) == (20, 19)


def test_a_stop_string_gives_no_token_more_and_its_reply_is_cached_for_the_next_turn(always):
    streamer = Collector(request_for(tuple(range(10, 40)), 50), stop_at=7)
    with engine_on(OverlappingFakeRunner(num_states=16), speculation=False) as engine:
        [sequence] = engine.submit([(streamer.request, streamer)])
        assert streamer.wait().finish_reason == "stop_sequence"
        [ending], [again] = run(engine, request_for((*sequence.token_ids, 1, 2), 5))
    assert streamer.tokens == reply_to(streamer.request)[:7] and PENDING not in sequence.token_ids
    assert ending.num_cached_tokens == 30 + 6 and again.tokens == reply_to(again.request)


def test_a_request_that_fails_to_launch_leaves_the_running_ones_their_tokens(always):
    good, bad = Collector(request_for((1, 2, 3), 30)), Collector(request_for((4, POISON), 8))
    with engine_on(runner := OverlappingFakeRunner(), speculation=False) as engine:
        runner.before_step = lambda _: len(runner.steps) == 5 and engine.submit([(bad.request, bad)])
        engine.submit([(good.request, good)])
        assert isinstance(bad.wait().error, EngineError) and good.wait().error is None
    assert good.tokens == reply_to(good.request)


def test_a_device_that_is_lost_with_two_steps_in_its_queue_ends_every_request(always):
    def lose(_):
        if len(runner.steps) == 3:
            raise DeviceLostError("GPU 0 no longer works")

    with engine_on(runner := OverlappingFakeRunner(), speculation=False) as engine:
        runner.before_step = lose
        endings, streamers = run(engine, request_for((1,), 30), request_for((2,), 30))
    assert all(isinstance(ending.error, ClosedError) and "GPU 0" in str(ending.error) for ending in endings)
    assert [len(streamer.endings) for streamer in streamers] == [1, 1]


@pytest.mark.parametrize(
    ("host_ms", "copies", "overlaps", "drafts"),
    [(100, False, True, False), (100, True, False, True), (1, False, False, False), (50000, True, True, False)],
)
def test_overlap_or_drafts_are_used_as_each_pays(monkeypatch, host_ms, copies, overlaps, drafts):
    """A step takes the device 1,000 ms. The model either copies its prompt or never repeats a token."""
    clock = iter(range(10**6))
    ticks = SimpleNamespace(perf_counter=lambda: next(clock) * host_ms / 2000)
    monkeypatch.setattr("handrail.engine.engine.time", ticks)
    prompt = tuple(random.Random(0).sample(range(10, 900), 200))
    runner = OverlappingFakeRunner(200, 512, speculative_budget=16, step_seconds=[1.0] * 513)
    runner.next_token = lambda ids: prompt[len(ids) - 200] if copies else 1000 + len(ids)
    with engine_on(runner) as engine:
        _, [streamer] = run(engine, request_for(prompt, 200))
    assert len(streamer.tokens) == 200
    assert (engine.stats.overlapped_steps > 150, engine.stats.accepted_tokens > 150) == (overlaps, drafts)


@pytest.mark.parametrize(("before", "after"), [(700, 20_000), (0, 0), (10**6, 10**6)])
def test_the_collector_runs_less_often_unless_the_host_has_chosen_so_already(before, after):
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(before)
        with engine_on(OverlappingFakeRunner()):
            assert gc.get_threshold() == (after, *thresholds[1:])
    finally:
        gc.set_threshold(*thresholds)
