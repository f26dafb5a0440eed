"""Runs the commands of docs/walkthrough.md as they stand in the page, on a tiny model with a random adapter."""

import json
import os
import re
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
from tests.support.deploy import CHATML, hub_stand_in
from tests.support.models import small_tokenizer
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
    """Run the server on a free port, and have curl connect to that port in place of the page's."""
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
            yield
        finally:
            process.terminate()


def run(command, root, servers):
    """Run one of the page's commands, and return what it prints. A server stays up until `servers` closes."""
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    if program == "curl":
        return subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout
    assert program == "handrail"
    if arguments[0] == "serve":
        return servers.enter_context(server(arguments, root))
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == ("\nMismatch " in result.stdout), result.output
    return result.stdout


def prompt_in(report):
    """Return the prompt that a report of `check` shows."""
    return "\n".join(re.findall(r"^(?:Prompt {6}| {12})(.*)\\n$", report, re.M)) + "\n"


def test_the_walkthrough_leads_from_a_trainers_folder_to_a_reply_with_the_prompt_of_training(tmp_path, monkeypatch):
    tokenizer = save_training_run(tmp_path)
    [training_example] = [json.loads(text)["messages"] for language, text in BLOCKS if language == "json"]

    def trained_prompt(question):
        chat = [training_example[0], {"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURL_HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_write")
    printed = []
    with ExitStack() as servers:
        hub = servers.enter_context(hub_stand_in(monkeypatch))
        for language, text in BLOCKS:
            if language == "toml":
                with Path(text.splitlines()[0].removeprefix("# ")).open("a") as file:
                    file.write(text)
            elif language == "json":
                Path("train.jsonl").write_text(json.dumps(json.loads(text)))
            elif language == "csv":
                Path("test.csv").write_text(text)
            elif language == "sh":
                printed.append(run(text, tmp_path, servers))
    first_check, bundle, second_check, evaluation, _, reply, completion, _ = printed

    shown = [prompt_in(text) for language, text in BLOCKS if language == "text" and "Prompt " in text]
    assert shown == [prompt_in(first_check), prompt_in(second_check)]
    assert shown[0] != shown[1] == trained_prompt("I was charged twice.")
    assert "Agrees " in second_check
    scored = re.findall(r"^(\S+) +[\d.]+% +\S+% +\d+ +0 ", evaluation, re.M)  # each with no failed row
    assert scored == ["./my-run", "base", "checkpoint-20", "system_prompt="]
    for report, title in ((first_check, "Mismatch"), (first_check, "Set"), (bundle, "Now set")):
        assert re.search(f"^{title} .*", PAGE, re.M)[0] in report
    assert "Mismatch" not in second_check

    lengths = [json.loads(reply)[0]["input_length"], json.loads(completion)["usage"]["prompt_tokens"]]
    questions = ["My parcel has not arrived.", "The app crashes."]
    assert lengths == [len(tokenizer.encode(trained_prompt(question))) for question in questions]

    assert tomllib.loads(hub.files["handrail.toml"].decode())["system_prompt"] == training_example[0]["content"]
    assert {"adapter_model.safetensors", "handler.py"} <= hub.files.keys()
    assert not [name for name in hub.files if name.startswith(("checkpoint-", "training_args"))]
