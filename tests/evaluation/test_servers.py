"""`eval` of a URL: Handrail's own server, whose replies must be those of its files, and mocks of other servers."""

import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

import handrail
from benchmarks.mock_server import END, Refusal, event, mock_server, piece
from handrail.cli.app import app
from handrail.evaluation import servers
from tests.support.batch import write_jsonl
from tests.support.captures import add, capturing
from tests.support.formats import NAMED, tokenizer_for
from tests.support.scripted import scripted
from tests.support.server import serving
from tests.support.uploads import small, upload

pytestmark = pytest.mark.once

ROWS = [{"prompt": text, "completion": "a"} for text in "aabc"]


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    return json.loads(result.stdout or "null"), str(result.exception or "")


def echo(body):
    return [piece(body["messages"][-1]["content"]), END]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    upload(small(), folder := tmp_path_factory.mktemp("served") / "model")
    with (
        handrail.EndpointHandler(folder, runner="sequential") as handler,
        serving(handler._service, api_key="k") as live,
    ):
        yield folder, handler, live.url


def test_a_server_agrees_with_its_own_files_whichever_comes_first(served, tmp_path):
    folder, handler, url = served
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n}{n}"} for n in range(6)])
    flags = ["--max-new-tokens", 5, "--system-prompt", "Hm", "--runner", "sequential", "--api-key", "k"]
    for first, other in ((folder, url), (url, folder)):
        results, error = run("eval", first, data, "--against", other, *flags)
        assert (error, results["comparisons"][0]["agreement"], results["comparisons"][0]["rows"]) == ("", 1, 6)
        assert len({each["replies"][0]["text"] for each in results["examples"]}) > 1
    found = handrail.evaluate(handler, data, against=url, api_key="k", max_new_tokens=5)
    assert found.results["comparisons"][0]["agreement"] == 1


def test_captures_can_be_replayed_by_eval_and_bench(served, tmp_path):
    folder, _, url = served
    with capturing(tmp_path / "captures") as writer:
        chat = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "b"}]
        for id, body in enumerate([{"inputs": "a", "user": "me"}, {"messages": chat}]):
            add(writer, str(id), body | {"parameters": {"max_new_tokens": 3}}, "old")
    results, _ = run(
        "eval", url, tmp_path / "captures", "--against", folder, "--api-key", "k", "--runner", "sequential"
    )
    assert (results["comparisons"][0]["rows"], results["comparisons"][0]["agreement"]) == (2, 1)
    results, error = run("bench", url, "--data", tmp_path / "captures", "--rate", 50, "--requests", 4, "--api-key", "k")
    [load] = results["runs"]
    assert (error, load["answered"], round(load["tokens_per_second"] * load["seconds"])) == ("", 4, 12)


def test_a_streamed_call_of_a_tool_is_scored():
    service, runner = scripted(tokenizer_for(NAMED))
    runner.script = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    tools = [{"name": "f", "parameters": {"type": "object"}}]
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": a}}]} for a in (1, 2)]
    rows = [{"messages": [{"role": "user", "content": "Hi"}, call], "tools": tools} for call in calls]
    with closing(service), serving(service) as live:
        assert handrail.evaluate(live.url, rows).accuracy == 0.5


def test_each_server_gets_only_its_own_key_and_a_busy_one_is_asked_again(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "_PAUSES", (0, 0))
    refusals = {"b": [429, 503], "c": [400, 400]}

    def busy(body):
        if statuses := refusals.get(text := body["messages"][-1]["content"]):
            raise Refusal(statuses.pop(), {"error": "Not now."})
        return [event({"system_fingerprint": text}), piece("<think>b</think>a"), END]

    data = write_jsonl(tmp_path / "a.jsonl", ROWS)
    with mock_server(echo, lambda: [{"id": "a", "owned_by": "handrail"}]) as ours, mock_server(busy) as theirs:
        arguments = ["eval", ours.url, data, "--against", theirs.url, "--api-key", "k"]
        assert "once with each server" in run(*arguments)[1] and ours.seen == theirs.seen == []
        results, _ = run(*arguments, "--api-key", "")
    assert [(each["accuracy"], each["failed"], each["loss"]) for each in results["models"]] == [
        (0.5, 0, None),
        (0.75, 1, None),
    ]
    assert results["comparisons"][0]["gained"] == [3] and "name 2 versions" in str(results["notes"])
    assert [{headers["authorization"] for _, headers, _ in each.seen} for each in (ours, theirs)] == [
        {"Bearer k"},
        {None},
    ]
    sent = [{key: each.seen[-1][2].get(key) for key in ("store", "temperature")} for each in (ours, theirs)]
    assert sent == [{"store": False, "temperature": None}, {"store": None, "temperature": 0}]


def test_a_server_that_stops_answering_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "_ROW_SECONDS", 0)
    with mock_server(echo) as server:
        assert "has stopped answering" in run("eval", server.url, write_jsonl(tmp_path / "a.jsonl", ROWS * 9))[1]


def test_what_a_server_cannot_take_is_refused(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ROWS)
    with mock_server(echo) as server:
        for cause, flags in {
            "quantize is for a model's files": ["--quantize", "int8"],
            "URL#NAME": ["--adapter-id", "a"],
            "--handler is for": ["--handler", data],
            "candidate_labels cannot be sent": ["--candidate-labels", '["a", "b"]'],
            "a URL, a folder or a Hub id": ["--against", tmp_path / "none"],
        }.items():
            assert cause in run("eval", server.url, data, *flags)[1]
        assert not any(body for *_, body in server.seen)
