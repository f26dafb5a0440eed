"""The entry command under each hosting platform's contract. No platform itself is involved."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import httpx
import pytest

from handrail.core.errors import LoadError, SettingsError
from handrail.core.settings import Settings
from handrail.core.settings_sources import resolve_settings
from handrail.server.app import create_app
from handrail.server.hosts import check_key, choose_model, choose_port
from tests.support.server import events_of, say, serving

VERTEX = "/v1/endpoints/1/deployedModels/2"


@contextmanager
def entry_command(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_MODEL_")}
    command = [sys.executable, "-m", "handrail", "serve", *arguments]
    with subprocess.Popen(command, env=environment | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def client_of(process):
    url = re.search(r"Listening on (http://127\.0\.0\.1:\d+)", process.stderr.readline())[1]
    return httpx.Client(base_url=url, timeout=60, trust_env=False)


@pytest.mark.once
@pytest.mark.parametrize(
    ("variables", "health", "predict", "body", "key"),
    [
        ({"HF_MODEL_DIR": "{}", "SAGEMAKER_BIND_TO_PORT": "0"}, "/ping", "/invocations", {"inputs": "Hi"}, 0),
        (
            {"HF_MODEL_ID": "{}", "AIP_HTTP_PORT": "0", "AIP_HEALTH_ROUTE": VERTEX, "AIP_PREDICT_ROUTE": f"{VERTEX}:p"},
            VERTEX,
            f"{VERTEX}:p",
            {"instances": ["Hi"]},
            "predictions",
        ),
    ],
    ids=["sagemaker", "vertex"],
)
def test_the_port_opens_first_and_sigterm_drains(tiny_repo, variables, health, predict, body, key):
    variables = {name: value.format(tiny_repo) for name, value in variables.items()}
    with entry_command(**variables, HANDRAIL_MAX_NEW_TOKENS="3") as process, client_of(process) as http:
        assert http.base_url.port != 8080
        assert http.get(health).status_code == 503
        next(line for line in process.stderr if "playground" in line)
        assert http.get(health).status_code == http.get("/health").status_code == 200
        assert http.post("/ping").status_code == 200
        assert "'generated_tokens': 3" in str(http.post(predict, json=body).json()[key])
        assert http.post("/", json={"inputs": "Hi"}).json()[0]["generated_tokens"] == 3  # Inference Endpoints

        long = {"inputs": "Hi", "stream": True, "parameters": {"max_new_tokens": 200, "ignore_eos": True}}
        with http.stream("POST", "/invocations", json=long) as reply:
            process.send_signal(signal.SIGTERM)
            assert events_of(reply.read().decode())[-1]["index"] == 200
        assert process.wait(20) == 0


@pytest.mark.once
def test_a_signal_while_loading_stops_at_once(tiny_repo):
    with entry_command(str(tiny_repo), "--port", "0") as process, client_of(process):
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0
        assert "Ready" not in process.stderr.read()


@pytest.mark.once
def test_a_port_in_use_is_named_before_the_model_loads(tiny_repo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with entry_command(str(tiny_repo), HANDRAIL_PORT=port) as process:
            assert process.stderr.read().startswith(f"Error: Cannot listen on 127.0.0.1, port {port}")
            assert process.wait(20) == 1


def test_the_operators_port_wins_over_the_platforms():
    assert choose_port(Settings(), {}) == 8080
    assert choose_port(Settings(), {"AIP_HTTP_PORT": "7080"}) == 7080
    assert choose_port(Settings(port=80), {"AIP_HTTP_PORT": "7080"}) == 80
    with pytest.raises(SettingsError, match="AIP_HTTP_PORT"):
        choose_port(Settings(), {"AIP_HTTP_PORT": "http"})


def test_a_mounted_model_is_the_last_resort(tiny_repo, tmp_path):
    mounts = (tmp_path / "absent", tmp_path, tiny_repo)
    assert choose_model("", {}, mounts) == str(tiny_repo)
    assert choose_model("", {"HF_MODEL_ID": "a/b"}, mounts) == ""
    with pytest.raises(LoadError, match="HF_MODEL_ID"):
        choose_model("", {}, mounts[:2])


@pytest.mark.parametrize("line", ['host = "0.0.0.0"', "port = 1", 'api_key = "k"'])
def test_a_repo_cannot_set_keys_or_addresses(tmp_path, line):
    (file := tmp_path / "handrail.toml").write_text(line)
    with pytest.raises(SettingsError, match="may not"):
        resolve_settings({}, file)


def test_an_empty_key_is_refused_and_a_real_one_is_never_shown():
    with pytest.raises(SettingsError, match="api_key"):
        resolve_settings({"api_key": ""})
    assert "sesame" not in repr(resolve_settings({"api_key": "sesame"}))


def test_invocations_take_each_protocols_body(live):
    post = partial(live.post, "/invocations")
    assert post(inputs="say:a").json()[0]["generated_text"] == "a"
    assert post(messages=say("a")).json()["choices"][0]["message"]["content"] == "a"
    assert post(prompt="say:a").json()["choices"][0]["text"] == "a"
    assert post(messages=[]).json()["error"]["param"] == "messages"


def test_instances_get_a_prediction_each_even_on_a_route_of_ours(service):
    instances = [
        "say:a b c",
        say("d e f"),
        {"inputs": "say:g h i", "parameters": {"max_new_tokens": 1}},
        {"messages": say("j k l"), "max_new_tokens": 3},
    ]
    with serving(service, partial(create_app, environment={"AIP_PREDICT_ROUTE": "/generate"})) as live:
        reply = live.post("/generate", instances=instances, parameters={"max_new_tokens": 2}).json()
        assert [one["generated_text"] for one in reply["predictions"]] == ["a b", "d e", "g", "j k l"]
        assert live.post("/generate", inputs="say:a").json() == {"generated_text": "a"}
        assert live.post("/generate", instances=["a", {"inputs": 1}]).json()["error"].startswith("instances[1].inputs")
        assert live.post("/generate", instances=[["a", "b"]]).status_code == 422


def test_a_required_key_may_be_missing_only_where_the_host_checks_the_callers():
    required, sagemaker = Settings(require_key=True), {"SAGEMAKER_BIND_TO_PORT": "8080"}
    for settings, variables in [
        (required, sagemaker),
        (required, {"AIP_HTTP_PORT": "8080"}),
        (Settings(require_key=True, api_key="k"), {}),
        (Settings(api_key="k"), {"SAGEMAKER_APP_TYPE": "JupyterLab"}),
    ]:
        check_key(settings, variables)
    with pytest.raises(SettingsError, match="Set HANDRAIL_API_KEY"):
        check_key(required, {})
    with pytest.raises(SettingsError, match="cannot work on SageMaker"):
        check_key(Settings(api_key="k"), sagemaker)
