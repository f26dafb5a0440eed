"""What a server captures, and what it does not. The writer and its files have tests of their own."""

import json
import random
import threading

import pytest

from handrail import EndpointHandler, LoadError
from tests.support.captures import records
from tests.support.server import wait_until
from tests.support.versions import BODIES, HEADER, ask, author, started

pytestmark = pytest.mark.once


class Hooked(EndpointHandler):
    def preprocess(self, request):
        request.text += " Secret of the hook."

    def postprocess(self, request, text):
        return text.upper()


@pytest.fixture
def capturing(folder):
    return lambda cls=EndpointHandler, **more: started(folder / "alpha", cls, capture_dir=str(folder / "out"), **more)


@pytest.mark.parametrize(("cls", "text"), [(EndpointHandler, "alpha"), (Hooked, "ALPHA")])
def test_every_route_is_captured_as_its_caller_saw_it_unless_store_is_false(capturing, folder, cls, text):
    with capturing(cls) as live:
        replies = [live.post(path, **body) for path, body in BODIES]
        assert {author(live.post(path, **body, store=False)) for path, body in BODIES} == {"alpha"}
        assert author(live.post("/invocations", instances=["Hello", {"inputs": "Hello", "store": False}]))
        assert live.post("/v1/completions", prompt="Hello", store="false").is_success
        assert live.post("/?store=false", inputs="Hello", parameters={}).is_success
        assert live.post("/v1/responses/input_tokens", input="Hello").is_success
        assert live.post("/", inputs="Hello", temperature=-1).status_code == 422
    found = records(folder / "out")
    assert [(it["id"], it["route"], it["fingerprint"], it["reply"]["text"]) for it in found] == [
        (reply.headers["x-request-id"], reply.url.path, reply.headers[HEADER], text) for reply in replies
    ]
    assert all("Hello" in json.dumps(it["request"]) and "Secret" not in json.dumps(it) for it in found)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("change", [str, str.upper])
def test_a_reply_is_marked_as_rewritten_only_if_a_hook_changed_it(capturing, folder, stream, change):
    class Changes(EndpointHandler):
        def postprocess_stream(self, request, pieces):
            yield from map(change, pieces)

    with capturing(Changes) as live:
        assert live.post("/", inputs="Hello", stream=stream).is_success
    [record] = records(folder / "out")
    assert (record["reply"]["text"], "rewritten" in record["reply"]) == (change("alpha"), change is str.upper)


def test_each_reply_of_a_call_is_stored_with_its_own_prompt(capturing, folder):
    with capturing() as live:
        parameters = {"grammar": {"type": "regex", "value": "[a-z]{1,30}"}, "num_return_sequences": 2, "temperature": 2}
        replies = live.post("/", inputs=["One", "Two"], parameters=parameters).json()
    texts = [(prompt, it["generated_text"]) for prompt, own in zip(("One", "Two"), replies, strict=True) for it in own]
    assert [(it["request"]["inputs"], it["reply"]["text"]) for it in records(folder / "out")] == texts


def test_an_own_call_is_captured_with_the_payload_that_it_got_and_takes_feedback(capturing, folder):
    class Own(EndpointHandler):
        def __call__(self, payload):
            return {"answer": super().__call__({"inputs": f"Secret {payload.pop('q')}"})[0]["generated_text"]}

    with capturing(Own) as live:
        reply = live.post("/", q="Hello", cache_salt="salt")
        assert live.post("/v1/feedback", id=reply.headers["x-request-id"], rating="good").is_success
    record, feedback = records(folder / "out")
    assert (record["request"], record["reply"]) == ({"payload": {"q": "Hello"}}, {"value": {"answer": "alpha"}})
    assert (record["fingerprint"], feedback["id"]) == (reply.headers[HEADER], record["id"])


def test_a_rate_samples_replies_and_keeps_all_feedback(capturing, folder, monkeypatch):
    monkeypatch.setattr("handrail.server.capture._chance", random.Random(0))
    with capturing(capture_rate=0.25) as live:
        for _ in range(60):
            ask(live)
        for _ in range(5):
            live.post("/v1/feedback", id="abc", rating="bad")
    kinds = [it["type"] for it in records(folder / "out")]
    assert 6 <= kinds.count("reply") <= 24 and kinds.count("feedback") == 5


def test_feedback_needs_the_key_and_keeps_the_limits(capturing, folder):
    with capturing(api_key="caller", max_body_bytes=1000) as live:
        assert live.post("/v1/feedback", id="abc", rating="good").status_code == 401
        live.http.headers["authorization"] = "Bearer caller"
        assert live.post("/v1/feedback", id="abc", correction="x" * 1000).status_code == 413
        assert live.post("/v1/feedback", id="abc").json()["error"]["param"] == "rating"
        assert live.post("/v1/feedback", id="abc", correction="bravo").json() == {"id": "abc", "queued": True}
    assert [(it["id"], it["correction"]) for it in records(folder / "out")] == [("abc", "bravo")]


def test_the_hook_redacts_or_drops_and_no_caller_waits_for_it(capturing, folder):
    go_on = threading.Event()

    class Redacts(EndpointHandler):
        def redact_capture(self, record):
            go_on.wait(20)
            if "raise" in (text := json.dumps(record)):
                raise RuntimeError
            return None if "drop" in text else json.loads(text.replace("555", "###"))

    with capturing(Redacts) as live:
        for text in ("raise 555", "drop 555", "call 555"):
            assert author(live.post("/", inputs=text)) == "alpha"
            assert live.post("/v1/feedback", id="abc", correction=text).is_success
        assert live.post("/", inputs="Hello", own_key=1).status_code == 422  # as without any hook
        assert records(folder / "out") == []
        go_on.set()
        wait_until(lambda: "handrail_capture_records_total 2.0" in live.http.get("/metrics").text)
        metrics = live.http.get("/metrics").text
    assert all(f'handrail_capture_dropped_total{{reason="{it}"}} 2.0' in metrics for it in ("hook_error", "redacted"))
    reply, feedback = records(folder / "out")
    assert reply["request"]["inputs"] == feedback["correction"] == "call ###"


def test_only_the_operator_turns_capture_on_and_only_for_a_server(folder):
    with started(folder / "alpha") as live:
        assert "capture_dir" in live.post("/v1/feedback", id="abc", rating="good").json()["error"]["message"]
    with EndpointHandler(folder / "alpha", capture_dir=str(folder / "out")) as handler:
        handler({"inputs": "Hello"})
    assert not (folder / "out").exists()
    for line in ('capture_dir = "out"', "capture_rate = 1", 'versions_file = "out"'):
        (folder / "alpha/handrail.toml").write_text(line)
        with pytest.raises(LoadError, match=line.split()[0]):
            EndpointHandler(folder / "alpha")
