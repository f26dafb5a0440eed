"""A model that `fused` runs is served by a process that never imports torch, transformers or peft."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from handrail.checkpoint.versions import IS_5
from handrail.planning import hardware
from tests.support.server import wait_until
from tests.support.uploads import opened, small, upload_adapter

HEAVY = {"torch", "transformers", "peft", "huggingface_hub"}
PYTHON = [sys.executable, "-X", "importtime"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HANDRAIL_THREADS": "1", "HANDRAIL_MAX_NEW_TOKENS": "2"}
HANDLER = """
import sys
from handrail import EndpointHandler

with EndpointHandler(sys.argv[1], quantize="int4") as handler:
    parameters = {"grammar": {"type": "regex", "value": "ab"}, "max_new_tokens": 5}
    print(handler({"inputs": "Hello", "parameters": parameters})[0]["generated_text"])
"""
CHECK = """
import sys
from handrail.check.report import check_model

for folder in sys.argv[1:]:
    print(check_model(folder, {}, generate=False).plan["fused"])
"""


def imported(log):
    """The packages that `-X importtime` lists."""
    lines = (line for line in log.splitlines() if line.startswith("import time:"))
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "handrail" in packages
    return packages


def run(*arguments):
    command = [*PYTHON, *map(str, arguments)]
    done = subprocess.run(command, input="Hello\n", capture_output=True, text=True, env=os.environ | NO_GPU)
    assert done.returncode == 0, done.stderr[-2000:]
    assert imported(done.stderr) & HEAVY == set()
    return done.stdout


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    upload_adapter(folder / "adapter", folder / "base", model=small(), use_dora=True)
    return folder / "adapter"


def test_the_handler_with_a_grammar(adapter):
    assert run("-c", HANDLER, adapter) == "ab\n"


def test_every_family_alone_and_with_a_lora(family_repos):
    """Under transformers 4, a mixture's tensors are checked against that library's own model."""
    repos = [each for each in family_repos.values() if IS_5 or not opened(each).model_config.mixtures]
    folders = [f"{folder}{ending}" for folder in repos for ending in ("", "-lora")]
    assert run("-c", CHECK, *folders).split() == ["True"] * len(folders)


@pytest.mark.once
@pytest.mark.parametrize("command", [["generate", "Hello"], ["chat"], ["check"]], ids=lambda command: command[0])
def test_a_command(adapter, command):
    assert run("-m", "handrail", command[0], adapter, *command[1:])


@pytest.mark.once
def test_a_batch(adapter, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"inputs": "Hello"}))
    run("-m", "handrail", "batch", adapter, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert "generated_text" in (tmp_path / "out.jsonl").read_text()


@pytest.mark.once
def test_the_server(adapter, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def answers():
        with suppress(httpx.TransportError):
            return httpx.post(f"http://127.0.0.1:{port}/generate", json={"inputs": "Hello"}).is_success

    command = [*PYTHON, "-m", "handrail", "serve", adapter, "--host", "127.0.0.1", "--port", str(port)]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stderr=log, env=os.environ | NO_GPU) as server:
        try:
            wait_until(answers, 60)
        finally:
            server.terminate()
    assert imported((tmp_path / "log").read_text()) & HEAVY == set()


@pytest.mark.once
@pytest.mark.parametrize(
    ("file", "driver", "visible", "asks"),
    [
        ("null", False, "0", False),
        ("nvidia0", False, "0", True),
        ("kfd", False, "0", True),
        ("null", True, "0", True),
        ("nvidia0", True, "-1", False),
    ],
)
def test_torch_is_asked_for_gpus_only_where_there_is_a_driver(tmp_path, monkeypatch, file, driver, visible, asks):
    (tmp_path / file).touch()
    found = (hardware.Gpu("T4", 1, (7, 5)),)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(hardware, "_DRIVERS", ("absent", None) if driver else ("absent",))  # None is this program
    monkeypatch.setattr(hardware, "cuda_gpus", lambda: found)
    assert hardware.this_machine().gpus == (found if asks else ())
