"""`handrail bench URL` against mock servers. Each assertion holds however slow this machine is."""

import json
import threading
import time
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from benchmarks.mock_server import END, Refusal, event, mock_server, piece
from handrail.bench.load import open_loop
from handrail.bench.load import run as load
from handrail.cli.app import app
from tests.support.batch import write_jsonl

pytestmark = pytest.mark.once

WARM_UPS = 3
USAGE = {"prompt_tokens": 10, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 5}}


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"prompt": str(n), "completion": "secret"} for n in range(40)])


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def runs(server, data, *flags):
    return json.loads(bench(server.url, "--data", data, "--json", *flags).stdout)["runs"]


def after_warm_up(reply):
    """Return a server's function that answers the first requests at once, and leaves the others to `reply`."""
    first = iter(range(WARM_UPS))
    return lambda body: reply(body) if next(first, None) is None else [END]


def prompts(server):
    return [body["messages"][0]["content"] for *_, body in server.seen if body]


def test_arrivals_do_not_wait_for_replies_and_latency_has_the_wait(data):
    everyone = threading.Barrier(20, timeout=30)

    def reply(_):
        everyone.wait()
        yield piece("a")
        time.sleep(0.05)
        yield END

    with mock_server(after_warm_up(reply)) as server:
        [run] = runs(server, data, "--rate", 100, "--requests", 20)
    assert (run["sent"], run["answered"], run["repeated"]) == (20, 20, 0) and len(set(prompts(server))) == 23
    last = run["requests"][-1]["arrival"]
    for each in run["requests"]:
        assert each["arrival"] + each["first_token"] >= last and each["arrival"] + each["total"] >= last + 0.05


def test_a_client_that_cannot_keep_up_counts_from_the_planned_arrival_and_says_so(data, monkeypatch, tmp_path):
    monkeypatch.setattr(open_loop, "MAX_OPEN", 1)
    with mock_server(after_warm_up(lambda _: time.sleep(0.03) or [END])) as server:
        [run] = runs(server, data, "--rate", 1000, "--requests", 10, "--html", tmp_path / "a.html")
    assert run["total"]["p99"] >= 0.29 and run["client_fell_behind"]
    assert "The client itself fell behind" in (tmp_path / "a.html").read_text()


def test_a_server_that_hangs_ends_the_run_at_the_timeout(data, monkeypatch):
    released, send = threading.Event(), open_loop.time_request
    # Only the measured requests get the short timeout, which a slow machine might miss while it warms up.
    monkeypatch.setattr(open_loop, "time_request", lambda *arguments: send(*arguments[:-1], 0.1))

    def trickle(_):
        while not released.wait(0.01):
            yield piece("a")

    with mock_server(after_warm_up(trickle)) as server:
        result = bench(server.url, "--data", data, "--rate", 100, "--duration", 0.05, "--json")
        released.set()
    [run] = json.loads(result.stdout)["runs"]
    assert run["errors"]["timeout"]["count"] == 5 and run["total"]["p50"] >= 0.1
    assert "does not hold 100 requests a second: 5 of 5 requests failed" in str(result.exception)


def test_the_table_and_the_page_have_the_figures_the_errors_and_the_caveats(data, tmp_path):
    def reply(body):
        if body["messages"][0]["content"] == "7":
            raise Refusal(429, {"error": {"message": "<script>\x1b[2J"}})
        return [piece("a"), piece("b"), event({"choices": [], "usage": USAGE}), END]

    flags = [
        "--rate",
        500,
        "--requests",
        80,
        "--max-new-tokens",
        4,
        "--extra-body",
        '{"top_k": 1}',
        "--max-latency",
        50,
    ]
    with mock_server(reply) as server:
        shown = bench(server.url, "--data", data, *flags, "--html", tmp_path / "a.html").stdout
        order = prompts(server)[:WARM_UPS]
        assert (server.seen[-1][2]["max_tokens"], server.seen[-1][2]["top_k"]) == (4, 1)
        for seed in (0, 1):
            bench(server.url, "--data", data, "--rate", 100, "--requests", 1, "--seed", seed)
            assert (prompts(server)[-1 - WARM_UPS : -1] == order) == (seed == 0)
    assert "secret" not in str(server.seen)
    page = (tmp_path / "a.html").read_text()
    for report in (shown, page):
        wanted = [
            "p99",
            "Between tokens",
            "answered 78 and failed 2",
            "HTTP 429",
            "43 of the 80 requests had been sent",
        ]
        assert all(text in report for text in [*wanted, "took 50% of", "held 2.0 tokens"]) and "\x1b" not in report
    chart = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert [len(group) for group in chart.iter("g")] == [78, 78, 2]
    assert "<script" not in page and "src=" not in page and "href=" not in page


def test_the_search_finds_the_highest_rate_and_spares_the_server(data, monkeypatch, tmp_path):
    sent = []

    def send_all(server, posts, arrivals, timeout, goes_on):
        """Stands in for a server that is too slow for over 30 requests a second, without any clock."""
        seconds, timings = 2 if len(posts) > 300 else 0.5, []
        for arrival in arrivals:
            if not goes_on(timings[-1:], []):
                break
            timings.append(open_loop.Timing(arrival, 0.1, seconds))
        sent.append(len(timings))
        return timings

    monkeypatch.setattr(load, "send_all", send_all)
    monkeypatch.setattr(load, "time_request", lambda *_: open_loop.Timing(0, 0.1, 0.1))
    with mock_server(None) as server:
        flags = ["--max-latency", 1, "--duration", 10, "--json", "--html", tmp_path / "a.html"]
        result = bench(server.url, "--data", data, *flags)
    results = json.loads(result.stdout)
    assert [run["rate"] for run in results["runs"]] == [10, 20, 40, 28.3, 33.6, 30.8]
    assert (results["highest_rate"], result.exit_code, sent[:4]) == (28.3, 0, [100, 200, 21, 283])
    page = (tmp_path / "a.html").read_text()
    assert "It does not hold 30.8." in page and page.count("<svg") == 2


def test_bad_input_is_refused_before_any_load(data, tmp_path):
    def refuse(_):
        raise Refusal(400, {"error": "Not this."})

    fields = write_jsonl(tmp_path / "fields.jsonl", [{"inputs": {"a": "b"}}])
    with mock_server(refuse) as server:
        usual = [server.url, "--data", data, "--rate", 5]
        for cause, arguments in {
            "--data FILE": [server.url, "--rate", 5],
            "Give --rate N": [server.url, "--data", data],
            "should be above 0": [*usual, "--duration", "nan"],
            "above 0, and at most": [*usual, "--rate", 0],
            "below --timeout": [*usual, "--max-latency", 60],
            "should be a JSON object": [*usual, "--extra-body", "[]"],
            "ends in .html": [*usual, "--html", data],
            "--quantize is for a model's files": [*usual, "--quantize", "int8"],
            "--rate is for a load test": [tmp_path, "--rate", 5],
            "no row that can be sent": [*usual, "--data", fields],
        }.items():
            result = bench(*arguments)
            assert cause in f"{result.exception}{result.output}"
        assert prompts(server) == []
        assert "does not answer even one request. HTTP 400: Not this." in str(bench(*usual).exception)
        assert len(prompts(server)) == WARM_UPS
