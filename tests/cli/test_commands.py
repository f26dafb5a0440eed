import json
import os
import re
import select
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from handrail import EndpointHandler
from handrail.cli.app import app
from handrail.cli.options import SHOWN_SETTINGS
from handrail.core.settings import Settings
from tests.support import formats
from tests.support.scripted import scripted
from tests.support.uploads import small, upload

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    upload(small(), folder := tmp_path_factory.mktemp("model"))
    return str(folder)


@pytest.fixture(scope="module")
def answer(folder):
    with EndpointHandler(folder) as handler:
        yield lambda inputs, **parameters: handler({"inputs": inputs, "parameters": parameters})[0]["generated_text"]


def run(*arguments, typed=None):
    result = CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout_bytes.decode()


def test_generate_prints_the_answer_alone_and_takes_settings_as_flags(folder, answer):
    flags = ["--max-new-tokens", "20", "--temperature", "0.9", "--seed", "3", "--stop", "zz", "--stop", "[yy]"]
    expected = answer("Hi", max_new_tokens=20, temperature=0.9, seed=3)
    assert run("generate", folder, "-", *flags, "--no-speculation", typed="Hi") == expected + "\n"


def test_chat_remembers_until_it_is_cleared(folder, answer):
    first = answer("Hi", max_new_tokens=9)
    turns = [("user", "Hi"), ("assistant", first), ("user", "More")]
    second = answer([{"role": role, "content": text} for role, text in turns], max_new_tokens=9)
    printed = run("chat", folder, "--max-new-tokens", "9", typed="Hi\n\nMore\n/clear\nHi\n/exit\nUnread\n")
    assert printed == f"{first}\n{second}\n{first}\n"


def test_chat_keeps_a_thought_apart_and_gives_the_template_both_parts(monkeypatch):
    service, runner = scripted(formats.tokenizer_for(formats.CHANNELS))
    runner.script = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    prepared, prepare = [], service.prepare
    monkeypatch.setattr(service, "prepare", lambda requests: prepared.extend(found := prepare(requests)) or found)
    for command in ("generate", "chat"):
        monkeypatch.setattr(f"handrail.cli.{command}.load_with_handler", lambda *_: service)
    result = CliRunner().invoke(app, ["chat", "any"], input="Hi\nMore\n")
    assert result.stdout == "Yes.\nYes.\n" and result.stderr.endswith("Hm.\nHm.\n")
    assert f"<|start|>assistant{runner.script}<|end|><|start|>user" in prepared[-1].prompt_text


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_chat_takes_pasted_lines_as_one_message(folder, answer):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "handrail", "chat", folder, "--max-new-tokens", "9"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            os.write(keyboard, b"One\n\n  two\n")
            printed = b""
            while printed.count(b"> ") < 2 and select.select([process.stdout], [], [], 120)[0]:
                printed += (more := os.read(process.stdout.fileno(), 4096))
                assert more
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert printed.decode() == "> " + answer("One\n\n  two", max_new_tokens=9) + "\n> "


def test_bench_reports_each_figure_that_the_model_has_room_for(folder):
    report = json.loads(run("bench", folder, "--json", "--rounds", "1"))
    values = {name: figure["value"] for name, figure in report["figures"].items()}
    assert report["runner"] == "fused"
    assert values.pop("long_context") is None  # the context is 512 tokens
    assert {"start_up", "first_token", "decode", "decode_4", "decode_16", "prompt", "bandwidth_share"} < values.keys()
    assert all(value > 0 for value in values.values())


def test_an_error_is_one_line():
    command = [sys.executable, "-m", "handrail", "generate", "any", "Hi", "--top-p", "90"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "Error: Setting top_p in the arguments: should be less than or equal to 1; got '90'.\n"


@pytest.mark.parametrize("command", ["generate", "chat", "check", "serve", "bundle", "batch", "bench"])
def test_help_leads_with_an_example_and_the_commands_own_options(command):
    text = run(command, "--help")
    assert text.index(f"  handrail {command} ./") < text.index("\nOptions:") < text.index("\nLoading:")
    assert command != "serve" or text.index("--api-key") < text.index("\nLoading:")
    assert not re.search(r"<(bool|str|int|path)|\[\[|\{[A-Z]+\}", text)


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=lambda command: command.name)
def test_help_shows_every_own_option_and_a_dozen_settings_and_says_where_the_rest_are(command):
    text = run(command.name, "--help")
    options = {each.name: each.opts[0] for each in command.params if each.param_type_name == "option"}
    listed = {name for name, flag in options.items() if re.search(rf"^  {flag}\s", text, re.M)}
    settings = options.keys() & Settings.model_fields.keys()
    assert listed - settings == options.keys() - settings
    if not settings:  # the command loads no model
        assert "settings" not in text
        return
    assert listed & settings == set(SHOWN_SETTINGS[command.name]) and len(listed & settings) <= 12
    assert f"{len(settings - listed)} more settings, which docs/settings.md" in " ".join(text.split())
    assert "cache_tokens" in settings  # the help gives this setting as its example
