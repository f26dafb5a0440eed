"""A slow, hung or greedy hook costs only its own request."""

import asyncio
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

import handrail
from handrail.cli.app import app
from handrail.media import budget
from handrail.server.state import LARGE_BODY
from handrail.service.hooks.replies import THREADS_FOR_ONE_CALL
from tests.support.batch import read_jsonl, write_jsonl
from tests.support.deploy import witnesses
from tests.support.server import wait_until
from tests.support.vision import as_base64, random_image

pytestmark = pytest.mark.once
FAILS_ON_A_WORD = """
import asyncio, threading, handrail

class EndpointHandler(handrail.EndpointHandler):
    def {hook}(self, request, text=None):
        word = request["inputs"] if isinstance(request, dict) else request.text
        if word == "cancel":
            raise asyncio.CancelledError
        if word == "hang":
            threading.Event().wait(30)
        return super().__call__(request) if isinstance(request, dict) else text or request
"""


class Gate:
    """Blocks every call that has the word `hang`, until the test ends."""

    def __init__(self):
        self.open, self.held = threading.Event(), []

    def __call__(self, text):
        if text.startswith("hang"):
            self.held.append(text)
            self.open.wait(60)

    def handler(self, hook):
        def call(handler, payload):
            self(payload["inputs"])
            return handrail.EndpointHandler.__call__(handler, payload)

        methods = {
            "preprocess": lambda _, request: self(request.text),
            "postprocess": lambda _, request, text: self(request.text) or text,
            "__call__": call,
        }
        return type("Hangs", (handrail.EndpointHandler,), {hook: methods[hook]})


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open.set()


@pytest.mark.parametrize("hook", ["preprocess", "postprocess", "__call__"])
def test_hung_hooks_hold_up_nobody_else(served, gate, hook):
    padding = {"options": "x" * LARGE_BODY}
    with served(gate.handler(hook), max_batch_size=4, max_new_tokens=1) as (_, live, _), ExitStack() as callers:
        for extra in [padding] * 4 + [{}] * 70:
            callers.enter_context(live.send("/", {"inputs": "hang"} | extra))
        wait_until(lambda: len(gate.held) == 74)
        assert [live.post("/", inputs="Hi", **extra).status_code for extra in ({}, padding)] == [200, 200]
        assert live.http.get("/health").status_code == 200


@pytest.mark.parametrize("hook", ["preprocess", "postprocess", "__call__"])
def test_health_fails_while_hung_hooks_hold_every_thread(served, gate, monkeypatch, hook):
    monkeypatch.setattr("handrail.service.hooks.service.MIN_THREADS", 4)
    with served(gate.handler(hook), max_batch_size=1, max_new_tokens=1, request_timeout=0.5) as (_, live, _):
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(lambda _: live.post("/", inputs="hang").status_code, range(4))) == {504}
        wait_until(lambda: live.http.get("/health").status_code == 503)
        assert f"{hook} hangs on all 4" in live.http.get("/health").text
        gate.open.set()
        wait_until(lambda: live.post("/", inputs="Hi").status_code == 200)


def test_one_call_takes_only_a_share_of_the_threads(served, gate):
    with served(gate.handler("postprocess"), max_new_tokens=1) as (handler, live, _):
        with live.send("/", {"inputs": ["hang"] * 100}):
            wait_until(lambda: len(gate.held) == THREADS_FOR_ONE_CALL and not live.engine.scheduler_stats.running)
        wait_until(lambda: live.state.in_flight == 0)
        gate.open.set()
        assert len(handler({"inputs": ["Hi"] * 100})) == 100
        assert len(gate.held) == THREADS_FOR_ONE_CALL


def test_leaving_stops_the_generator(served):
    seen, proceed, closed = [], threading.Event(), threading.Event()

    class Slow(handrail.EndpointHandler):
        def postprocess_stream(self, request, pieces):
            try:
                for piece in pieces:
                    seen.append(piece)
                    proceed.wait(20)
                    yield piece
            finally:
                closed.set()

    with served(Slow) as (_, live, model):
        model.script = "a" * 200
        with live.send("/", {"inputs": "Hi", "stream": True}):
            wait_until(lambda: seen and not live.engine.scheduler_stats.running)
        wait_until(lambda: live.state.in_flight == 0)
        proceed.set()
        assert closed.wait(20) and seen == ["a"]


@pytest.mark.parametrize("hook", ["preprocess", "postprocess", "__call__"])
def test_a_hook_that_is_cancelled_or_hangs_fails_its_own_row(folder, tmp_path, monkeypatch, hook):
    witnesses(monkeypatch)
    monkeypatch.setenv("HANDRAIL_REQUEST_TIMEOUT", "1")
    (file := tmp_path / "mine.py").write_text(FAILS_ON_A_WORD.format(hook=hook))
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": text} for text in ("cancel", "hang", "Hi")])
    CliRunner().invoke(app, list(map(str, ["batch", folder, source, tmp_path / "out.jsonl", "--handler", file])))
    cancelled, hung, good = read_jsonl(tmp_path / "out.jsonl")
    assert "CancelledError" in cancelled["error"] and "request_timeout" in hung["error"]
    assert good["generated_text"] == "Paris"


@pytest.mark.parametrize("hook", ["preprocess", "postprocess", "postprocess_stream", "__call__"])
def test_a_cancelled_hook_gets_status_500(served, hook):
    def cancelled(*_):
        raise asyncio.CancelledError

    with served(type("Own", (handrail.EndpointHandler,), {hook: cancelled})) as (_, live, _):
        assert live.post("/", inputs="Hi").status_code == 500


def test_hooks_hold_a_bounded_number_of_decoded_images(served, monkeypatch):
    photo, alive, counts = as_base64(random_image(0, (100, 100))), weakref.WeakValueDictionary(), []
    monkeypatch.setattr(budget, "WAIT_BYTES", 4 * 100 * 100 * 4)

    class Measures(handrail.EndpointHandler):
        def preprocess(self, request):
            images = request.images
            alive.update({id(image): image for image in images})
            time.sleep(0.02)
            counts.append((len(alive), images[0].width))
            request.images = []

    payload = {"inputs": {"images": [photo] * 4, "text": "Hi"}, "max_new_tokens": 1}
    with served(Measures) as (handler, _, _), ThreadPoolExecutor(24) as pool:
        assert len(list(pool.map(handler, [payload] * 24))) == 24
    assert len(counts) == 24 and max(counts) <= (4 + budget.DECODED_AT_ONCE + 4, 100)


def test_a_hung_hook_keeps_no_other_from_its_images(served, gate, monkeypatch):
    monkeypatch.setattr(budget, "WAIT_BYTES", 1)
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.1)

    class Hangs(handrail.EndpointHandler):
        def preprocess(self, request):
            images = request.images
            gate(request.text)
            request.images = images[1:]

    image = as_base64(random_image(0, (100, 100)))
    with served(Hangs) as (_, live, _), live.send("/", {"inputs": {"image": image, "text": "hang"}}):
        wait_until(lambda: gate.held)
        assert live.post("/", inputs={"image": image, "text": "Hi"}).status_code == 200
        monkeypatch.setattr(budget, "REFUSE_BYTES", 1)
        assert live.post("/", inputs={"image": image, "text": "Hi"}).status_code == 429


def test_a_commands_call_does_not_time_out_while_the_model_works(served):
    cls = type(
        "Own", (handrail.EndpointHandler,), {"__call__": lambda *given: handrail.EndpointHandler.__call__(*given)}
    )
    with served(cls, request_timeout=0.5, speculation=False) as (handler, _, model):
        model.pause = 0.15
        assert handler._service.custom.run({"inputs": "Hi"})[0]["generated_text"] == "Paris"
