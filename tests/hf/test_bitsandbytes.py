"""bitsandbytes, really run, on the CPU."""

import importlib.util
from contextlib import closing

import numpy as np
import peft
import pytest
import torch
import transformers

from handrail.checkpoint.versions import BITSANDBYTES_ON_CPU
from handrail.core.errors import LoadError
from handrail.planning.memory import estimate_memory
from handrail.service.assembly import load_service
from tests.support.uploads import (
    assert_loads,
    assert_serves,
    edit_json,
    edit_tensors,
    mark_as_8_bit,
    opened,
    refusal,
    served_logprobs,
    small,
    true_logprobs,
    upload,
)

INSTALLED = importlib.util.find_spec("bitsandbytes") is not None
runs_bitsandbytes = pytest.mark.skipif(not (INSTALLED and BITSANDBYTES_ON_CPU), reason="needs bitsandbytes on a CPU")
FORMATS = {
    "int8": {"load_in_8bit": True},
    "int4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}


def quantised(folder, kind, **options):
    """Saves a full model in `folder`, and loads it as transformers quantises it."""
    upload(small(hidden_size=64, intermediate_size=128, initializer_range=0.1), folder)
    config = transformers.BitsAndBytesConfig(**FORMATS[kind], **options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


@runs_bitsandbytes
@pytest.mark.parametrize("kind", FORMATS)
def test_quantising_at_load(tmp_path, kind):
    oracle = true_logprobs(quantised(tmp_path, kind))
    full = true_logprobs(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    with closing(load_service(str(tmp_path), {"quantize": kind, "runner": "sequential"})) as service:
        np.testing.assert_allclose(served_logprobs(service), oracle, atol=1e-4)
    assert np.abs(oracle - full).max() > 1e-3


@runs_bitsandbytes
def test_blocks_that_run_across_rows_are_read_rightly(tmp_path):
    upload(small(hidden_size=96, intermediate_size=160, initializer_range=0.1), tmp_path / "full")
    config = transformers.BitsAndBytesConfig(**FORMATS["int4"])
    options = {"quantization_config": config, "dtype": torch.float32, "device_map": "cpu"}
    upload(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "full", **options), tmp_path / "stored")
    found = []
    for runner in ("fused", "sequential"):
        with closing(load_service(str(tmp_path / "stored"), {"runner": runner})) as service:
            found.append(served_logprobs(service))
    np.testing.assert_allclose(*found, atol=2e-4)


@runs_bitsandbytes
@pytest.mark.parametrize("kind", FORMATS)
def test_a_stored_format_is_kept(tmp_path, kind):
    stored = tmp_path / "stored"
    model = upload(quantised(tmp_path / "full", kind), stored)
    assert assert_serves(stored, model, runner="sequential")["stored_format"] == "bitsandbytes"

    edit_tensors(stored / "model.safetensors", lambda found: {n: t for n, t in found.items() if "1.mlp.up" not in n})
    assert "calls for: model.layers.1.mlp.up_proj.weight" in refusal(stored)
    edit_json(stored / "config.json", drop=["quantization_config"])
    assert "no quantization_config" in refusal(stored)


@runs_bitsandbytes
def test_an_adapter_on_a_4_bit_base(tmp_path):
    base = upload(quantised(tmp_path / "full", "int4"), tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_loads(tmp_path / "adapter", model, base_model=str(tmp_path / "base"))


@pytest.mark.skipif(INSTALLED, reason="needs bitsandbytes to be absent")
def test_a_stored_format_without_its_package(repo):
    mark_as_8_bit(repo)
    with pytest.raises(LoadError, match="line `bitsandbytes` to requirements.txt"):
        load_service(str(repo), {"runner": "packed"})


@runs_bitsandbytes
@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("mixtral", {"num_local_experts": 3})])
def test_the_plan_counts_as_quantised_what_bitsandbytes_quantises(tmp_path, family, options):
    upload(small(family, **options), tmp_path)
    config = transformers.BitsAndBytesConfig(**FORMATS["int8"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    packed = sum(weight.numel() for weight in model.parameters() if weight.dtype == torch.int8)
    assert estimate_memory(opened(tmp_path), {}, None).linear_values == packed > 0


@runs_bitsandbytes
def test_4_bit_weights_stored_in_16_bit_words(tmp_path):
    model = quantised(tmp_path / "full", "int4", bnb_4bit_quant_storage=torch.bfloat16)
    assert_loads(tmp_path / "stored", upload(model, tmp_path / "stored"))
