import random
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.engine_request import CacheDivision, ImageInputs, ImageSpan, LoadedAdapter
from handrail.core.errors import ClosedError, EngineError, InputError, OverloadedError
from handrail.core.identity import Identity
from handrail.core.runner import BLOCK_SIZE
from handrail.core.settings import Settings
from handrail.engine.draft_policy import DraftPolicy
from handrail.engine.engine import Engine
from handrail.engine.overlap import OverlapPolicy
from handrail.engine.step_times import StepTimes
from tests.support.fake_runner import POISON, Collector, FakeRunner, OverlappingFakeRunner, draft_model_for, reply_to
from tests.support.requests import request_for

pytestmark = pytest.mark.once

STEMS = [tuple(range(10, 60)), (*range(10, 31), *range(100, 130)), (5,) * 50]
PLACES = [(0, 2), (12, 14), (26, 3)]  # of images: where each starts, and its size


def engine_on(runner, draft_model=None, **options):
    return closing(Engine(runner, Settings(**options), draft_model))


def submit(engine, *requests):
    streamers = [Collector(request) for request in requests]
    return streamers, engine.submit([(streamer.request, streamer) for streamer in streamers])


def run(engine, *requests):
    streamers, _ = submit(engine, *requests)
    return [streamer.wait() for streamer in streamers], streamers


def check_pool(pool, held):
    """Assert that the pool's bookkeeping agrees with `held`, which lists each block once for each holder."""
    holders = Counter(held)
    blocks = [*holders, *pool._idle, *pool._free]
    assert sorted(block.id for block in blocks) == list(range(pool._num_created)), "a block is lost or listed twice"
    assert all(block.ref_count == holders[block] for block in blocks)
    assert not any(block.parent or block.children for block in pool._free), "a free block is in the tree"
    assert pool.num_idle_blocks <= pool._max_idle_blocks


def check_slots(pool, held):
    holders = Counter(slot for slot in held if slot is not None)
    assert sorted([*holders, *pool._idle, *pool._free]) == list(range(pool.num_slots)), "a slot is lost or listed twice"
    assert pool._ref_counts == holders
    assert all(block.parent or block.id < 0 for block in pool._slots), "a slot is kept for a block that left the tree"
    assert pool.num_idle_slots <= pool._max_idle_slots


def check_cache(cache, allocations):
    check_pool(cache.blocks, [block for a in allocations for block in (*a.block_table, a.copy_source) if block])
    check_slots(
        cache.windows, [slot for a in allocations for slot in (*a.window_blocks.values(), a.window_copy_source)]
    )
    check_slots(cache.states, [slot for a in allocations for slot in (a.state, *a.next_states.values())])


@st.composite
def streamers(draw):
    stem = draw(st.sampled_from(STEMS))[: draw(st.integers(1, 50))]
    prompt = (*stem, *draw(st.lists(st.integers(0, 6), max_size=5)))
    ends = draw(st.sampled_from([frozenset(), frozenset(), frozenset({3})]))
    request = request_for(prompt, 1, eos_token_ids=ends, decoder_input_details=draw(st.integers(0, 5)) == 0)
    request = replace(request, params=request.params.replace(max_new_tokens=draw(st.integers(0, 40))))
    request = replace(request, cache_salt=draw(st.sampled_from([None, None, "a"])), turn_ends=(len(stem),))
    divisions = draw(st.lists(st.tuples(st.integers(0, len(prompt) - 1), st.sampled_from("ab")), max_size=2))
    request = replace(request, cache_divisions=tuple(CacheDivision(*each) for each in divisions))
    request = replace(request, learns_drafts=draw(st.booleans()))
    if shift := draw(st.sampled_from([0, 0, 0, 1, 2])):
        request = replace(request, adapter=LoadedAdapter(Identity("same name", "base", str(shift)), shift))
    if len(stem) > 30 and (digest := draw(st.sampled_from([None, "1", "2"]))):
        spans = [ImageSpan(digest, start, np.zeros((size, 1)), None, digest == "2") for start, size in PLACES]
        request = replace(request, image_spans=tuple(spans))
    elif not request.params.prompt_logprobs and draw(st.integers(0, 4)) == 0:
        request = replace(request, image_inputs=ImageInputs(prompt, {}, None))
    return Collector(request, stop_at=draw(st.none() | st.integers(1, 30)))


@settings(max_examples=400)
@given(
    rounds=st.lists(st.lists(streamers(), min_size=1, max_size=7), min_size=1, max_size=3),
    blocks=st.sampled_from([6, 7, 9, 14, 60]),
    max_batched_tokens=st.sampled_from([1, 5, 17, 200]),
    step_sequences=st.sampled_from([None, None, 1]),
    window=st.sampled_from([(0, 0), (0, 0), (1, 2), (16, 2), (20, 3), (20, 5), (33, 40), (200, 6)]),
    num_states=st.sampled_from([0, 0, 0, 2, 6, 9, 40]),
    draft=st.sampled_from(
        [
            None,
            None,
            {"shares_cache": True},
            {"shares_cache": False, "blocks": 7, "vocab_size": 50},
            {"shares_cache": False, "max_batched_tokens": 9, "num_states": 9},
            {"shares_cache": False, "sliding_window": 20, "num_window_blocks": 4},
        ]
    ),
    options=st.fixed_dictionaries(
        {
            "max_batch_size": st.sampled_from([1, 3, 64]),
            "prefix_cache": st.booleans(),
            "prefix_cache_tokens": st.sampled_from([None, 1, 40]),
            "speculation": st.booleans(),
        }
    ),
    cancel_at=st.integers(0, 60),
    overlap=st.sampled_from([None, None, (1, 0), (0.7, 0), (1, 0.1)]),  # the chances of overlap and of a failure
)
def test_no_schedule_changes_an_answer_or_loses_a_block(
    rounds, blocks, max_batched_tokens, step_sequences, window, num_states, draft, options, cancel_at, overlap
):
    layout = {"sliding_window": window[0], "num_window_blocks": window[1], "num_states": num_states}
    layout["overwrites_states"] = cancel_at % 2 == 0 and not overlap
    runner = (OverlappingFakeRunner if overlap else FakeRunner)(
        blocks, max_batched_tokens, step_sequences=step_sequences, **layout
    )
    chance, handles, faults = random.Random(cancel_at), [], []
    runner.fails = lambda _: chance.random() < overlap[1]
    draft_model = draft and draft_model_for(runner, **draft)
    with (
        patch.multiple(DraftPolicy, goes_on=lambda _, rows, *__: rows % 7, keeps=lambda _, rows, chance: rows % 3),
        patch.object(StepTimes, "estimate", lambda _, most_rows: [1.0] * (most_rows + 1)),  # so every draft pays
        patch.object(OverlapPolicy, "pays", lambda *_: chance.random() < overlap[0]),
        patch("handrail.engine.draft_proposer.logger.warning", lambda *said: faults.append(said)),
        engine_on(runner, draft_model, **options) as engine,
    ):
        scheduler = engine._scheduler

        def inspect(works):
            try:
                check_cache(scheduler.cache, [sequence.allocation for sequence in scheduler.running])
                assert sum(work.size for work in works if not work.request.image_inputs) <= max_batched_tokens
                assert len(works) <= min(step_sequences or 64, options["max_batch_size"])
            except AssertionError as fault:
                faults.append(fault)
            if len(runner.steps) == cancel_at and handles:
                handles[-1].cancel()

        runner.before_step = inspect
        for together in rounds:
            for streamer in together:
                if streamer.request.image_spans and (max_batched_tokens < 14 or window[1] == 2):
                    streamer.request = replace(streamer.request, image_spans=())  # which is refused
            handles += engine.submit([(streamer.request, streamer) for streamer in together])
            for streamer in together:
                streamer.wait()
        check_cache(scheduler.cache, [])
        if draft_model:
            check_cache(engine._proposer._cache, [])
        assert engine.scheduler_stats.used_tokens == 0
    assert not faults
    for streamer in (streamer for together in rounds for streamer in together):
        [ending], expected = streamer.endings, reply_to(streamer.request)[: streamer.stop_at]
        assert ending.error is None
        assert streamer.tokens == (
            expected[: len(streamer.tokens)] if ending.finish_reason == "cancelled" else expected
        )
        if streamer.request.params.prompt_logprobs and ending.finish_reason != "cancelled":
            assert tuple(token.logprob for token in ending.prefill[1:]) == tuple(
                -float(token) for token in streamer.request.prompt_token_ids[1:]
            )


@pytest.mark.parametrize("room", [{"max_batched_tokens": 39}, {"sliding_window": 20, "num_window_blocks": 3}])
def test_an_image_that_no_step_can_hold_is_refused(room):
    request = replace(request_for(STEMS[0]), image_spans=(ImageSpan("1", 5, np.zeros((40, 1)), None, True),))
    with engine_on(FakeRunner(**room)) as engine, pytest.raises(InputError, match="image of 40 tokens"):
        submit(engine, request)


def test_a_small_cache_preempts_and_still_answers():
    requests = [request_for((n, n + 1), 60) for n in range(4)]
    with engine_on(FakeRunner(blocks=8)) as engine:
        _, streamers = run(engine, *requests)
    assert engine.stats.preemptions > 0
    assert [streamer.tokens for streamer in streamers] == list(map(reply_to, requests))


def test_drafts_save_steps_and_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(StepTimes, "record", lambda *_: None)  # the fake runner's real times say nothing
    steps = {}
    for speculation in (True, False):
        with engine_on(FakeRunner(), speculation=speculation) as engine:
            run(engine, request_for((1, 2, 3), 200))
        steps[speculation] = engine.stats.steps
    assert steps[False] == 200
    assert steps[True] < 160


@pytest.mark.parametrize(("enabled", "expected"), [(True, [0, 49, 49, 20]), (False, [0, 0, 0, 0])])
def test_a_repeated_prompt_and_its_prefix_are_cached_to_the_token(enabled, expected):
    with engine_on(FakeRunner(), prefix_cache=enabled) as engine:
        endings = [run(engine, request_for(STEMS[0][:length], 3))[0][0] for length in (50, 50, 50, 21)]
    assert [ending.num_cached_tokens for ending in endings] == expected


def test_a_prefix_shared_within_a_batch_is_prefilled_once():
    with engine_on(runner := FakeRunner(max_batched_tokens=500)) as engine:
        run(engine, *(request_for((*STEMS[0], n, n), 1) for n in range(8)))
    assert sum(work.size for works in runner.steps for work in works) == 50 + 8 * 2


def test_the_prefix_cache_is_bounded_and_drops_the_least_recently_used():
    first, second, third = (request_for((n,) * 32, 1) for n in range(3))
    with engine_on(FakeRunner(), prefix_cache_tokens=4 * BLOCK_SIZE) as engine:
        endings = [run(engine, request)[0][0] for request in (first, second, first, third, first, second)]
        assert engine.scheduler_stats.kept_tokens <= 4 * BLOCK_SIZE
    assert [ending.num_cached_tokens for ending in endings] == [0, 0, 31, 0, 31, 0]


def test_only_requests_with_the_same_salt_share_a_prefix_and_no_salt_is_remembered():
    with engine_on(FakeRunner(), prefix_cache_tokens=8 * BLOCK_SIZE) as engine:
        requests = [replace(request_for(STEMS[0], 1), cache_salt=salt) for salt in ("a", None, "a", *"bcdefg")]
        assert [run(engine, request)[0][0].num_cached_tokens for request in requests[:4]] == [0, 0, 49, 0]
        assert [ending.num_cached_tokens for ending in run(engine, *requests[4:])[0]] == [0] * 5
        assert len(engine._scheduler.cache.blocks._roots) <= 8


@pytest.mark.parametrize("together", [False, True])
def test_a_prefix_is_shared_up_to_the_first_division_with_another_owner(together):
    def request(*owners):
        return replace(request_for(STEMS[0], 1), cache_divisions=tuple(map(CacheDivision, (10, 21), owners)))

    requests = [request("key", "ann"), request("key", "bob"), request("other", "ann"), request("key", "ann")]
    with engine_on(FakeRunner()) as engine:
        endings = run(engine, *requests)[0] if together else [run(engine, each)[0][0] for each in requests]
    assert [ending.num_cached_tokens for ending in endings] == [0, 21, 10, 49]


def test_many_labels_look_up_their_long_prompt_twice_each_and_let_a_neighbour_pass():
    prompt = tuple(range(1000, 1800))
    scored = [request_for((*prompt, n, n), 1, decoder_input_details=True) for n in range(40)]
    labels = [replace(request, score_start=len(prompt) - 1) for request in scored]
    with engine_on(runner := FakeRunner(200, 32), max_batch_size=8) as engine:
        cache = engine._scheduler.cache
        with patch.object(cache, "match", wraps=cache.match) as match:
            run(engine, *labels, neighbour := request_for((1, 2, 3), 1))
    assert len(runner.steps) > 25 and match.call_count <= 2 * 41
    assert any(work.request is neighbour for work in runner.steps[0])


def test_a_sequence_holds_only_the_window_blocks_that_it_sees():
    request, held = request_for(tuple(range(1000, 1400)), 200), []
    with engine_on(runner := FakeRunner(64, 32, sliding_window=32, num_window_blocks=64), speculation=False) as engine:
        runner.before_step = lambda _: held.append(64 - engine._scheduler.cache.windows.num_free_slots)
        _, [streamer] = run(engine, request)
        [again], _ = run(engine, request_for((*request.prompt_token_ids, *streamer.tokens, 1), 1))
    assert streamer.tokens == reply_to(request)
    assert max(held) <= 5
    assert again.num_cached_tokens == 599


def test_a_recurrent_model_computes_a_system_prompt_and_earlier_turns_once():
    def turn(*token_ids):
        [ending], [streamer] = run(engine, replace(request_for(token_ids, 20), turn_ends=(50, len(token_ids) - 3)))
        return ending.num_cached_tokens, streamer.tokens

    with engine_on(FakeRunner(num_states=16)) as engine:
        cached, reply = turn(*STEMS[0], *STEMS[1])
        assert cached == 0
        assert turn(*STEMS[0], *STEMS[2])[0] == 50
        assert turn(*STEMS[0], *STEMS[1], *reply, 1, 2, 3)[0] == 50 + 51 + 19
        assert turn(*STEMS[0], *STEMS[1][:-2], *reply, 1, 2, 3)[0] == 98  # a template that rewrites the last turn


def test_a_recurrent_model_keeps_a_snapshot_where_prompts_branch():
    requests = [request_for((*STEMS[0], *(n,) * 40), 1) for n in range(8)]
    with engine_on(runner := FakeRunner(max_batched_tokens=500, num_states=40)) as engine:
        run(engine, *requests)
    assert sum(work.size for works in runner.steps for work in works) == 50 + 8 * 40
    with engine_on(FakeRunner(num_states=40)) as engine:
        assert [run(engine, request)[0][0].num_cached_tokens for request in requests[:3]] == [0, 0, 50]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    with engine_on(runner := FakeRunner(blocks=200, max_batched_tokens=32), speculation=False) as engine:
        endings, _ = run(engine, request_for(tuple(range(1000, 2000)), 1), request_for((1, 2, 3), 10))
    assert endings[1].timing.finished < endings[0].timing.first_token
    assert all(len(works) == 2 for works in runner.steps[:10])


@pytest.mark.parametrize("num_states", [0, 16])
def test_one_failure_stays_its_own(num_states):
    good = request_for((1, 2, 3), 8)
    with engine_on(FakeRunner(num_states=num_states)) as engine:
        (before, failed, after), streamers = run(engine, good, request_for((4, POISON), 8), good)
        assert engine.healthy
        assert engine.scheduler_stats.used_tokens == 0
    assert isinstance(failed.error, EngineError)
    assert "poisoned" in str(failed.error)
    assert (before.finish_reason, after.finish_reason) == ("length", "length")
    assert streamers[0].tokens == streamers[2].tokens == reply_to(good)


def test_a_streamer_that_raises_fails_only_itself():
    broken, sound = Collector(request_for((1,), 5)), Collector(request_for((2,), 5))
    broken.on_token = lambda *_: 1 / 0
    with engine_on(FakeRunner()) as engine:
        engine.submit([(streamer.request, streamer) for streamer in (broken, sound)])
        assert isinstance(broken.wait().error, EngineError)
        assert sound.wait().finish_reason == "length"


def test_a_full_queue_refuses_the_whole_call_and_cancelling_frees_it():
    runner = FakeRunner()
    runner.gate = threading.Semaphore(0)
    with engine_on(runner, max_queue=2, max_batch_size=1) as engine:
        running, handles = submit(engine, request_for((1,), 500))
        while not engine.scheduler_stats.running:
            time.sleep(0.001)
        queued, more = submit(engine, request_for((2,), 500))
        with pytest.raises(OverloadedError, match="max_queue is 2"):
            submit(engine, request_for((3,), 1), request_for((4,), 1))
        assert engine.scheduler_stats.waiting == 1
        for handle in (*handles, *more):
            handle.cancel()
        runner.gate.release()
        assert [streamer.wait().finish_reason for streamer in (*running, *queued)] == ["cancelled"] * 2
    assert len(runner.steps) == 1


def test_closing_ends_every_request_and_the_runner():
    runner = FakeRunner()
    runner.before_step = lambda _: time.sleep(0.01)
    with engine_on(runner, max_batch_size=1) as engine:
        streamers, _ = submit(engine, request_for((1,), 900), request_for((2,), 900))
    assert [[type(ending.error) for ending in streamer.endings] for streamer in streamers] == [[ClosedError]] * 2
    assert runner.closed
    with pytest.raises(ClosedError, match="closed"):
        submit(engine, request_for((1,), 1))


def test_a_dead_engine_says_so_to_everybody():
    runner = FakeRunner()
    runner.release = lambda _: 1 / 0
    with engine_on(runner) as engine:
        endings, _ = run(engine, request_for((1,), 1), request_for((2,), 9))
        assert not engine.healthy
    assert all(isinstance(ending.error, ClosedError) and "ZeroDivisionError" in str(ending.error) for ending in endings)
