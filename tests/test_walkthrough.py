"""Runs the commands of docs/walkthrough.md as they stand in the page, on a tiny model with a random adapter.

The page's own script really trains the second version.
"""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from handrail.cli.app import app
from tests.support.batch import read_jsonl
from tests.support.captures import records
from tests.support.deploy import CHATML, hub_stand_in
from tests.support.models import small_tokenizer
from tests.support.training import chat
from tests.support.uploads import ROWS, small, upload, write_tokenizer

pytestmark = pytest.mark.once

PAGE = (Path(__file__).parents[1] / "docs/walkthrough.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S)
RUN = ("my-run/checkpoint-20", "my-run/checkpoint-40", "my-run")


def save_training_run(root):
    """Save a base, and the folder that a trainer leaves for an adapter on it. Return their tokenizer."""
    model = upload(small(vocab_size=ROWS + len(CHATML)), root / "base", tokenizer=False)
    model.name_or_path = str(root / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    for name in RUN:
        model.save_pretrained(root / name)
        torch.save({}, root / name / "training_args.bin")
    for name in ("base", *RUN):
        write_tokenizer(root / name, CHATML, chat_template=small_tokenizer().chat_template, eos_token=CHATML[1])
    return transformers.AutoTokenizer.from_pretrained(root / "my-run")


@contextmanager
def server(arguments, root):
    """Run the server on a free port, have curl connect to that in place of the page's, and yield its address."""
    command = [sys.executable, "-m", "handrail", *arguments]
    environment = os.environ | {"HANDRAIL_PORT": "0"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r"Ready\..*http://(127\.0\.0\.1:\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            (root / ".curlrc").write_text(f'connect-to = "::{ready[1]}"\nnoproxy = "*"\nfail\nmax-time = 60\n')
            yield ready[1]
        finally:
            process.terminate()


class Terminal:
    """Runs the page's commands. A server stays up until the next one starts, or until `servers` closes."""

    def __init__(self, root, servers, monkeypatch):
        self._root, self._servers, self._monkeypatch, self._address = root, servers, monkeypatch, None

    def run(self, command):
        """Return what the command prints."""
        match shlex.split(command.replace("\\\n", "")):
            case ["curl" | "cp", *_] as words:
                return subprocess.run(words, capture_output=True, text=True, check=True).stdout
            case ["export", assignment]:
                self._monkeypatch.setenv(*assignment.split("="))
            case ["python", script]:
                runpy.run_path(script)  # in this process, which has imported the libraries already
            case ["handrail", "serve", *arguments]:
                self._servers.close()
                self._address = self._servers.enter_context(server(["serve", *arguments], self._root))
            case ["handrail", *arguments]:
                arguments = [self._address if each == "localhost:8080" else each for each in arguments]
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == ("\nMismatch " in result.stdout), result.output
                return result.stdout
            case _:
                pytest.fail(f"This test cannot run {command}")
        return None


def prompt_in(report):
    """Return the prompt that a report of `check` shows."""
    return "\n".join(re.findall(r"^(?:Prompt {6}| {12})(.*)\\n$", report, re.M)) + "\n"


def losses(report):
    """Return the loss of each model in a report of `eval` that has no failed row."""
    return {name: float(loss) for name, loss in re.findall(r"^(\S+) +[\d.]+% +\S+% +\d+ +0 +([\d.]+)", report, re.M)}


def test_the_walkthrough_leads_from_a_trainers_folder_to_a_second_version_and_back(tmp_path, monkeypatch):
    datasets, _ = pytest.importorskip("datasets"), pytest.importorskip("trl")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    tokenizer = save_training_run(tmp_path)
    [training_example] = [json.loads(text)["messages"] for language, text in BLOCKS if language == "json"]

    def trained_prompt(question):
        turns = [training_example[0], *chat(question)]
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURL_HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_write")
    printed = []
    with hub_stand_in(monkeypatch) as hub, ExitStack() as servers:
        terminal = Terminal(tmp_path, servers, monkeypatch)
        for language, text in BLOCKS:
            if language in ("toml", "python"):
                with Path(text.splitlines()[0].removeprefix("# ")).open("a") as file:
                    file.write(text)
            elif language == "json":
                Path("train.jsonl").write_text(json.dumps(json.loads(text)))
            elif language == "csv":
                Path("test.csv").write_text(text)
            elif language == "sh":
                printed.append(terminal.run(text))
    first_check, bundle, second_check, evaluation, _, reply, completion, _, *later = printed

    shown = [prompt_in(text) for language, text in BLOCKS if language == "text" and re.search("^Prompt ", text, re.M)]
    assert shown == [prompt_in(first_check), prompt_in(second_check)]
    assert shown[0] != shown[1] == trained_prompt("I was charged twice.")
    assert "Agrees " in second_check
    assert list(losses(evaluation)) == ["./my-run", "base", "checkpoint-20", "system_prompt="]
    for report, title in ((first_check, "Mismatch"), (first_check, "Set"), (bundle, "Now set")):
        assert re.search(f"^{title} .*", PAGE, re.M)[0] in report
    assert "Mismatch" not in second_check

    lengths = [json.loads(reply)[0]["input_length"], json.loads(completion)["usage"]["prompt_tokens"]]
    questions = ["My parcel has not arrived.", "The app crashes."]
    assert lengths == [len(tokenizer.encode(trained_prompt(question))) for question in questions]

    assert tomllib.loads(hub.files["handrail.toml"].decode())["system_prompt"] == training_example[0]["content"]
    assert {"adapter_model.safetensors", "handler.py"} <= hub.files.keys()
    assert not [name for name in hub.files if name.startswith(("checkpoint-", "training_args"))]

    _, _, first_reply, _, _, _, _, _, _, _, on_test, on_captures, _, canary, _, promoted, _, rolled_back = later
    rows = [row["prompt"] + row["completion"] for row in read_jsonl(Path("train-2.jsonl"))]
    corrections = {"I forgot my password.": "technical", "My card does not work at checkout.": "billing"}
    assert rows == [training_example, *(chat(*pair, training_example[0]["content"]) for pair in corrections.items())]
    assert losses(on_test).keys() == {"./my-run-2", "./my-run"}
    assert losses(on_captures)["./my-run-2"] < losses(on_captures)["./my-run"]

    captured = [each for each in records(Path("captures")) if each["type"] == "reply"]
    old, new = captured[0]["fingerprint"], captured[3]["fingerprint"]
    assert old != new and [each["fingerprint"] for each in captured] == [old, old, old, new, old]
    assert re.search(f"{old[-12:]} +90%", canary) and re.search(f"{new[-12:]} +10%", canary)
    assert f"x-model-fingerprint: {new}" in promoted and f"x-model-fingerprint: {old}" in rolled_back
    assert rolled_back.endswith(first_reply) and not promoted.endswith(first_reply)
