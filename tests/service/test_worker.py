"""A real worker. The host's libraries are only said to be too old, and the newer ones are a wheel made here."""

import logging
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import psutil
import pytest

from handrail import EndpointHandler, InputError, LoadError, OverloadedError
from handrail.core.errors import ClosedError, OutdatedError, PromptTooLongError
from handrail.core.prompt import Text
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.deploy.bundle import plan_bundle, write_bundle
from handrail.service.worker import libraries
from handrail.service.worker.remote import RemoteService
from tests.support.deploy import hosted, model_folder, toolkit
from tests.support.server import events_of, wait_until
from tests.support.uploads import edit_json

pytestmark = pytest.mark.once

SHORT = {"max_new_tokens": 12}  # without details, whose count of cached tokens depends on earlier calls
ENDLESS = {"inputs": "a", "parameters": {"max_new_tokens": 8000, "ignore_eos": True}}
SUBCLASS = """
    open_routes = ["*"]

    def __call__(self, payload):
        return {"mine": super().__call__(payload)}
"""
# A host on a real bundle, for which any version is too old.
HOST = """
import sys
sys.path.insert(0, sys.argv[1])
import handler
from handrail.service.worker import libraries
libraries.TRANSFORMERS, libraries.install = "99", lambda: sys.argv[2]
handler.EndpointHandler(sys.argv[1])
"""


def use_wheel(monkeypatch, folder):
    """Replace the pins with one local wheel, which records the id of each process that has it on its path."""
    with zipfile.ZipFile(folder / "newer-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sitecustomize.py", f"import os; open({str(folder / 'pids')!r}, 'a').write(f'{{os.getpid()}} ')")
        wheel.writestr("newer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: newer\nVersion: 1\n")
        wheel.writestr("newer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("newer-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setattr(libraries, "HF_ASSETS_CACHE", str(folder / "assets"))
    monkeypatch.setattr(libraries, "PINS", ("newer==1",))


def outdate_host(monkeypatch):
    def refuse(*_):
        raise OutdatedError("Too old.")

    monkeypatch.setattr("handrail.service.assembly.load_service", refuse)
    monkeypatch.setattr(libraries, "can_upgrade", lambda: True)


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("bundle"))
    write_bundle(plan_bundle(str(folder), {"max_queue": 40, "threads": 1}))
    with (folder / "handler.py").open("a") as file:
        file.write(SUBCLASS)
    return folder


@pytest.fixture(scope="module")
def local(bundle):
    with EndpointHandler(bundle, extend_host=False) as handler:
        yield handler


@pytest.fixture(scope="module")
def remote(bundle, local, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_wheel(monkeypatch, folder := tmp_path_factory.mktemp("wheel"))
        outdate_host(monkeypatch)
        app, handler = toolkit(monkeypatch, bundle)
    with hosted(app, handler) as http:
        yield SimpleNamespace(http=http, handler=handler, service=handler._service, pids=folder / "pids")


def test_only_the_worker_has_the_newer_libraries(remote):
    assert remote.pids.read_text().split() == [str(remote.service._inner._process.pid)]


@pytest.mark.parametrize(
    "parameters",
    [
        {"decoder_input_details": True},
        {"temperature": 1.0, "seed": 3, "best_of": 2, "top_n_tokens": 2},
        {"grammar": {"type": "regex", "value": "[a-f]{5}"}},
    ],
)
def test_the_subclass_gets_a_local_handlers_replies(remote, local, parameters):
    payload = {"inputs": ["Hi", "Ho"], "parameters": SHORT | parameters}
    assert remote.http.post("/", json=payload).json() == {"mine": local(payload)}


def test_streams_and_the_other_routes(remote, local):
    payload = {"inputs": "Hi", "parameters": SHORT}
    assert list(remote.handler.stream(payload)) == list(local.stream(payload))
    sdk = openai.OpenAI(base_url=str(remote.http.base_url.join("v1")), api_key="none", http_client=remote.http)
    chat = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 12}
    pieces = [chunk.choices[0].delta.content or "" for chunk in sdk.chat.completions.create(**chat, stream=True)]
    assert "".join(pieces) == local(payload)[0]["generated_text"]
    tool = {"name": "wave", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    forced = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required", "max_tokens": 400}
    reply = sdk.chat.completions.create(**chat | forced, parallel_tool_calls=False)
    assert reply.choices[0].message.tool_calls[0].function.name == "wave"
    assert [token["text"] for token in remote.http.post("/tokenize", json={"inputs": "Hi"}).json()][-2:] == ["H", "i"]
    assert remote.http.post("/v1/messages/count_tokens", json={"messages": chat["messages"]}).json()["input_tokens"] > 2
    assert remote.http.get("/info").json()["plan"]["runner"] == local._service.info.plan["runner"]


def test_calls_from_many_threads_get_their_own_replies(remote, local):
    payloads = [{"inputs": f"Row {n}", "parameters": SHORT} for n in range(24)]
    with ThreadPoolExecutor(24) as pool:
        assert [reply["mine"] for reply in pool.map(remote.handler, payloads)] == list(map(local, payloads))


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        (PromptTooLongError, {"inputs": "a" * 9000}),
        (InputError, {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}),
    ],
)
def test_errors_are_the_same(remote, local, kind, payload):
    with pytest.raises(kind) as here:
        local(payload)
    with pytest.raises(kind) as there:
        remote.handler(payload)
    assert there.value.args == here.value.args


def test_a_value_that_cannot_cross_fails_alone(remote, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(Mine=type("Mine", (), {"__module__": "mine"})))
    for value in (lambda: 0, sys.modules["mine"].Mine()):  # one has no pickle, and the worker lacks the other's class
        with pytest.raises(InputError, match="JSON"):
            remote.service.prepare([Request(Text("a"), grammar=Grammar("regex", value))])
    remote.service.check_health()


def test_overload_is_raised_and_cancelling_ends_each_request_once(remote):
    service, outputs = remote.service, []
    request = Request(Text("a"), SamplingParams(**ENDLESS["parameters"]), n=30, convention="openai")
    cancel = service.submit(service.prepare([request]), outputs.append)
    with pytest.raises(OverloadedError):
        service.submit(service.prepare([request]) * 2, outputs.append)
    cancel()
    wait_until(lambda: not service._inner._calls)
    assert sorted((each.index, each.finish_reason) for each in outputs) == [(n, "cancelled") for n in range(30)]


def test_a_caller_who_leaves_is_cancelled_and_metrics_follow(remote):
    def gauge(name):
        return next(line for line in remote.http.get("/metrics").text.splitlines() if line.startswith(f"{name} "))

    wait_until(lambda: gauge("tgi_batch_current_size").endswith(" 0.0"))
    before = remote.service.engine_status().stats.sequence_steps
    with remote.http.stream("POST", "/generate_stream", json=ENDLESS):
        wait_until(lambda: gauge("tgi_batch_current_size").endswith(" 1.0"))
    wait_until(lambda: gauge("tgi_batch_current_size").endswith(" 0.0"))
    assert remote.service.engine_status().stats.sequence_steps - before < 8000


def test_the_worker_keeps_a_constraint_for_as_long_as_the_host_does(remote, monkeypatch):
    released = []
    monkeypatch.setattr(remote.service._inner, "_release", released.append)
    first, second = remote.service.prepare(
        [Request(Text("a"), grammar=Grammar("regex", "b"), n=2, convention="openai")]
    )
    call = second.worker_handle.call.number
    del first
    remote.service.expect_grammars()
    assert call not in released
    del second
    assert call in released


def test_its_death_fails_calls_and_health_with_the_cause(remote):
    """This must be the last test that uses the shared worker."""
    assert remote.http.get("/health").text == "Ok"
    with remote.http.stream("POST", "/generate_stream", json=ENDLESS) as reply:
        remote.service._inner._process.send_signal(signal.SIGKILL)
        assert "signal 9" in events_of(reply.read().decode())[-1]["error"]
    health = remote.http.get("/health")
    assert health.status_code == 503 and "memory" in health.text
    assert "tgi_batch_current_size 0.0" in remote.http.get("/metrics").text
    with pytest.raises(ClosedError, match="signal 9"):
        remote.handler({"inputs": "a"})


def test_a_plain_handlers_host_fails_its_health_check_too(bundle, tmp_path, monkeypatch, caplog):
    outdate_host(monkeypatch)
    monkeypatch.setattr(libraries, "install", lambda: tmp_path)
    monkeypatch.setenv("HANDRAIL_EXTEND_HOST", "false")
    caplog.set_level(logging.INFO, "handrail")
    app, handler = toolkit(monkeypatch, bundle)
    pid = handler._service._inner._process.pid
    assert any(record.process == pid and record.name == "handrail.service.assembly" for record in caplog.records)
    with hosted(app, handler) as http:
        assert (http.get("/health").text, http.get("/v1/models").status_code) == ("Ok", 404)
        handler.close()
        assert is_gone(pid) and http.get("/health").status_code == 503


@pytest.mark.parametrize(
    ("source", "words"),
    [("raise ImportError('no such symbol')", "no such symbol"), ("import os; os._exit(7)", "exited with code 7")],
)
def test_libraries_that_fail_stop_the_start_with_the_cause(bundle, tmp_path, source, words):
    (tmp_path / "huggingface_hub.py").write_text(source)
    (tmp_path / "tokenizers.py").write_text(source)
    with pytest.raises(LoadError, match=words), closing(RemoteService(str(bundle), {}, tmp_path)):
        pass


def test_a_failed_install_says_why_and_leaves_nothing(bundle, tmp_path, monkeypatch):
    use_wheel(monkeypatch, tmp_path)
    outdate_host(monkeypatch)
    monkeypatch.setattr(libraries, "PINS", ("newer==2",))
    with pytest.raises(LoadError, match="(?s)pip failed.*newer==2"):
        EndpointHandler(bundle)
    assert not list((tmp_path / "assets/handrail").iterdir())
    monkeypatch.setattr(libraries, "HF_ASSETS_CACHE", str(bundle / "handler.py"))
    with pytest.raises(LoadError, match="HF_ASSETS_CACHE"):
        EndpointHandler(bundle)


@pytest.fixture
def unknown(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "unknown")
    edit_json(folder / "config.json", model_type="of_next_year")
    return folder


def test_an_installed_handrail_installs_nothing(unknown, monkeypatch):
    monkeypatch.setattr(libraries, "TRANSFORMERS", "99")
    monkeypatch.delattr(libraries, "install")
    with pytest.raises(OutdatedError, match="of_next_year"):
        EndpointHandler(unknown)


def test_the_worker_ends_with_its_host_even_while_it_loads(unknown, tmp_path):
    (site := tmp_path / "site").mkdir()
    noted = site / "pid"
    stuck = f"import os, time; open({str(noted)!r}, 'w').write(str(os.getpid())); time.sleep(100)"
    (site / "transformers.py").write_text(stuck)
    with subprocess.Popen([sys.executable, "-c", HOST, unknown, site]) as host:
        try:
            wait_until(lambda: noted.exists() and noted.read_text(), seconds=90)
        finally:
            host.kill()
    wait_until(lambda: is_gone(int(noted.read_text())))
