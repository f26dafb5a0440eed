"""A bundle in stand-ins for the two hosts, over a real socket."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from huggingface_hub import InferenceClient
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from handrail import EndpointHandler, LoadError
from handrail.deploy.bundle import HANDLER, plan_bundle, write_bundle
from tests.support.deploy import hf_serve, hosted, model_folder, toolkit, witnesses
from tests.support.server import wait_until

BOTH = pytest.mark.parametrize("host", [toolkit, hf_serve])
ENDLESS = {"inputs": "a", "parameters": {"max_new_tokens": 4000, "ignore_eos": True}}
SUBCLASS = (Path(__file__).parents[2] / "examples/subclass/handler.py").read_text()
WRAPPER = """
import handrail

class EndpointHandler:
    def __init__(self, path):
        self.inner = handrail.EndpointHandler(path)

    def __call__(self, payload):
        return self.inner(payload)[0]["generated_text"].upper()
"""


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("bundle"))
    write_bundle(plan_bundle(str(folder)))
    return folder


@pytest.fixture
def start(bundled, tmp_path, monkeypatch):
    made = witnesses(monkeypatch)

    @contextmanager
    def started(host, source=HANDLER, **variables):
        folder = shutil.copytree(bundled, tmp_path / "repository")
        (folder / "handler.py").write_text(source)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with hosted(*host(monkeypatch, folder)) as http:
            yield http, made[-1]

    return started


def gauges(http):
    lines = (line.rpartition(" ") for line in http.get("/metrics").text.splitlines() if line[0] != "#")
    return {name: float(value) for name, _, value in lines}


@BOTH
def test_real_clients_call_stream_and_chat(start, host):
    with start(host) as (http, _):
        assert http.post("/", json={"inputs": "a"}).json()[0]["generated_text"] == "Paris"
        assert http.post("/", json={"inputs": ""}).status_code == 422
        pieces = list(InferenceClient(str(http.base_url), token="none").text_generation("a", stream=True))
        assert ("".join(pieces), len(pieces)) == ("Paris", 7)
        sdk = openai.OpenAI(base_url=str(http.base_url.join("v1")), api_key="none", http_client=http)
        chat = sdk.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}], temperature=0)
        assert chat.choices[0].message.content == "Paris"
        assert sdk.responses.create(model="", input="a", temperature=0).output_text == "Paris"
        message = http.post("/v1/messages", json={"messages": [{"role": "user", "content": "a"}], "temperature": 0})
        assert message.json()["content"] == [{"type": "text", "text": "Paris"}]


@BOTH
def test_an_allowed_origin_is_let_in_through_a_host(start, host):
    origin = {"origin": "https://app.example"}
    with start(host, HANDRAIL_CORS_ORIGINS=origin["origin"]) as (http, _):
        preflight = http.options("/v1/chat/completions", headers=origin | {"access-control-request-method": "POST"})
        for reply in (preflight, http.post("/", json={"inputs": "a"}, headers=origin)):
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin["origin"])


def test_requests_share_batches_and_the_autoscaler_sees_them(start):
    with start(toolkit, HANDRAIL_MAX_BATCH_SIZE="6") as (http, model), ThreadPoolExecutor(8) as pool:
        model.open.clear()
        replies = [pool.submit(http.post, "/", json={"inputs": "a"}) for _ in range(8)]
        wait_until(lambda: (now := gauges(http))["tgi_queue_size"] + now["tgi_batch_current_size"] == 8)
        now = gauges(http)
        assert (now["inf_batch_current_size"], now["inf_queue_size"]) == (
            8 - now["tgi_queue_size"],
            now["tgi_queue_size"],
        )
        model.open.set()
        assert [reply.result().json()[0]["generated_text"] for reply in replies] == ["Paris"] * 8
        assert model.widest == 6
        wait_until(lambda: gauges(http)["inf_batch_current_size"] == gauges(http)["inf_queue_size"] == 0)


@pytest.mark.parametrize(
    ("host", "gauge"),
    [(toolkit, "inf_batch_current_size"), (hf_serve, 'http_requests_in_progress{method="POST",path="/"}')],
)
def test_a_stream_counts_until_its_caller_leaves(start, host, gauge):
    with start(host) as (http, model):
        model.pause = 0.02
        with http.stream("POST", "/", json=ENDLESS | {"stream": True}) as reply:
            lines = reply.iter_lines()
            next(lines)
            assert gauges(http)[gauge] == 1
        wait_until(lambda: gauges(http)[gauge] == gauges(http)["tgi_batch_current_size"] == 0, seconds=5)


@pytest.mark.parametrize(("host", "words"), [(toolkit, "Ok"), (hf_serve, '{"status":"ok"}')])
def test_health_is_the_hosts_own_until_the_engine_dies(start, host, words):
    with start(host) as (http, model):
        assert http.get("/health").text == words
        model.fault = SystemExit("died")
        assert http.post("/", json={"inputs": "a"}).status_code == 503
        assert http.get("/health").status_code == 503


def test_a_key_guards_our_routes_but_not_what_the_host_reads(start):
    with start(toolkit, HANDRAIL_API_KEY="sesame") as (http, _):
        assert http.post("/", json={"inputs": "a"}).status_code == 401
        assert http.post("/", json={"inputs": "a"}, headers={"authorization": "Bearer sesame"}).status_code == 200
        assert http.get("/health").status_code == 200
        assert gauges(http) == {"inf_batch_current_size": 0, "inf_queue_size": 0}


def test_a_key_guards_the_hosts_other_routes_too(bundled, monkeypatch):
    witnesses(monkeypatch)
    monkeypatch.setenv("HANDRAIL_API_KEY", "sesame")
    app, handler = hf_serve(monkeypatch, bundled)
    app.router.routes.append(Route("/invocations", lambda _: PlainTextResponse("The host's."), methods=["POST"]))
    with hosted(app, handler) as http:
        assert http.post("/invocations").status_code == 401
        assert http.post("/invocations", headers={"x-api-key": "sesame"}).text == "The host's."


@pytest.mark.parametrize(
    ("host", "extend_host", "cause"),
    [
        (SimpleNamespace(app=1), False, "extend_host is false"),
        (SimpleNamespace(app=1), True, "could not be extended"),
        (None, True, "no known host"),
    ],
)
def test_a_key_that_nothing_would_ask_for_fails_the_start(bundled, monkeypatch, host, extend_host, cause):
    witnesses(monkeypatch)
    monkeypatch.setitem(sys.modules, "webservice_starlette", host)
    with pytest.raises(LoadError, match=f"api_key is set.*{cause}"):
        EndpointHandler(bundled, api_key="sesame", extend_host=extend_host)


def test_vertex_routes_are_taken_over_too(start):
    with start(toolkit, AIP_PREDICT_ROUTE="/m:predict", AIP_HEALTH_ROUTE="/health") as (http, _):
        assert http.post("/m:predict", json={"instances": ["a"]}).json()["predictions"][0]["generated_text"] == "Paris"
        assert http.get("/health").text == "Ok"


@BOTH
def test_a_subclass_keeps_its_own_steps(start, host):
    with start(host, SUBCLASS) as (http, model):
        model.script = json.dumps({"name": "Ada", "age": 36})
        assert http.post("/", json={"inputs": "Ada was 36."}).json() == {"contact": {"name": "Ada", "age": 36}}
        assert "Who is this about?" in model.prompt
        assert http.post("/", json={"inputs": 1}).status_code == 422
        assert http.post("/", json={"inputs": "a", "stream": True}).json()["error"].startswith("stream")
        assert http.get("/v1/models").status_code == 200


@BOTH
def test_a_wrapper_is_not_bypassed(start, host, caplog):
    with start(host, WRAPPER) as (http, _):
        assert http.post("/", json={"inputs": "a"}).json() == "PARIS"
        assert http.get("/v1/models").status_code == 404
    assert "subclass it" in caplog.text


@BOTH
def test_a_plain_handler_refuses_a_stream_aloud(start, host):
    with start(host, HANDRAIL_EXTEND_HOST="false") as (http, _):
        assert http.post("/", json={"inputs": "a"}).json()[0]["generated_text"] == "Paris"
        assert http.get("/v1/models").status_code == 404
        reply = http.post("/", json={"inputs": "a", "stream": True})
        assert reply.status_code == 400
        assert "extend_host" in reply.text


@pytest.mark.parametrize(
    ("host", "words"), [(None, "no known host"), (SimpleNamespace(app=1), "could not be extended")]
)
def test_another_host_gets_one_line_and_a_plain_handler(bundled, monkeypatch, caplog, host, words):
    witnesses(monkeypatch)
    monkeypatch.setitem(sys.modules, "webservice_starlette", host)
    with EndpointHandler(bundled) as handler:
        assert handler({"inputs": "a"})[0]["generated_text"] == "Paris"
    [line] = [record.getMessage() for record in caplog.records if record.name == "handrail.server.hosts"]
    assert words in line
