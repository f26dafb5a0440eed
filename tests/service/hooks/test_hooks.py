"""A subclass's own code, through every interface."""

import json
import re
import shutil
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

import handrail
from handrail.cli.app import app
from handrail.core.errors import BatchError, BundleError
from handrail.deploy.bundle import HANDLER, plan_bundle
from handrail.handler.file import unused_warning
from handrail.handler.opening import load_with_handler
from tests.support.batch import read_csv, read_jsonl, write_jsonl
from tests.support.deploy import hosted, toolkit, witnesses
from tests.support.server import serving, wait_until

pytestmark = pytest.mark.once
ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/ticket_classifier"
ROUTES = {
    "/": lambda text: {"inputs": text},
    "/generate": lambda text: {"inputs": text},
    "/generate_stream": lambda text: {"inputs": text},
    "/invocations": lambda text: {"instances": [text]},
    "/v1/completions": lambda text: {"prompt": text, "n": 2, "temperature": 0},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "temperature": 0},
    "/v1/responses": lambda text: {"input": text, "temperature": 0},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 9, "temperature": 0},
}
STREAMS = ["/", "/generate_stream", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
HOOKS = """
import handrail

class EndpointHandler(handrail.EndpointHandler):
    def __init__(self, path):
        super().__init__(path, max_new_tokens=4)

    def preprocess(self, request):
        if request.text == "secret":
            raise ValueError("That topic is closed.")
        request.text += "?"
        return request

    def postprocess(self, request, text):
        return {"Hi?": text.upper()}[request.text]
"""
CALL = """
import handrail

class EndpointHandler(handrail.EndpointHandler):
    def __call__(self, payload):
        return self.reshape(payload, super().__call__(payload))

    def reshape(self, payload, replies):
        return {"id": replies[0]["generated_text"]}
"""


class Shouting(handrail.EndpointHandler):
    def preprocess(self, request):
        if "secret" in request.text:
            raise ValueError("That topic is closed.")
        request.asked, request.text = request.text, f"{request.text or request.fields['topic']}!"
        request.parameters["max_new_tokens"] = 4
        return request

    def postprocess(self, request, text):
        assert threading.current_thread().name != "handrail-engine" and request.asked != "crash", "private"
        return f"<{text.strip().upper()}>"


class Doubling(handrail.EndpointHandler):
    def postprocess_stream(self, request, pieces):
        yield "["
        for piece in pieces:
            if request.text == "stop":
                return
            if request.text == "fail":
                raise handrail.InputError("inputs", "No more.")
            yield from (piece.strip(), piece.strip())
        yield "]"


def pieces(live, path, text):
    """Stream a request, and return the text of each event for the first choice."""
    found = []
    for event in live.events(path, **ROUTES[path](text), stream=True):
        match event:
            case (
                {"token": {"text": piece}}
                | {"choices": [{"index": 0, "text": piece} | {"index": 0, "delta": {"content": piece}}]}
                | {"type": "response.output_text.delta", "delta": piece}
                | {"delta": {"text": piece}}
            ):
                found.append(piece)
    return list(filter(None, found))


def run(*arguments, typed=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)


def test_hooks_run_on_every_route(served):
    with served(Shouting) as (handler, live, model):
        for path, body in ROUTES.items():
            assert '"<PAR>"' in live.post(path, **body("Hi")).text and "Hi!" in model.prompt
            refused, failed = live.post(path, **body("secret")), live.post(path, **body("crash"))
            assert refused.status_code in (400, 422) and "closed" in refused.text
            assert "postprocess failed with AssertionError" in failed.text and "private" not in failed.text
        assert all(pieces(live, path, "Hi") == ["<PAR>"] for path in STREAMS)
        assert live.post("/chat_tokenize", **ROUTES["/v1/chat/completions"]("Hi")).json()["input_length"] == 21
        assert "closed" in live.post("/tokenize", inputs="a secret").text
        assert (
            "closed"
            in live.post("/v1/completions", prompt=live.state.service._inner.prompter.encode_reply("", "secret")).text
        )
        assert list(handler.stream({"inputs": {"topic": "Rain"}})) == ["<PAR>"] and "Rain!" in model.prompt
        with pytest.raises(handrail.InputError, match=r"inputs\[1\]: That topic"):
            handler({"inputs": ["Hi", "secret"]})


def test_a_stream_is_changed_as_it_goes(served):
    with served(Doubling) as (handler, live, model):
        for path in STREAMS:
            assert pieces(live, path, "Hi") == list("[PPaarriiss]")
        assert handler({"inputs": "Hi"})[0]["generated_text"] == "[ParisParis]"
        model.script, model.pause = "a" * 400, 0.01
        assert all(pieces(live, path, "stop") == ["["] for path in ("/", "/v1/chat/completions"))
        with pytest.raises(handrail.InputError, match="No more"):
            list(handler.stream({"inputs": "fail"}))
        assert model.steps < 400


@pytest.mark.parametrize("cls", [Doubling, type("Whole", (handrail.EndpointHandler,), {"postprocess": lambda *_: ""})])
def test_a_hooked_request_is_cancelled_when_its_caller_leaves(served, cls):
    with served(cls) as (_, live, model):
        model.pause = 0.01
        with live.send("/", {"inputs": "a", "ignore_eos": True, "max_new_tokens": 8000, "stream": True}):
            wait_until(lambda: live.engine.scheduler_stats.running == 1)
        wait_until(lambda: live.engine.scheduler_stats.running == 0)


def test_the_commands_use_the_class_only_when_asked(folder, tmp_path, monkeypatch, caplog):
    witnesses(monkeypatch)
    (file := folder / "handler.py").write_text(HANDLER.replace("For your own", "Other words"))
    assert unused_warning(str(folder)) is None
    file.write_text(HOOKS)
    assert run("generate", folder, "Hi").stdout == "Paris\n" and f"--handler {file}" in caplog.text
    assert run("generate", folder, "Hi", "--handler", file).stdout == "PAR\n"
    assert run("chat", folder, "--handler", file, "--max-new-tokens", 3, typed="secret\nHi\n").stdout == "PA\n"
    report = json.loads(run("check", folder, "--handler", file, "--prompt", "Hi", "--json").stdout)
    assert report["generation"]["text"] == "PARIS" and "Hi?" in report["generation"]["prompt"]
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": text} for text in ("Hi", "secret", "other")])
    run("batch", folder, source, out := tmp_path / "out.jsonl", "--handler", file)
    good, refused, failed = read_jsonl(out)
    assert good["generated_text"] == "PAR" and "closed" in refused["error"] and "KeyError" in failed["error"]
    with pytest.raises(BatchError, match="handler was"):
        run("batch", folder, source, out, "--max-new-tokens", 4)


def test_the_commands_use_an_overridden_call(folder, tmp_path, monkeypatch, caplog):
    witnesses(monkeypatch)
    (file := tmp_path / "mine.py").write_text(CALL)
    assert run("generate", folder, "Hi", "--handler", file).stdout == '{"id": "Paris"}\n'
    assert '{"id": "Paris"}' in run("check", folder, "--handler", file).stdout
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": "Hi", "id": 5}, {"inputs": 5}])
    for name in ("out.jsonl", "out.csv"):
        run("batch", folder, source, tmp_path / name, "--handler", file)
    good, bad = read_jsonl(tmp_path / "out.jsonl")
    assert good == {"input_row": 1, "source_id": 5, "id": "Paris"} and "should be a string" in bad["error"]
    assert read_csv(tmp_path / "out.csv")[0]["reply"] == '{"id": "Paris"}'
    with serving(service := load_with_handler(str(folder), {}, file)) as live:
        assert live.post("/", inputs="Hi").json() == {"id": "Paris"} and "are closed" in caplog.text
    service.close()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def (", "syntax error.*line 1"),
        ("\nimport nowhere", "line 2.*nowhere"),
        ("class EndpointHandler: ...", "subclass"),
    ],
)
def test_a_bad_file_is_explained(folder, source, cause):
    (file := folder / "handler.py").write_text(source)
    with pytest.raises(handrail.LoadError, match=cause):
        load_with_handler(str(folder), {}, file)


def test_bundle_reads_the_handler(folder):
    (folder / "handler.py").write_text(f"{HANDLER}    def __call__(self, payload): ...\n")
    assert any("are closed" in warning for warning in plan_bundle(str(folder)).warnings)
    (folder / "handler.py").write_text(f"{HANDLER}    def preprocess(self, request)\n")
    with pytest.raises(BundleError, match="handler.py has a syntax error"):
        plan_bundle(str(folder))


def test_check_shows_each_route_that_differs(folder):
    (file := folder / "mine.jinja").write_text("<{{ messages[-1].content }}>")
    flags = ["--prompt-template", "Q: {input}", "--no-wrap-chats", "--chat-template", file, "--prompt", "Hi"]
    shown = run("check", folder, "--no-generate", *flags).stdout
    assert re.search(r"Prompt +Q: Hi\n.*As a chat .* <Hi>\nRaw .* Hi\n", shown, re.DOTALL)


def test_the_ticket_classifier_answers_alike_in_a_server_a_job_and_a_host(folder, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    file, tickets = folder / "handler.py", [row["inputs"] for row in read_jsonl(folder / "tickets.jsonl")]
    with serving(service := load_with_handler(str(folder), {}, file)) as live:
        replies = [live.post("/", inputs=ticket).json() for ticket in tickets]
        chat = live.post("/v1/chat/completions", **ROUTES["/v1/chat/completions"](json.dumps(tickets[0]))).json()
    service.close()
    assert json.loads(chat["choices"][0]["message"]["content"]) == replies[0] != replies[1]
    assert all(list(reply) == ["category", "confidence"] and 1 / 3 < reply["confidence"] <= 1 for reply in replies)

    run("batch", folder, folder / "tickets.jsonl", tmp_path / "out.jsonl", "--handler", file)
    assert read_jsonl(tmp_path / "out.jsonl") == [{"input_row": n, "id": n} | one for n, one in enumerate(replies, 1)]
    rows = "".join(f"{ticket['subject']};{ticket['body']}\n" for ticket in tickets)
    (tmp_path / "in.csv").write_text(f"Subject;Body\n{rows}")
    run("batch", folder, tmp_path / "in.csv", tmp_path / "out.csv", "--handler", file)
    assert [json.loads(row["reply"]) for row in read_csv(tmp_path / "out.csv")] == replies

    with hosted(*toolkit(monkeypatch, folder)) as http:
        assert [http.post("/", json={"inputs": ticket}).json() for ticket in tickets] == replies


def test_the_readme_shows_the_ticket_classifier_as_it_is():
    readme = (ROOT / "README.md").read_text()
    assert (EXAMPLE / "handler.py").read_text().rpartition("\n\n\n")[2] in readme
    assert (EXAMPLE / "handrail.toml").read_text().rpartition("trained with.\n")[2] in readme
