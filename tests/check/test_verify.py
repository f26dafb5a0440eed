import json
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from torch.torch_version import TorchVersion
from typer.testing import CliRunner

from handrail.check import report
from handrail.check.verify import reference, samples, verdict
from handrail.checkpoint import versions
from handrail.checkpoint.quantized import bitsandbytes
from handrail.cli.app import app
from handrail.planning.hardware import Hardware
from handrail.service import assembly, torch_runners
from tests.support.families import save_family, save_lora
from tests.support.quantized import save_quantized
from tests.support.uploads import ROWS, edit_json, opened, save_value_head, small, train_in_full, upload, upload_adapter

PACKED = ("--runner", "packed")


def run(folder, *arguments):
    return CliRunner().invoke(app, ["check", str(folder), "--verify", *arguments], catch_exceptions=False)


def verified(folder, *arguments):
    result = run(folder, "--json", *arguments)
    found = json.loads(result.stdout)
    assert result.exit_code == (0 if found["ok"] else 1)
    return found["verification"], found["fault"]


def serve_otherwise(monkeypatch, change):
    """As a fault in loading would: the files stay as they are."""
    start = report.start
    monkeypatch.setattr(report, "start", lambda checkpoint, plan: start(change(checkpoint), plan))


def with_config(**changes):
    def change(checkpoint):
        return replace(checkpoint, config=checkpoint.config._with(changes))

    return change


@pytest.mark.parametrize("runner", ["fused", "packed", "sequential"])
def test_each_runner_agrees_with_peft(tmp_path, runner):
    upload_adapter(tmp_path / "adapter", tmp_path / "base", model=small(max_position_embeddings=1024))
    found, fault = verified(tmp_path / "adapter", "--runner", runner, "--prompt", "Why?")
    assert (fault, found["agrees"], found["reference_faults"], found["lossy"]) == (None, True, [], False)
    assert 0 < found["largest_difference"] < 1e-3
    assert "LlamaForCausalLM in float32" in found["reference"] and "peft" in found["reference"]
    assert found["prompt_tokens"][0] == len("_user\nWhy?__assistant\n")
    assert found["prompt_tokens"][-1] > (288 if runner == "fused" else 512)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_rounding_passes_and_a_dropped_adapter_does_not(tmp_path, monkeypatch, dtype):
    upload_adapter(tmp_path / "adapter", tmp_path / "base")
    assert verified(tmp_path / "adapter", *PACKED, "--dtype", dtype)[1] is None
    serve_otherwise(monkeypatch, lambda checkpoint: replace(checkpoint, adapter=None))
    result = run(tmp_path / "adapter", *PACKED, "--dtype", dtype)
    assert result.exit_code == 1
    assert all(part in result.stdout for part in ("Differs", "largest difference", "disagrees with the reference"))


@pytest.mark.once
@pytest.mark.parametrize("format", ["nf4", "llm-int8", "fp8"])
def test_a_lora_on_a_stored_format_is_held_to_float32(tmp_path, monkeypatch, format):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    upload_adapter(tmp_path / "adapter", tmp_path / "base", model=small(**sizes))
    save_quantized(format, small(**sizes), tmp_path / "base")
    found, fault = verified(tmp_path / "adapter", "--runner", "fused")
    assert (fault, found["reference_faults"], found["largest_tolerance"]) == (None, [], 0.01)
    assert found["largest_difference"] < 1e-3 and "float32 on the dequantised weights" in found["reference"]
    if format == "nf4":  # the reference does not share a fault of the reader
        unpack = bitsandbytes.unpack
        monkeypatch.setattr(bitsandbytes, "unpack", lambda words, bits, high_first: unpack(words, bits))
        assert "disagrees" in verified(tmp_path / "adapter", "--runner", "fused")[1]


def test_a_lost_window_shows_however_wide_it_is(tmp_path, monkeypatch):
    upload(small("mistral", sliding_window=700, max_position_embeddings=2048), tmp_path)
    found, fault = verified(tmp_path, *PACKED)
    assert (fault, found["prompt_tokens"][-1]) == (None, 700 + samples.POSITIONS)
    [warning] = verified(tmp_path, *PACKED, "--cache-tokens", "512")[0]["warnings"]
    assert "window of 700 was not passed" in warning
    serve_otherwise(monkeypatch, with_config(sliding_window=None))
    assert "disagrees" in verified(tmp_path, *PACKED)[1]


def test_windows_are_found_in_the_text_model_and_its_layers():
    text = {"sliding_window": 8, "attention_chunk_size": 9, "per_layer_config": {"1": {"sliding_window": 10}}}
    assert set(samples._windows({"text_config": text, "vision_config": {"window_size": 11}})) == {8, 9, 10}
    assert not set(samples._windows({"sliding_window": 8, "use_sliding_window": False}))


def test_lossy_weights_are_reported_as_such_and_can_still_fail(tmp_path, monkeypatch):
    upload(small(hidden_size=64, intermediate_size=128), tmp_path)
    found, fault = verified(tmp_path, "--quantize", "int8")
    assert (fault, found["lossy"], found["largest_tolerance"]) == (None, True, None)
    assert found["largest_difference"] > verdict.FLOAT32_TOLERANCE and "lossy" in found["warnings"][0]
    serve_otherwise(monkeypatch, with_config(rms_norm_eps=1.0))
    assert "more than its weights should lose" in verified(tmp_path, "--quantize", "int8")[1]


def test_files_that_only_handrail_loads_in_full_are_not_verified(tmp_path):
    upload(small(), tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({f"_orig_mod.{name}": t.clone() for name, t in load_file(file).items()}, file, {"format": "pt"})
    found, fault = verified(tmp_path, *PACKED)
    assert fault.startswith("Not verified")
    assert "finds no values for" in found["reference_faults"][0] and "_orig_mod." in found["reference_faults"][1]


def test_tensors_that_peft_drops_are_named(tmp_path):
    upload_adapter(tmp_path / "adapter", tmp_path / "base")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name.replace("model.model.", "model."): t.clone() for name, t in load_file(file).items()}, file)
    found, fault = verified(tmp_path / "adapter", *PACKED)
    assert fault.startswith("Not verified")
    assert [line.split(" for ")[0] for line in found["reference_faults"]] == [
        "Plain peft finds no values",
        "Plain peft finds no place",
    ]


def test_files_that_transformers_cannot_load_are_not_verified(tmp_path):
    upload(small(), tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=ROWS - 1)
    found, fault = verified(tmp_path, *PACKED)
    assert found is None and f"plain transformers {versions.VERSION} cannot load" in fault


def test_an_adapter_with_new_tokens_is_verified(tmp_path):
    options = {"modules_to_save": ["embed_tokens", "lm_head"], "save": {"save_embedding_layers": False}}
    upload_adapter(tmp_path / "adapter", tmp_path / "base", rows=ROWS + 4, **options)
    found, fault = verified(tmp_path / "adapter", *PACKED)
    assert (fault, found["reference_faults"]) == (None, [])


def test_an_adapter_beside_the_weights_counts_only_if_it_is_served(tmp_path):
    upload_adapter(tmp_path, tmp_path)
    assert verified(tmp_path, *PACKED, "--no-use-adapter")[1] is None


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma3", "mistral3", "gpt2", "mamba"])
def test_other_families_agree(tmp_path, family):
    save_lora(save_family(family, tmp_path / "base"), tmp_path / "base", tmp_path / "adapter")
    found, fault = verified(tmp_path / "adapter")
    assert (fault, found["reference_faults"]) == (None, [])


def test_the_served_model_is_freed_first_and_few_logits_are_held(tmp_path, monkeypatch):
    upload(small(), tmp_path)
    served, alive, rows = [], [], []
    load_transformers_model, load_options = torch_runners.load_transformers_model, reference._load_options

    def load(*arguments):
        model = load_transformers_model(*arguments)
        served.extend(map(weakref.ref, model.parameters()))
        return model

    def count_rows(module, _, output):
        if alive and isinstance(module, transformers.LlamaForCausalLM):
            rows.append(output.logits.shape[1])

    def options(*arguments):
        alive.append(sum(parameter() is not None for parameter in served))
        return load_options(*arguments)

    monkeypatch.setattr(torch_runners, "load_transformers_model", load)
    monkeypatch.setattr(reference, "_load_options", options)
    with torch.nn.modules.module.register_module_forward_hook(count_rows):
        assert verified(tmp_path, *PACKED)[1] is None
    assert served and alive == [0]
    assert max(rows) == samples.POSITIONS


def test_the_reference_steps_down_or_says_that_it_does_not_fit(tmp_path, monkeypatch):
    count = upload(small(), tmp_path).num_parameters()
    monkeypatch.setattr(reference, "available_memory", lambda: 3 * count)
    found, fault = verified(tmp_path)
    assert fault is None and "in bfloat16" in found["reference"]
    monkeypatch.setattr(reference, "available_memory", lambda: count)
    assert "does not fit" in verified(tmp_path)[1]


@pytest.mark.once
def test_a_model_that_is_not_run_is_not_verified(tmp_path, monkeypatch):
    upload(small(), tmp_path)
    refused = run(tmp_path, "--no-generate")
    assert refused.exit_code == 2 and "--no-generate" in refused.output
    monkeypatch.setattr(assembly, "this_machine", lambda **_: Hardware(host_memory=1000))
    assert verified(tmp_path, "--hardware", "l4")[1].startswith("Not verified")


@pytest.mark.skipif(not versions.IS_5, reason="transformers 4.51 has no Ministral")
def test_the_reference_is_what_the_auto_classes_build(tmp_path, monkeypatch):
    upload(small("mistral", sliding_window=4, head_dim=8), tmp_path)
    edit_json(tmp_path / "config.json", layer_types=["full_attention", "sliding_attention"])
    found, fault = verified(tmp_path, *PACKED)
    assert fault is None and found["reference"].startswith("MinistralForCausalLM")
    serve_otherwise(monkeypatch, with_config(layer_types=["sliding_attention"] * 2))
    assert "disagrees" in verified(tmp_path, *PACKED)[1]


def test_the_reference_has_the_tensors_that_were_trained_beside_the_adapter(tmp_path, monkeypatch):
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base")
    torch.save(train_in_full(model, "norm|q_proj.base_layer"), tmp_path / "adapter/non_lora_state_dict.bin")
    assert verified(tmp_path / "adapter", *PACKED)[1] is None
    serve_otherwise(monkeypatch, lambda checkpoint: replace(checkpoint, weights=opened(tmp_path / "base").weights))
    assert "disagrees" in verified(tmp_path / "adapter", *PACKED)[1]


def test_a_value_head_is_verified(tmp_path):
    upload_adapter(tmp_path / "adapter", tmp_path / "base")
    save_value_head(tmp_path / "adapter/value_head.bin")
    (tmp_path / "adapter/training_args.yaml").write_text("stage: rm")
    found, fault = verified(tmp_path / "adapter", *PACKED)
    assert (fault, found["reference_faults"]) == (None, []) and found["logprobs"] > 10


@pytest.mark.parametrize("part", ["a chat", "Order"])
def test_other_token_ids_are_a_fault(tmp_path, monkeypatch, part):
    upload(small(), tmp_path)
    found, fault = verified(tmp_path, *PACKED)
    assert (fault, found["token_difference"]) == (None, None) and found["token_ids"] > 150

    def change(checkpoint):
        pattern = "assistant" if part == "a chat" else "  "
        checkpoint.tokenizer.backend_tokenizer.normalizer = normalizers.Replace(pattern, " ")
        return checkpoint

    serve_otherwise(monkeypatch, change)
    found, fault = verified(tmp_path, *PACKED)
    assert not found["agrees"] and "other token ids" in fault and part in fault


@pytest.mark.once
def test_ids_that_differ_only_by_the_installed_version_are_compared_with_the_saved_tokenizer(tiny_repo):
    found, fault = verified(tiny_repo, *PACKED)  # transformers 5 does not split SmolLM2's digits as its file does
    assert fault is None and found["token_ids"] > 50
    assert "as it was saved" in found["warnings"][0]


def test_the_reference_unpickles_nothing_on_an_old_torch(tmp_path, monkeypatch):
    model = small()
    upload(model, tmp_path, max_shard_size="50KB")
    (tmp_path / "model.safetensors.index.json").unlink()  # so that transformers falls back on the pickle
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = []
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1"))
    monkeypatch.setattr(torch, "load", lambda file, **_: loaded.append(file))
    assert verified(tmp_path, *PACKED)[1].startswith("Not verified")
    assert not loaded


@pytest.mark.once
def test_what_callers_may_not_see_or_change_does_not_hinder_a_check(tmp_path):
    upload(small(), tmp_path)
    (tmp_path / "handrail.toml").write_text('system_prompt = "Be brief."\nfixed = ["system_prompt", "max_new_tokens"]')
    found = json.loads(run(tmp_path, "--json", *PACKED).stdout)
    assert found["fault"] is None and found["verification"]["agrees"]
    assert "Be brief." in found["prompt"]["text"] and "Be brief." in found["generation"]["prompt"]
