"""On a simulated clock: a step costs what reading the weights does, until its rows cost more."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from handrail.core.settings import Settings
from handrail.engine.engine import Engine
from handrail.engine.lookup_proposer import Draft
from tests.support.fake_runner import Collector, FakeRunner, draft_model_for, reply_to
from tests.support.requests import request_for

pytestmark = pytest.mark.once


@pytest.fixture
def serve(monkeypatch):
    """Return a function that runs requests and gives the simulated seconds, the stats and the draft model's steps."""
    now = [0.0]
    for module in ("executor", "draft_proposer"):
        monkeypatch.setattr(f"handrail.engine.{module}.time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr("handrail.engine.lookup_proposer.LookupProposer.propose", lambda *_: Draft())

    def costing(runner, share):
        def before_step(works):
            now[0] += share * 0.08 * max(1, sum(work.size for work in works) / 4)

        runner.before_step = before_step
        return runner

    def run(requests, draft_share=None, shares_cache=False, next_token=None):
        began, target, draft_model = now[0], costing(FakeRunner(400), 1), None
        if draft_share:
            draft_model = draft_model_for(target, shares_cache, blocks=400)
            costing(draft_model.runner, draft_share).next_token = next_token or draft_model.runner.next_token
        streamers = [Collector(request) for request in requests]
        with closing(Engine(target, Settings(), draft_model)) as engine:
            engine.submit([(streamer.request, streamer) for streamer in streamers])
            assert [streamer.wait().error for streamer in streamers] == [None] * len(requests)
        assert [streamer.tokens for streamer in streamers] == list(map(reply_to, requests))
        assert not draft_model or draft_model.runner.closed
        return now[0] - began, engine.stats, draft_model and draft_model.runner.steps

    return run


ALONE = [request_for((1, 2, 3), 400)]


@pytest.mark.parametrize(("share", "shares_cache", "gain"), [(0.05, False, 2.2), (0.3, True, 1.4)])
def test_a_good_draft_model_saves_time(serve, share, shares_cache, gain):
    seconds, stats, _ = serve(ALONE, share, shares_cache)
    assert serve(ALONE)[0] / seconds > gain
    assert stats.accepted_tokens > stats.drafted_tokens / 2


@pytest.mark.parametrize("options", [{"draft_share": 0.3, "next_token": lambda _: 50}, {"draft_share": 1.5}])
def test_a_wrong_or_slow_draft_model_is_hardly_used(serve, options):
    assert serve(ALONE, shares_cache=True, **options)[0] < 1.05 * serve(ALONE)[0]


def test_a_full_batch_never_runs_the_draft_model(serve):
    assert serve([request_for((n, 2, 3), 30) for n in range(16)], 0.05)[2] == []


def test_a_draft_model_that_fails_costs_only_its_drafts(serve, caplog):
    _, stats, _ = serve(ALONE, 0.05, next_token=lambda _: 1 / 0)
    assert stats.drafted_tokens == 0
    assert caplog.text.count("The draft model failed") == 1


def test_a_token_that_only_the_draft_model_has_is_not_proposed(serve):
    assert serve(ALONE, 0.05, next_token=lambda _: 2000)[1].drafted_tokens == 0
