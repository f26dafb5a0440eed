"""What an operator reads: the lines of the log, and the metrics by route."""

import json
import logging
import re
import signal
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from handrail.checkpoint.sources import describe_sources
from handrail.opening.checkpoint import open_checkpoint
from handrail.server.logs import LogFormatter
from tests.support.deploy import model_folder
from tests.support.server import say, serving, wait_until
from tests.support.uploads import upload_adapter

pytestmark = pytest.mark.once

CHAT = "/v1/chat/completions"


def last_line(caplog, count=1):
    wait_until(lambda: len([each for each in caplog.records if each.name == "handrail.server.logs"]) == count)
    return LogFormatter("text", "").format([each for each in caplog.records if each.name == "handrail.server.logs"][-1])


def samples(live, name):
    families = text_string_to_metric_families(live.http.get("/metrics").text)
    found = (sample for family in families for sample in family.samples if sample.name == name)
    return {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in found}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"top_p": "secret"}, "code=invalid_value field=top_p "),
        ({"secret": 1}, "code=invalid_value field=* "),
        ({"logit_bias": {"secret\n": 1}}, "field=logit_bias.* "),
        ({"messages": [{"role": "secret", "content": "a"}]}, "field=messages[0].role "),
        ({"messages": say("secret " * 9000)}, "code=context_length_exceeded field=messages "),
    ],
)
def test_a_refusal_has_the_field_and_a_code_and_no_text(live, caplog, body, words):
    live.post(CHAT, **{"messages": say("secret")} | body)
    line = last_line(caplog)
    assert re.match(rf"\d{{4}}-\d\d-\d\dT[\d:.]{{12}}Z WARNING model=parrot POST {CHAT} id=\w+ status=400 ", line)
    assert words in line and "secret" not in line


def test_unknown_routes_are_logged_and_counted_under_one_label(service, caplog):
    with serving(service) as live:
        live.post("/v1/embeddings?key=secret")
        assert " POST /v1/embeddings id=" in (line := last_line(caplog)) and "status=404" in line
        live.http.get("/my secret%0Atext")
        live.http.get("/generate")
        live.http.get("/health")
        assert "GET /generate" in last_line(caplog, 3) and "secret" not in caplog.text
        assert samples(live, "handrail_requests_total") == {
            ("not_found", "unknown", "404"): 2,
            ("method_not_allowed", "/generate", "405"): 1,
        }
        assert samples(live, "tgi_request_count") == {(): 0}


def test_metrics_have_the_route_and_the_finish_reason(service):
    with serving(service) as live:
        live.post(CHAT, messages=say("a b"), n=2)
        live.post("/", inputs="say:a b", max_new_tokens=1)
        live.post("/", inputs="say:a boom")
        assert samples(live, "handrail_replies_total") == {
            ("eos_token", CHAT): 2,
            ("length", "/"): 1,
            ("error", "/"): 1,
        }
        assert samples(live, "handrail_request_duration_seconds_count") == {(CHAT,): 1, ("/",): 1}
        assert samples(live, "tgi_request_success") == {(): 2}


def test_a_traceback_stays_within_one_json_line():
    record = logging.makeLogRecord({"msg": "Failed.", "levelname": "ERROR", "exc_info": (KeyError, KeyError(1), None)})
    line = LogFormatter("json", "mine").format(record)
    assert "\n" not in line and json.loads(line)["message"] == "Failed.\nKeyError: 1"


def test_the_start_names_the_base_the_adapter_the_template_and_the_settings(tmp_path):
    upload_adapter(repo := tmp_path / "repo", base := tmp_path / "base")
    (repo / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (repo / "handrail.toml").write_text("top_k = 5")
    assert describe_sources(open_checkpoint(str(repo), {})) == (
        f"Base: {base}. Adapter: {repo}. Template: {repo}/chat_template.jinja. Settings file: {repo}/handrail.toml."
    )


def test_a_server_logs_json_is_ready_once_and_drains_on_a_hangup(tmp_path):
    options = ["--port", "0", "--threads", "1", "--log-format", "json"]
    command = [sys.executable, "-m", "handrail", "serve", model_folder(tmp_path), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = []

        def read_until(words):
            while not lines or words not in lines[-1]["message"]:
                lines.append(json.loads(process.stderr.readline()))

        try:
            read_until("playground")
            url = lines[-1]["message"].split()[-1].replace("playground", "generate_stream")
            body = {"inputs": "a", "parameters": {"max_new_tokens": 3000, "ignore_eos": True, "details": True}}
            with httpx.stream("POST", url, json=body, trust_env=False, timeout=60) as reply:
                process.send_signal(signal.SIGHUP)
                read_until("Stopping")
                process.send_signal(signal.SIGHUP)
                assert b'"finish_reason":"length"' in reply.read()
            assert process.wait(30) == 0
            lines += map(json.loads, process.stderr)
        finally:
            process.kill()
    assert all({"time", "level", "model"} <= line.keys() for line in lines)
    assert sum("Ready" in line["message"] for line in lines) == 1
    assert any("Adapter: none. Template: " in line["message"] for line in lines)
    [request] = [line for line in lines if "status" in line]
    assert (request["path"], request["generated_tokens"], request["finish_reason"]) == (
        "/generate_stream",
        3000,
        "length",
    )
