"""What training and hand edits leave in a repo."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from handrail.checkpoint.versions import IS_5
from handrail.prompts.prompter import Prompter
from tests.support.uploads import (
    TEMPLATE,
    assert_loads,
    assert_serves,
    edit_json,
    opened,
    refusal,
    save_value_head,
    small,
    train_in_full,
    upload,
    upload_adapter,
    write_tensors,
    write_tokenizer,
)


@pytest.mark.parametrize(
    "leftovers",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": None, "torch_dtype": "auto", "return_dict": False},
    ],
)
def test_the_arguments_of_an_earlier_load_do_not_matter(tmp_path, leftovers):
    model = upload(small(), tmp_path)
    edit_json(tmp_path / "config.json", **leftovers)
    assert_serves(tmp_path, model, runner="sequential")


def test_an_adapters_strength_is_not_guessed(tmp_path):
    upload_adapter(tmp_path / "adapter", tmp_path / "base", lora_alpha=32)
    edit_json(tmp_path / "adapter/adapter_config.json", drop=("lora_alpha",))
    assert "lora_alpha" in refusal(tmp_path / "adapter")


def test_settings_beside_the_weights_are_never_passed_over_silently(tmp_path):
    upload(small(), tmp_path / "merged")
    (tmp_path / "merged/handrail.toml").write_text("top_k = 3")
    assert "repo's root" in refusal(tmp_path)
    (tmp_path / "handrail.toml").write_text("top_k = 4")
    checkpoint = opened(tmp_path)
    assert checkpoint.settings.top_k == 4
    assert any("merged/handrail.toml is not read" in note for note in checkpoint.notes)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, []),
        (TEMPLATE.partition("{% if")[0], ["opens no assistant turn"]),
        (TEMPLATE.replace("\n", "\\n"), ["backslash"]),
    ],
)
def test_a_damaged_template_is_pointed_out(tmp_path, template, expected):
    upload(small(), tmp_path)
    write_tokenizer(tmp_path, chat_template=template)
    checkpoint = opened(tmp_path)
    notes = " ".join(Prompter(checkpoint.tokenizer, checkpoint.settings).notes)
    assert [sign for sign in ("opens no assistant turn", "backslash") if sign in notes] == expected


@pytest.mark.parametrize(
    "file",
    [
        "base/pytorch_model.bin",
        "adapter/adapter_model.bin",
        "adapter/non_lora_state_dict.bin",
        "adapter/value_head.bin",
    ],
)
def test_an_old_torch_unpickles_only_what_is_trusted(tmp_path, monkeypatch, file):
    model, folder = upload_adapter(tmp_path / "adapter", tmp_path / "base"), tmp_path / "adapter"
    write_tensors(train_in_full(model, "norm"), folder / "non_lora_state_dict.safetensors")
    save_value_head(folder / "value_head.safetensors")
    (folder / "args.json").write_text('{"rlhf_type": "rm"}')
    safe = tmp_path / file.replace("pytorch_", "").replace(".bin", ".safetensors")
    torch.save(load_file(safe), tmp_path / file)
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    with monkeypatch.context() as patch:
        patch.delattr(torch, "load")
        assert opened(folder).classifier
        safe.unlink()
        assert all(part in refusal(folder) for part in (file, "handrail bundle", "trust_remote_code"))
    assert opened(folder, trust_remote_code=True).classifier


@pytest.mark.once
@pytest.mark.parametrize("start", ["lora_ga", "pissa_niter_4", "corda", "astra", "tomorrows"])
def test_a_start_that_changed_the_base_for_good_is_refused(tmp_path, start):
    upload_adapter(tmp_path / "adapter", tmp_path / "base")
    edit_json(tmp_path / "adapter/adapter_config.json", init_lora_weights=start)
    assert all(part in refusal(tmp_path / "adapter") for part in (start, "path_initial_model_for_weight_conversion"))


@pytest.mark.once
@pytest.mark.parametrize("start", ["mica", "nora"])
def test_a_start_that_leaves_the_base_alone_is_plain_lora(tmp_path, start):
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base", init_lora_weights=start)
    assert assert_loads(tmp_path / "adapter", model).adapter.plain


@pytest.mark.parametrize("runner", ["fused", "packed"])
@pytest.mark.parametrize("second", ["sliding_attention", "full_attention"])
def test_a_mistral_that_lists_its_layer_types_is_built_as_auto_config_builds_it(tmp_path, runner, second):
    upload(small("mistral", sliding_window=4, head_dim=8), tmp_path)
    edit_json(tmp_path / "config.json", layer_types=["full_attention", second])
    if IS_5:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
        assert_serves(tmp_path, model, runner=runner)
    elif second == "full_attention":
        assert_serves(tmp_path, small("mistral", sliding_window=None, head_dim=8), runner=runner)
    else:
        assert "Install transformers 5" in refusal(tmp_path)


@pytest.mark.once
def test_gguf_is_named_wherever_it_lies(tmp_path):
    (tmp_path / "Q4").mkdir()
    for name in ("Q4/model.GGUF", "sha256-1f"):
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    for given in ("", "Q4", "Q4/model.GGUF", "sha256-1f"):
        assert all(part in refusal(tmp_path / given) for part in ("this is GGUF", "save_pretrained"))
