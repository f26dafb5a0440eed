"""Merged weights, written to a folder of their own, against peft."""

import numpy as np
import peft
import pytest
import torch
import transformers

from handrail.checkpoint.merge import MergedWeights
from handrail.checkpoint.merge_towers import merged_towers
from handrail.checkpoint.versions import IS_5
from handrail.core.errors import ExportError
from handrail.deploy.standalone import write_descriptions, write_weights
from handrail.repo.stored import from_float32
from tests.service.test_mixture_adapters import STACKED, adapted, base_of, save_as_under_transformers_4
from tests.support.models import logits_of
from tests.support.quantized import save_quantized
from tests.support.uploads import IDS, ROWS, edit_json, gemma3, opened, small, upload_adapter


def merged_model(source, folder, kind=transformers.AutoModelForCausalLM):
    checkpoint = opened(source)
    weights = MergedWeights(checkpoint)
    folder.mkdir()
    write_descriptions(folder, checkpoint, weights.config)
    assert all(weights.read(name).shape == weights.shape(name) for name in weights)
    write_weights(folder, [*((name, weights.read(name)) for name in weights), *merged_towers(checkpoint).items()])
    assert opened(folder).adapter is None
    model, found = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return model.float()


def assert_merges(source, oracle):
    model = merged_model(source, source.with_name("merged"))
    np.testing.assert_allclose(logits_of(model, IDS), logits_of(oracle, IDS), atol=3e-4)
    return model


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("llama", False, {"use_rslora": True, "rank_pattern": {"q_proj": 3}}),
        ("phi3", False, {"use_dora": True, "target_modules": "all-linear"}),
        ("llama", True, {"target_modules": ["lm_head", "v_proj"]}),
        ("llama", True, {"rows": ROWS + 3, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", True, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    ],
)
def test_an_adapter_is_merged(tmp_path, family, tied, options):
    model = small(family, tie_word_embeddings=tied)
    assert_merges(tmp_path / "own", upload_adapter(tmp_path / "own", tmp_path / "base", model=model, **options))


@pytest.mark.parametrize("format", ["gptq-desc-act", "w4a16", "fp8"])
def test_a_quantised_base_is_expanded(tmp_path, format):
    base = save_quantized(format, small(hidden_size=64, intermediate_size=96), tmp_path / "base")
    oracle = adapted(base, tmp_path / "own", target_modules=["q_proj", "down_proj"], use_dora=True)
    edit_json(tmp_path / "own/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    assert not hasattr(assert_merges(tmp_path / "own", oracle).config, "quantization_config")


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_an_adapter_on_experts_is_merged(tmp_path, family):
    options = STACKED if IS_5 else {"target_modules": "all-linear"}
    oracle = adapted(base_of(family, tmp_path / "base"), tmp_path / "own", **options)
    edit_json(tmp_path / "own/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    assert_merges(tmp_path / "own", oracle)


@pytest.mark.skipif(not IS_5, reason="the oracle is built from stacked experts")
def test_factors_for_each_expert_and_router_are_merged(tmp_path):
    oracle = save_as_under_transformers_4(base_of("qwen3_moe", tmp_path / "base"), tmp_path / "own")
    edit_json(tmp_path / "own/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    assert_merges(tmp_path / "own", oracle)
    checkpoint = opened(tmp_path / "own")
    up = MergedWeights(checkpoint).matrices(checkpoint.model_config.mixtures[1].experts.up_proj)
    np.testing.assert_allclose(up, oracle.model.layers[1].mlp.experts.gate_up_proj.detach()[:, 16:], atol=1e-6)


def test_a_tower_gets_its_part_of_the_adapter(tmp_path):
    oracle = upload_adapter(tmp_path / "own", tmp_path / "base", model=gemma3(), target_modules=["q_proj", "fc1"])
    model = merged_model(tmp_path / "own", tmp_path / "merged", transformers.AutoModelForImageTextToText)
    torch.testing.assert_close(model.state_dict(), oracle.merge_and_unload().state_dict())


def test_another_kind_of_adapter_is_refused_by_name(tmp_path):
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    upload_adapter(tmp_path / "own", tmp_path / "base", config)
    with pytest.raises(ExportError, match="of the kind IA3. Save the result of peft's merge_and_unload"):
        MergedWeights(opened(tmp_path / "own"))


def test_bfloat16_is_rounded_as_torch_rounds_it():
    values = torch.cat([torch.randn(1000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0])])
    assert np.array_equal(from_float32(values.numpy(), "bfloat16"), values.bfloat16().view(torch.uint16).numpy())
