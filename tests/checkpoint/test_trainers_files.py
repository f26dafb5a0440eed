"""What a training run keeps outside the model's own files."""

import json
import shutil

import pytest

from handrail.check.report import check_model
from tests.support.uploads import TEMPLATE, opened, refusal, upload_adapter, write_tokenizer

pytestmark = pytest.mark.once
SWIFT = {"model": "Qwen/Qwen3-8B", "template": "qwen3", "system": "Sort parcels."}


def prompt_of(folder, **settings):
    return check_model(str(folder), settings, generate=False, question="Hi").prompt["text"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("args.json", json.dumps(SWIFT)),
        ("sft_args.json", json.dumps({"template_type": "qwen", "system": "Sort parcels."})),
        ("training_args.yaml", "template: qwen\ndefault_system: Sort\n  parcels.\n"),
    ],
)
def test_the_trained_system_prompt_is_the_default(repo, file, text):
    (repo / file).write_text(text)
    assert prompt_of(repo).startswith("<|turn|>system\nSort parcels.</s><|turn|>user")


def test_every_source_of_settings_outweighs_the_trained_system_prompt(repo, monkeypatch):
    (repo / "args.json").write_text(json.dumps(SWIFT))
    assert opened(repo, system_prompt="Argument").settings.system_prompt == "Argument"
    (repo / "handrail.toml").write_text('system_prompt = ""')
    assert prompt_of(repo).startswith("<|turn|>user")
    (repo / "handrail.toml").unlink()
    monkeypatch.setenv("HANDRAIL_SYSTEM_PROMPT", "Variable")
    assert opened(repo).settings.system_prompt == "Variable"


@pytest.mark.parametrize("text", ['{"system": "Linux"}', '["--system"]', "", json.dumps(SWIFT | {"system": None})])
def test_other_arguments_give_no_system_prompt(repo, text):
    (repo / "args.json").write_text(text)
    assert opened(repo).settings.system_prompt is None


def test_empty_arguments_are_noted(repo):
    (repo / "args.json").write_text("\n")
    assert "args.json is empty" in " ".join(opened(repo).notes)


def test_damaged_arguments_are_not_passed_over(repo):
    (repo / "args.json").write_text(json.dumps(SWIFT)[:-5])
    assert "args.json is not valid JSON" in refusal(repo)


def test_a_named_adapter_gets_the_system_prompt_that_it_was_trained_with(tmp_path):
    upload_adapter(tmp_path / "acme", tmp_path / "base")
    (tmp_path / "acme/args.json").write_text(json.dumps(SWIFT))
    adapters = {"acme": str(tmp_path / "acme")}
    checkpoint = opened(tmp_path / "base", adapters=adapters)
    assert (checkpoint.settings.system_prompt, checkpoint.adapters["acme"].settings.system_prompt) == (
        None,
        SWIFT["system"],
    )


@pytest.mark.parametrize("inside", ["checkpoint-20", "checkpoints/checkpoint-20", "checkpoint-best"])
def test_a_checkpoint_has_its_runs_files_however_it_is_given(tmp_path, monkeypatch, inside):
    run = tmp_path / "run"
    upload_adapter(run / inside, tmp_path / "base")
    write_tokenizer(run, chat_template="Run: " + TEMPLATE)
    (run / "generation_config.json").write_text('{"top_k": 7}')
    (run / "args.json").write_text(json.dumps(SWIFT))
    (tmp_path / "best").symlink_to(run / inside)
    monkeypatch.chdir(run / inside)
    for given in (run, run / inside, ".", tmp_path / "best"):
        assert prompt_of(given).startswith("Run: <|turn|>system\nSort parcels.")
        assert opened(given).settings.top_k == 7
    assert prompt_of(shutil.copytree(run / inside, run / "another-model")).startswith("<|turn|>user")
