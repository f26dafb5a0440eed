"""A candidate in shadow mode repeats requests in the server's spare time, and no caller can tell."""

import threading
import time

import pytest

from handrail import EndpointHandler
from handrail.server import idle_queue
from tests.support.captures import records
from tests.support.server import wait_until
from tests.support.versions import BODIES, admin, ask, author, cards, started

pytestmark = pytest.mark.once


def shadows(live):
    return {outcome: count for outcome, count in cards(live)["candidate"]["shadow_requests"].items() if count}


def test_every_route_is_repeated_counted_and_captured(folder):
    with started(folder / "alpha", capture_dir=str(folder / "captures")) as live:
        versions = admin(live, "load", path=folder / "bravo", shadow=True)
        replies = [live.post(path, **body) for path, body in BODIES]
        assert set(map(author, replies)) == {ask(live, store=False)} == {"alpha"}
        assert live.post("/", inputs="Hello", temperature=-1).status_code == 422
        wait_until(lambda: shadows(live) == {"different": len(BODIES) + 1})
        assert cards(live)["candidate"]["requests"]["answered"] == 0
        assert f"tgi_request_input_length_count {len(BODIES) + 1}.0" in live.http.get("/metrics").text
    found = {(it["id"], it["shadow"], it["fingerprint"], it["reply"]["text"]) for it in records(folder / "captures")}
    kinds = [(False, versions["live"]["fingerprint"], "alpha"), (True, versions["candidate"]["fingerprint"], "bravo")]
    assert found == {(reply.headers["x-request-id"], *kind) for reply in replies for kind in kinds}


def test_a_shadow_that_agrees_or_fails_is_only_counted(folder):
    (folder / "bravo/handrail.toml").write_text('fixed = ["top_k"]\ngrammar = { type = "regex", value = "alpha" }')

    class Pops(EndpointHandler):
        def __call__(self, payload):
            return super().__call__({"inputs": payload.pop("inputs"), **payload})[0]["generated_text"]

    for cls in (EndpointHandler, Pops):
        with started(folder / "alpha", cls, capture_dir=str(folder / cls.__name__)) as live:
            admin(live, "load", path=folder / "bravo", shadow=True)
            assert ask(live) == ask(live, top_k=3) == "alpha"
            wait_until(lambda: shadows(live) == {"same": 1, "failed": 1})
        assert sum(record["shadow"] for record in records(folder / cls.__name__)) == 1


def test_a_caller_stops_a_shadow_that_holds_the_only_place(folder):
    (folder / "bravo/handrail.toml").write_text(f'system_prompt = "{"x" * 99}"\nmin_new_tokens = 200')
    with started(folder / "alpha", max_batch_size=1, max_queue=1, speculation=False) as live:
        runner, adapters, sizes = live.state.service.engine._runner, [], []
        run = runner.run

        def slow_for_the_candidate(works):
            adapters.append(works[0].request.adapter)
            sizes.append(works[0].size if adapters[-1] else 0)
            time.sleep(0.05 if adapters[-1] else 0)
            return run(works)

        runner.run = slow_for_the_candidate
        admin(live, "load", path=folder / "bravo", shadow=True)
        for _ in range(idle_queue.MAX_ATTEMPTS + 1):
            assert ask(live) == "alpha"
            wait_until(lambda: adapters[-1])
        assert shadows(live) == {"skipped": 1}
        assert max(sizes) == 16
        assert sum(map(bool, adapters)) < 200  # no caller has waited for a whole shadow


def test_shadows_wait_while_a_caller_is_answered_and_their_queue_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(idle_queue, "MAX_JOBS", 2)
    go_on, ids = threading.Event(), []

    class Waits(EndpointHandler):
        def preprocess(self, request):
            ids.append(request.id)
            if request.text == "Wait":
                go_on.wait(20)

    with started(folder / "alpha", Waits) as live:
        admin(live, "load", path=folder / "bravo", shadow=True)
        with live.send("/", {"inputs": "Wait"}):
            wait_until(lambda: ids)
            for _ in range(3):
                ask(live)
            time.sleep(5 * idle_queue.QUIET_SECONDS)
            assert shadows(live) == {"skipped": 1}
        wait_until(lambda: shadows(live) == {"different": 2, "skipped": 1})
        go_on.set()
    assert ids[4:] == [f"shadow:{id}" for id in ids[1:3]]
