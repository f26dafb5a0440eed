"""Text models inside multimodal wrappers, in the spelling of either version of transformers."""

import json
import re

import peft
import pytest
import torch
import transformers

from handrail.checkpoint.versions import BITSANDBYTES_ON_CPU, IS_5
from handrail.hf.architecture import Absent
from handrail.hf.four_bit import avoid_unfit_cpu_kernel
from handrail.service.assembly import plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support.families import save_family, save_lora
from tests.support.uploads import (
    assert_loads,
    assert_serves,
    edit_json,
    edit_tensors,
    gemma3,
    opened,
    refusal,
    small,
    upload,
    upload_adapter,
)

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
# What stands before `layers` in a name.
SPELLINGS = {"4.51": "language_model.model.", "5": "model.language_model.", "text alone": "model."}
INSTALLED = SPELLINGS["5" if IS_5 else "4.51"]
needs_5 = pytest.mark.skipif(not IS_5, reason="needs transformers 5")


def respell(file, before, after):
    edit_tensors(file, lambda tensors: {name.replace(before, after): tensor for name, tensor in tensors.items()})


@needs_5
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma3n", "llama4", "mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_a_publishers_layout_answers_text(tmp_path, family):
    model = save_family(family, tmp_path / "base")
    assert_serves(tmp_path / "base", model)
    assert_loads(tmp_path / "lora", save_lora(model, tmp_path / "base", tmp_path / "lora"))


@needs_5
@pytest.mark.parametrize("family", ["laguna", "inkling2_text"])
def test_an_adapter_whose_names_transformers_would_rename_again(tmp_path, family):
    model = save_family(family, tmp_path / "base")
    assert_loads(tmp_path / "lora", save_lora(model, tmp_path / "base", tmp_path / "lora"))


def test_towers_are_neither_loaded_nor_required(tmp_path):
    model = upload(gemma3(), tmp_path)
    checkpoint = assert_loads(tmp_path, model)
    assert [name for name in checkpoint.weights if re.search("vision|projector", name)] == []
    assert any("text does not reach them" in note for note in checkpoint.notes)
    built = load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])
    assert sum(isinstance(module, Absent) for module in built.modules()) == 2

    edit_tensors(tmp_path / WEIGHTS, lambda tensors: {n: t for n, t in tensors.items() if "language_model" in n})
    assert_loads(tmp_path, model)


def test_a_prediction_head_and_a_tower_left_in_a_text_model(repo, model):
    extra = {"mtp.fc.weight": torch.ones(32, 64), "model.visual.blocks.0.attn.qkv.weight": torch.ones(3, 3)}
    edit_tensors(repo / WEIGHTS, lambda tensors: tensors | extra)
    notes = " ".join(assert_loads(repo, model).notes)
    assert "mtp.fc.weight: they are a multi-token prediction head" in notes
    assert "qkv.weight: they are for images or sound" in notes


@pytest.mark.parametrize("spelling", ["5", "text alone"])
def test_full_weights_in_another_spelling(tmp_path, spelling):
    model = upload(gemma3(), tmp_path)
    respell(tmp_path / WEIGHTS, SPELLINGS["4.51"], SPELLINGS[spelling])
    assert_loads(tmp_path, model)


def test_one_tensor_in_two_spellings_is_refused(tmp_path):
    upload(gemma3(), tmp_path)
    edit_tensors(tmp_path / WEIGHTS, lambda tensors: tensors | {"model.language_model.norm.weight": torch.ones(32)})
    assert "is stored twice" in refusal(tmp_path)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["plain", "DoRA"])
@pytest.mark.parametrize("as_pattern", [True, False], ids=["pattern", "list"])
def test_an_adapter_in_any_spelling(tmp_path, spelling, options, as_pattern):
    def named(prefix):
        modules = [f"{prefix}layers.0.self_attn.q_proj", f"{prefix}layers.1.mlp.down_proj"]
        targets = "|".join(map(re.escape, modules)) if as_pattern else modules
        return {"target_modules": targets, "rank_pattern": {modules[0]: 3}, "alpha_pattern": {modules[1]: 5}}

    folder = tmp_path / "adapter"
    model = upload_adapter(folder, tmp_path / "base", model=gemma3(), **named(INSTALLED), **options)
    respell(folder / ADAPTER, INSTALLED, SPELLINGS[spelling])
    edit_json(folder / "adapter_config.json", **named(SPELLINGS[spelling]))
    assert_loads(folder, model)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_adapter_on_a_text_only_base(tmp_path, spelling):
    folder, base = tmp_path / "adapter", small("gemma3_text", head_dim=8, tie_word_embeddings=True)
    model = upload_adapter(folder, tmp_path / "base", model=base)
    respell(folder / ADAPTER, "base_model.model.model.", f"base_model.model.{SPELLINGS[spelling]}")
    assert_loads(folder, model)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("options", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"rows": 264}], ids=str)
def test_an_adapters_embeddings_replace_the_bases(tmp_path, tied, options):
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base", model=gemma3(tied), **options)
    assert_loads(tmp_path / "adapter", model)


@pytest.mark.parametrize("targets", [["q_proj"], ["fc1"]], ids=["with text", "alone"])
def test_an_adapters_part_on_the_tower_is_passed_over(tmp_path, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["multi_modal_projector"])
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base", config, model=gemma3())
    notes = assert_loads(tmp_path / "adapter", model).notes
    assert any("of the adapter's tensors" in note and "text does not reach them" in note for note in notes)


@pytest.mark.skipif(not BITSANDBYTES_ON_CPU, reason="needs bitsandbytes on a CPU")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_layers_that_a_stored_format_skipped(tmp_path, spelling):
    upload(gemma3(), tmp_path / "full")
    skipped = ["lm_head", "model.vision_tower", "model.language_model.layers.1.mlp"]
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "full", quantization_config=nf4, device_map="cpu", dtype=torch.float32
    )
    upload(model, stored := tmp_path / "stored")
    saved = json.loads((stored / "config.json").read_text())["quantization_config"]
    listed = {"llm_int8_skip_modules": ["lm_head", f"{SPELLINGS[spelling]}layers.1.mlp"]}
    edit_json(stored / "config.json", quantization_config=saved | listed)
    avoid_unfit_cpu_kernel(model)  # bitsandbytes' own AVX-512 kernels misread layers as narrow as these
    assert_loads(stored, model)


def test_skipped_layers_are_listed_in_the_installed_spelling(tmp_path):
    upload(gemma3(), tmp_path)
    packed = "language_model.model.layers.0.mlp.up_proj"
    edit_tensors(
        tmp_path / WEIGHTS,
        lambda found: found | {f"{packed}.weight": found[f"{packed}.weight"].char(), f"{packed}.SCB": torch.ones(80)},
    )
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    skipped = opened(tmp_path).config.quantization["llm_int8_skip_modules"]
    assert f"{INSTALLED}layers.1.mlp.up_proj" in skipped
    assert f"{INSTALLED}layers.0.mlp.up_proj" not in skipped
