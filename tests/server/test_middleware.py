"""Limits, keys, deadlines, callers who leave, and an engine that fails."""

import gc
import logging
import socket
import threading
import weakref
from contextlib import closing

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from handrail.server import endpoints
from handrail.server.app import create_app, create_routes
from handrail.server.state import LARGE_BODY
from tests.support.server import CONTEXT, events_of, parrot_service, say, serving, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"messages": say(""), "ignore_eos": True, "temperature": 0}


def in_a_host(state):
    """Return a host's app, with middleware that hides disconnects and a catch-all for errors."""
    host = Starlette(
        routes=[Route("/health", lambda request: PlainTextResponse("the host's"))],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))],
        exception_handlers={Exception: lambda request, error: PlainTextResponse("the host's", 400)},
    )
    host.router.routes[:0] = [route for route in create_routes(state) if route.path != "/health"]
    return host


@pytest.fixture(scope="module")
def narrow(checkpoint):
    service, parrot = parrot_service(checkpoint, max_batch_size=1, max_queue=1)
    with closing(service):
        yield service, parrot


def test_mounted_routes_keep_their_own_errors_key_and_streams(service):
    with serving(service, in_a_host, api_key="k") as live:
        assert live.http.get("/health").text == "the host's"
        assert live.post("/", inputs="a").status_code == 401
        live.http.headers["authorization"] = "Bearer k"
        assert live.post("/", inputs=3).status_code == 422
        assert live.events("/", inputs="say:a b", stream=True)[-1]["generated_text"] == "a b"


@pytest.mark.parametrize("wrap", [create_app, in_a_host])
@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_who_leaves_is_gone_within_two_steps(narrow, wrap, stream):
    service, parrot = narrow
    engine, parrot.pause = service.engine, 0.002
    with serving(service, wrap) as live:
        running = live.send(CHAT, ENDLESS | {"stream": stream})
        wait_until(lambda: engine.scheduler_stats.running == 1)
        queued = live.send(CHAT, ENDLESS | {"stream": stream})
        wait_until(lambda: engine.scheduler_stats.waiting == 1)
        for connection, left in ((queued, (1, 0)), (running, (0, 0))):
            parrot.open.clear()
            connection.close()
            wait_until(lambda left=left: live.state.in_flight == left[0])
            steps = engine.stats.steps
            parrot.open.set()
            wait_until(lambda left=left: (engine.scheduler_stats.running, engine.scheduler_stats.waiting) == left)
        assert engine.stats.steps - steps <= 2
        assert 'tgi_request_failure{err="cancelled"} 2.0' in live.http.get("/metrics").text


def test_a_caller_who_stops_reading_loses_the_slot(service, parrot, monkeypatch):
    def small_buffers(*arguments, create=socket.create_server, **options):
        listener = create(*arguments, **options)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(socket, "create_server", small_buffers)
    parrot.pause, steps = 0.001, service.engine.stats.steps
    body = ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}
    with serving(service, client_timeout=0.2) as live, live.send(CHAT, body, buffer=4096):
        wait_until(lambda: service.engine.stats.steps > steps)
        wait_until(lambda: live.state.in_flight == service.engine.scheduler_stats.running == 0)
    assert service.engine.stats.steps - steps < CONTEXT / 2


def test_a_body_that_stops_arriving_is_408(service):
    with serving(service, client_timeout=0.05) as live, live.send("/", {}, length=99) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_overload_is_429_with_retry_after(narrow):
    service, parrot = narrow
    parrot.pause = 0.002
    with serving(service) as live:
        with live.send(CHAT, ENDLESS):
            wait_until(lambda: service.engine.scheduler_stats.running == 1)
            both = live.post(CHAT, messages=say("a"), n=2)
            assert "max_queue" in both.json()["error"]["message"]
            with live.send(CHAT, ENDLESS):
                wait_until(lambda: service.engine.scheduler_stats.waiting == 1)
                reply = live.post("/generate_stream", inputs="a")
        wait_until(lambda: service.engine.scheduler_stats.running == service.engine.scheduler_stats.waiting == 0)
        assert live.post("/", inputs="say:a").status_code == 200
    assert (reply.status_code, reply.headers["retry-after"], reply.json()["error_type"]) == (429, "1", "overloaded")


def test_the_deadline_ends_a_request_and_a_stream(service, parrot):
    parrot.pause = 0.005
    with serving(service, request_timeout=0.5) as live:
        reply = live.post(CHAT, **ENDLESS)
        *_, error, done = live.events(CHAT, **ENDLESS, stream=True)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (504, "false")
    assert ("request_timeout" in error["error"]["message"], done) == (True, "[DONE]")


def test_a_silent_stream_is_kept_alive(live, parrot, monkeypatch):
    monkeypatch.setattr(endpoints, "KEEP_ALIVE_SECONDS", 0.01)
    parrot.open.clear()
    with live.http.stream("POST", "/generate_stream", json={"inputs": "say:a"}) as reply:
        parts = reply.iter_text()
        assert next(parts).startswith(": keep-alive\n\n")
        parrot.open.set()
        assert events_of("".join(parts))[-1]["generated_text"] == "a"


def test_a_shutdown_finishes_short_replies_and_tells_long_ones(service, parrot):
    parrot.pause = 0.02
    with serving(service, drain_timeout=1.5) as live:
        connections = [live.send(CHAT, body | {"stream": True}) for body in ({"messages": say(" a" * 15)}, ENDLESS)]
        wait_until(lambda: service.engine.scheduler_stats.running == 2)
    with connections[0], connections[1]:
        short, long = (connection.makefile().read() for connection in connections)
    assert '"finish_reason":"stop"' in short
    assert "shut down before the reply was finished" in long


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"", 400, "empty"),
        (b'{"inputs": "a"', 400, "not valid JSON"),
        (b'{"inputs": "\xe9"}', 400, "UTF-8"),
        (b"[1]", 400, "JSON object"),
        (b'{"inputs": ' + b"9" * 5000 + b"}", 400, "digits"),
        (b'{"inputs": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "64 levels"),
        (b'{"inputs": [' + b"[]," * 60_000 + b"[]]}", 413, "50,000 lists"),
        (b'{"prompt": [' + b"1," * 300_000 + b"1]}", 413, "300,000 JSON values"),
        (b'{"parameters": {"stop": [' + b"1," * 10_000 + b"1]}}", 413, "stop: has 10,001 items"),
        (b" " * 4_000_001, 413, "max_body_bytes"),
        (iter([b" " * 2_000_001] * 2), 413, "max_body_bytes"),
    ],
    ids=range(11),
)
def test_a_body_that_cannot_be_read_is_refused(live, content, status, words):
    reply = live.http.post("/", content=content)
    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_an_idle_connection_keeps_nothing_of_its_last_request(service):
    class Witness:
        pass

    kept = weakref.WeakSet()

    def mark(payload):
        kept.add(payload.setdefault("witness", Witness()))
        return len(kept)

    with serving(service, custom=mark) as live:
        assert live.post("/", inputs="a").json() == 1
        wait_until(lambda: gc.collect() >= 0 and not kept)


def test_a_bom_and_a_missing_content_type_are_forgiven(live):
    assert live.http.post("/", content=b'\xef\xbb\xbf{"inputs": "say:a"}').json()[0]["generated_text"] == "a"


def test_large_bodies_are_refused_while_too_many_are_held(live, monkeypatch):
    monkeypatch.setattr("handrail.server.state.MAX_BODY_BYTES_IN_FLIGHT", LARGE_BODY)
    padded = b'{"inputs": "say:a"}' + b" " * LARGE_BODY
    with live.state.admit(print, 2 * LARGE_BODY):
        assert [live.http.post("/", content=body).status_code for body in (padded, padded.strip())] == [429, 200]
    assert live.http.post("/", content=padded).status_code == 200


def test_large_prompts_do_not_keep_a_small_one_waiting(live, service, monkeypatch):
    release, prepare = threading.Event(), service.prepare

    def slow(queries):
        if len(queries[0].prompt.text) > LARGE_BODY:
            release.wait(20)
        return prepare(queries)

    monkeypatch.setattr(service, "prepare", slow)
    large = [live.send("/", {"inputs": " a" * LARGE_BODY}) for _ in range(4)]
    wait_until(lambda: live.state.in_flight == 4)
    assert live.post("/", inputs="say:a").status_code == live.http.get("/health").status_code == 200
    assert live.state.in_flight >= 4
    release.set()
    for connection in large:
        with connection:
            assert connection.recv(99).startswith(b"HTTP/1.1 422")


def test_the_key_guards_all_but_health(service):
    with serving(service, api_key="sésame") as live:
        table = [(method, route.path) for route in create_routes(live.state) for method in route.methods - {"HEAD"}]
        unguarded = {pair for pair in table if live.http.request(*pair).status_code not in (401, 403)}
        assert live.http.get("/info", headers={"authorization": "Bearer sésame".encode()}).status_code == 200
        for key, status in (("sésame", 200), ("sesame", 401), ("", 401)):
            assert live.http.get("/info", headers={"x-api-key": key.encode()}).status_code == status
        with pytest.raises(openai.AuthenticationError):
            live.sdk("wrong").models.list()
    assert unguarded == {("GET", "/"), ("GET", "/health"), ("GET", "/ping"), ("POST", "/ping")}


def test_health_is_503_while_loading_and_after_the_engine_dies(checkpoint):
    service, _ = parrot_service(checkpoint)
    with serving(None) as live:
        for reply in (live.http.get("/health"), live.post("/", inputs="a"), live.http.get("/v1/models")):
            assert (reply.status_code, reply.json()["error_type"]) == (503, "healthcheck")
            assert "loading" in reply.text
        live.state.open(service)
        assert live.http.get("/health").status_code == 200
        assert "the parrot died" in live.events("/generate_stream", inputs="say:a die")[-1]["error"]
        assert live.http.get("/health").status_code == live.post("/", inputs="a").status_code == 503


def test_a_wrong_path_or_method_is_told_the_right_one(live):
    assert "Did you mean /v1/chat/completions?" in live.post("/chat/completions").json()["error"]
    reply = live.http.put("/")
    assert (reply.status_code, reply.headers["allow"]) == (405, "GET, HEAD, POST")


def test_the_log_has_ids_and_counts_and_no_text(live, caplog):
    with caplog.at_level(logging.DEBUG, "handrail"):
        reply = live.http.post("/generate", json={"inputs": "say:secret"}, headers={"x-request-id": "mine"})
        live.post("/", inputs="a", parameters={"top_p": "secret"})
        wait_until(lambda: "status=422" in caplog.text)
    assert reply.headers["x-request-id"] == "mine"
    assert "id=mine status=200 prompt_tokens=3 cached_tokens=0 generated_tokens=2" in caplog.text
    assert "secret" not in caplog.text


def test_metrics_count_under_tgis_names(service):
    with serving(service) as live:
        live.post("/generate", inputs="say:a b")
        live.post("/generate", inputs="")
        families = text_string_to_metric_families(live.http.get("/metrics").text)
    found = {sample.name: sample.value for family in families for sample in family.samples}
    wanted = {
        "tgi_request_count": 2,
        "tgi_request_success": 1,
        "tgi_request_failure": 1,
        "tgi_request_input_length_sum": 4,
        "tgi_request_generated_tokens_sum": 3,
        "tgi_queue_size": 0,
        "handrail_time_to_first_token_seconds_count": 1,
        "handrail_cache_usage_ratio": 0,
    }
    assert {name: found[name] for name in wanted} == wanted


def test_a_handler_of_the_users_own_gets_the_payloads(service):
    def shout(payload):
        if payload["inputs"] == "bug":
            raise KeyError("private")
        return [{"loud": payload["inputs"].upper(), "number": int(payload["inputs"], 16)}]

    with serving(service, custom=shout) as live:
        assert live.post("/", inputs="a").json() == [{"loud": "A", "number": 10}]
        assert live.post("/invocations", instances=["b"]).json() == {"predictions": [{"loud": "B", "number": 11}]}
        assert live.post("/", inputs="x").status_code == live.post("/", inputs="a", stream=True).status_code == 422
        reply = live.post("/", inputs="bug")
    assert (reply.status_code, "private" in reply.text) == (500, False)
