"""Each format's own package reads what `tests.support.quantized` writes, and so makes the reference of `--verify`.

The tests of compressed-tensors and gptqmodel run only where those are installed.
"""

import importlib.util

import pytest
import torch
import transformers
from safetensors.torch import load_file

from handrail.check.verify import dequantized
from handrail.core.errors import LoadError
from tests.support.quantized import FORMATS, WRITERS, save_quantized
from tests.support.uploads import small

pytestmark = pytest.mark.once
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


# compressed-tensors has dropped actorder.
@pytest.mark.parametrize("format", [*(format for format in FORMATS if format != "w4a16-actorder"), "mxfp4"])
def test_the_formats_own_package_finds_the_same_weights(format, tmp_path, monkeypatch):
    config = WRITERS[format][0]
    try:
        dequantized.require_package(config)
    except LoadError as error:
        pytest.skip(str(error))
    experts = {"head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    model = small("gpt_oss", **SIZES, **experts) if format == "mxfp4" else small(**SIZES)
    expected, folder = save_quantized(format, model, tmp_path / "stored"), tmp_path / "stored"
    if dequantized.needs_copy(config):
        monkeypatch.setattr(dequantized, "_SHARD_BYTES", 100_000)
        tensors, folder = load_file(folder / "model.safetensors"), tmp_path / "plain"
        model.config.save_pretrained(folder)
        dequantized.write_dequantized(tensors, config, torch.float32, folder)
    options = dequantized.dequantizing_options(config)
    found = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    torch.testing.assert_close(found.float().state_dict(), expected.state_dict(), rtol=3e-7, atol=0)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match="Not verified.*`pip install gptqmodel`"):
        dequantized.require_package(WRITERS["awq"][0])
