"""The checkpoint's own LoRA on a transformers model, against peft."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

from handrail.checkpoint.versions import BITSANDBYTES_ON_CPU
from handrail.core.errors import LoadError
from handrail.hf.lora import LoraLinear, put_lora
from handrail.service.assembly import plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support import runners
from tests.support.lora import trained
from tests.support.models import logits_of
from tests.support.uploads import IDS, edit_json, edit_tensors, opened, small, upload_adapter

SERVE = """
import json, sys
from handrail import EndpointHandler

found = []
for folder in sys.argv[1:]:
    with EndpointHandler(folder, runner="packed", threads=1, cache_tokens=256) as handler:
        parameters = {"max_new_tokens": 4, "details": True, "decoder_input_details": True}
        found.append(handler({"inputs": "Hello there", "parameters": parameters})[0]["details"])
assert "peft" not in sys.modules
print(json.dumps(found))
"""
KINDS = {
    "lora": {},
    "dora": {"use_dora": True, "target_modules": "all-linear"},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"down_proj": 5}},
    "resized": {"rows": 320, "modules_to_save": ["embed_tokens", "lm_head"]},
}


def loaded(folder):
    checkpoint = opened(folder, runner="packed")
    return load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])


def count_lora_layers(model):
    return sum(isinstance(module, LoraLinear) for module in model.modules())


def test_packed_serves_a_plain_lora_without_importing_peft(tmp_path):
    oracles = [
        upload_adapter(tmp_path / name, tmp_path / f"{name}-base", model=small("qwen2"), **options)
        for name, options in KINDS.items()
    ]
    command = [sys.executable, "-c", SERVE, *(str(tmp_path / name) for name in KINDS)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Stepping down" not in done.stderr
    for oracle, details in zip(oracles, json.loads(done.stdout), strict=True):
        tokens = details["prefill"] + details["tokens"]
        ids = [token["id"] for token in tokens]
        expected = torch.tensor(logits_of(oracle, ids)).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose([token["logprob"] for token in tokens[1:]], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("options", "replaced"),
    [
        ({"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}, 2),
        ({"init_lora_weights": "olora"}, 4),
        ({"lora_bias": True}, 0),
    ],
    ids=["embeddings", "olora", "bias"],
)
def test_peft_loads_the_other_kinds_and_keeps_the_layers_that_are_not_plain(tmp_path, options, replaced):
    oracle = upload_adapter(tmp_path / "adapter", tmp_path / "base", **options)
    model = loaded(tmp_path / "adapter")
    assert isinstance(model, peft.PeftModel) and count_lora_layers(model) == replaced
    np.testing.assert_allclose(logits_of(model, IDS), logits_of(oracle, IDS), atol=2e-4)


def test_all_linear_needs_peft_only_to_judge_a_file_that_lacks_layers(tmp_path):
    upload_adapter(folder := tmp_path / "adapter", tmp_path / "base", target_modules="all-linear")
    edit_json(folder / "adapter_config.json", target_modules="all-linear")
    assert not isinstance(loaded(folder), peft.PeftModel)
    edit_tensors(folder / "adapter_model.safetensors", lambda found: {n: t for n, t in found.items() if "up_" not in n})
    with pytest.raises(LoadError, match=r"lacks tensors.*up_proj"):
        loaded(folder)


@pytest.mark.skipif(not BITSANDBYTES_ON_CPU, reason="needs bitsandbytes on a CPU")
@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_dora_on_bitsandbytes(tmp_path, option):
    pytest.importorskip("bitsandbytes")
    small(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    options = {"quantization_config": transformers.BitsAndBytesConfig(**{option: True}), "device_map": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).requires_grad_(False)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # with that kernel, peft misreads the weights
    oracle, adapter = trained(model, tmp_path / "dora", use_dora=True, target_modules=["down_proj"])
    assert put_lora(model, adapter)
    inputs = torch.randn(3, 128)
    with torch.no_grad():
        found, expected = (each.model.layers[0].mlp.down_proj(inputs) for each in (model, oracle.get_base_model()))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_factors_stay_in_float32_in_a_16_bit_model(tmp_path):
    model = runners.small("qwen2").to(torch.bfloat16).requires_grad_(False)
    oracle, adapter = trained(model, tmp_path / "lora", target_modules=["q_proj"])
    assert put_lora(model, adapter)
    inputs = torch.randn(64, model.config.hidden_size).bfloat16()
    found, expected = (each.model.layers[0].self_attn.q_proj(inputs) for each in (model, oracle.get_base_model()))
    assert found.dtype == torch.bfloat16 and (found == expected).float().mean() > 0.99


def test_a_fault_in_packeds_adapters_fails_the_self_check(tmp_path, monkeypatch, caplog):
    model = runners.small("qwen2").requires_grad_(False)
    oracle, adapter = trained(model, tmp_path / "lora", target_modules=["v_proj", "down_proj"])
    assert put_lora(model, adapter)
    assert runners.runner_for(copy.deepcopy(model), runner="packed").eager.model.adapters.own
    monkeypatch.setattr("handrail.runners.packed.adapters.Adapters.runs", lambda *_: [])
    runner = runners.runner_for(model, runner="packed")
    assert "Stepping down from fused LoRA: " in caplog.text and "its logits differ" in caplog.text
    runners.assert_matches(oracle, runners.serve(runner, [runners.asking(runners.text(5), 3)])[0])


def test_a_compiler_can_trace_a_dora_layer_whole(tmp_path):
    model = runners.small("qwen2").requires_grad_(False)
    assert put_lora(model, trained(model, tmp_path / "dora", use_dora=True, target_modules=["q_proj"])[1])
    layer, inputs = model.model.layers[0].self_attn.q_proj, torch.randn(1, 3, model.config.hidden_size)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(inputs), layer(inputs))
