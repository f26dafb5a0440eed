"""`check --hardware` on a config.json without weights, and what it says of the requests that fit."""

import json
import shutil

import pytest
import transformers
from typer.testing import CliRunner

from handrail.checkpoint import versions
from handrail.checkpoint.config import CheckpointConfig
from handrail.cli.app import app
from handrail.opening.checkpoint import open_checkpoint
from handrail.planning.memory import estimate_memory
from handrail.planning.step_memory import StepShape
from handrail.service.assembly import plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support.real_shapes import real_config
from tests.support.uploads import edit_json
from tests.support.vision import Oracle


def check(path, *flags, hardware="l4"):
    command = ["check", str(path), *(["--hardware", hardware] if hardware else []), *flags]
    return json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)


def config_of(repo, folder):
    folder.mkdir()
    shutil.copy(repo / "config.json", folder)
    return folder


@pytest.fixture
def rows(tmp_path):
    texts = ["word " * 100] * 9 + ["word " * 1000]
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "yes " * 50}] for text in texts]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return file, chats


@pytest.mark.parametrize("family", [None, "gemma3"])
def test_the_config_gets_the_plan_of_the_whole_model(family, repo, tmp_path):
    repo = Oracle(family, tmp_path / "seeing").folder if family else repo
    whole, alone = check(repo, "--no-generate"), config_of(repo, tmp_path / "alone")
    for path in (alone, alone / "config.json", repo / "config.json"):
        report = check(path)
        assert report["ok"] and "Only config.json" in report["not_generated"]
        assert (report["ladder"], report["model"]["parameters"]) == (whole["ladder"], whole["model"]["parameters"])
    assert whole["plan"]["capacity"]["tokens"] and bool(whole["plan"]["tower_bytes"]) == bool(family)

    checkpoint = open_checkpoint(str(repo), {"runner": "packed"})  # the runner reads the widths from the loaded model
    model = load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])
    assert StepShape.of(CheckpointConfig(model.config), False) == estimate_memory(checkpoint, {}, None).step


def test_missing_weights_are_still_a_fault_unless_only_a_plan_is_asked_for(repo, tmp_path):
    alone = config_of(repo, tmp_path / "alone")
    assert "has no weights" in check(alone, hardware=None)["fault"]
    assert "Not verified" in check(alone, "--verify")["fault"]
    assert "cannot count adapters or draft_model" in check(alone, "--draft-model", str(repo))["fault"]
    edit_json(alone / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert "with --quantize" in check(alone)["fault"]
    (alone / "model.gguf").touch()
    assert "GGUF" in check(alone)["fault"]


def test_the_requests_that_fit_are_counted_with_the_tokenizer(tiny_repo, rows, tmp_path):
    real_config("Llama-3.1-8B").save_pretrained(folder := tmp_path / "llama")
    without = check(folder, "--data", str(rows[0]))
    assert without["plan"] and without["at_once"] is None and "Put its tokenizer.json" in without["fault"]

    (tokenizer := transformers.AutoTokenizer.from_pretrained(tiny_repo)).save_pretrained(folder)
    lengths = [len(tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False))) for chat in rows[1]]
    flags = ("--data", str(rows[0]), "--cache-tokens", "4096")
    fit = check(folder, *flags)["at_once"]
    assert (fit["mean_tokens"], fit["longest_tokens"]) == (round(sum(lengths) / 10), max(lengths))
    assert (fit["requests"], fit["longest_requests"]) == (13, 3)
    shown = CliRunner().invoke(app, ["check", str(folder), "--hardware", "l4", *flags]).stdout
    assert "holds 4,096 tokens, and up to 64 requests" in shown and "13 requests like the data's fit" in shown


@pytest.mark.once
@pytest.mark.skipif(not versions.IS_5, reason="transformers 4 lacks these families")
@pytest.mark.parametrize("family", ["gpt_oss", "gemma3n_text", "gemma3n"])
def test_families_that_overflow_get_float32_on_a_t4(family, tmp_path):
    sizes = {"num_hidden_layers": 2, "vocab_size": 1000}
    sizes |= {"num_local_experts": 4} if family == "gpt_oss" else {"num_kv_shared_layers": 0}
    config = transformers.AutoConfig.for_model(family, **({"text_config": sizes} if family == "gemma3n" else sizes))
    config.save_pretrained(tmp_path)
    plans = [check(tmp_path, "--no-images", hardware=card)["plan"] for card in ("t4", "l4")]
    assert [(plan["device"], plan["dtype"]) for plan in plans] == [("cuda", "float32"), ("cuda", "bfloat16")]


def test_rows_that_are_longer_than_the_cache_are_a_warning_or_if_all_are_a_fault(repo, rows):
    edit_json(repo / "config.json", max_position_embeddings=8192)
    flags = ("--no-generate", "--data", str(rows[0]), "--cache-tokens")
    some, every = check(repo, *flags, "1024"), check(repo, *flags, "32")
    assert any("1 of 10 sampled rows are longer" in warning for warning in some["warnings"])
    assert "10 of 10 sampled rows are longer" in every["fault"]
    assert any("would be cut" in note for note in every["notes"])


def test_a_classifiers_config_is_not_planned_as_a_chat_model(repo, tmp_path):
    edit_json(config_of(repo, tmp_path / "alone") / "config.json", architectures=["LlamaForSequenceClassification"])
    assert "is a classifier's" in check(tmp_path / "alone")["fault"]
