"""Checkpoints that are stored quantised, on `fused`. The oracle is transformers on the dequantised weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from handrail import LoadError
from handrail.planning.hardware import named_hardware
from handrail.runners.fused.formats import INT4, INT8
from handrail.runners.fused.kernels.matmul import Matmul
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena
from handrail.runners.fused.packer import Packer
from handrail.runners.fused.sources import Sources, format_of
from handrail.runners.fused.support import decline_reason, weight_bytes
from handrail.service.assembly import plan_for
from tests.runners.fused.test_model import IDS, Wide, assert_same_bits_however_cut, fused, work
from tests.support.models import logits_of
from tests.support.packed_weights import unpacked
from tests.support.quantized import FORMATS, WRITERS, _compressed_integers, save_quantized
from tests.support.runners import assert_starts_without_torch
from tests.support.uploads import edit_json, edit_tensors, opened, small, upload_adapter

pytestmark = pytest.mark.once

# The MLP's inputs make an odd number of groups, and more than one piece.
SIZES = {"hidden_size": 256, "intermediate_size": 2688, "initializer_range": 0.05}


def with_adapter(tmp_path, format, skip=(), **options):
    """Save a quantised base with an adapter on every layer, and return peft's model on the dequantised weights."""
    reference = save_quantized(format, small(**SIZES), tmp_path / "base", ("embed_tokens", *skip))
    options = {"r": 3, "lora_alpha": 0.3, "target_modules": "all-linear"} | options
    reference = upload_adapter(tmp_path / "adapter", tmp_path / "plain", model=reference, **options)
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    return reference


@pytest.mark.parametrize("format", FORMATS)
def test_a_stored_format_gives_the_logits_of_its_dequantised_weights(tmp_path, format):
    reference = save_quantized(format, small(**SIZES), tmp_path)
    with fused(tmp_path) as model:
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=2e-4)
    most = 1.8 if format.startswith(("gptq-2", "gptq-3")) else 1.3  # those take 4 bits
    assert weight_bytes(opened(tmp_path), "none") < most * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_on_a_base_with_some_layers_unrounded_equals_peft(tmp_path, use_dora):
    reference = with_adapter(tmp_path, "nf4", skip=("0.self_attn.k_proj", "1.mlp.gate_proj"), use_dora=use_dora)
    with fused(tmp_path / "adapter") as model:
        np.testing.assert_allclose(model.forward([work()])[0], logits_of(reference, IDS), atol=3e-4)


@pytest.mark.parametrize("features", [{"avx512f", "avx2"}, {"avx2"}, set()])
def test_other_widths_of_vector_give_the_same_model(tmp_path, features):
    if features and "avx2" not in Target.host().features:
        pytest.skip("these kernels have instructions of AVX2")
    host, reference = Target.host(), save_quantized("nf4", small(**SIZES), tmp_path)
    target = Wide(host.triple, host.cpu, host.features & {"fma", "f16c"} | features)
    with fused(tmp_path, threads=1, target=target) as model:
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=2e-4)


@pytest.mark.parametrize("group", [32, 128])
def test_symmetric_4_bit_codes_reach_the_integer_kernels_unchanged(tmp_path, monkeypatch, group):
    monkeypatch.setitem(WRITERS, "w4a16", _compressed_integers(4, (1, group)))
    reference = save_quantized("w4a16", small(**SIZES, num_hidden_layers=1), tmp_path)
    checkpoint = opened(tmp_path)
    linear = checkpoint.model_config.layers[0].mlp.down_proj
    whole = Sources(checkpoint, checkpoint.model_config).matrix(linear)
    weight = replace(whole, rows=range(3, 100))  # which fill no whole panel
    with ThreadPoolExecutor(2) as executor:
        [pieces] = Packer(Target.host(), Arena(), executor).pack_pieces([weight], format_of(weight, "int4"), 1408)
    assert [piece.format for piece in pieces] == [INT4, INT4]
    found = np.concatenate([unpacked(piece, 97) for piece in pieces], axis=1)
    np.testing.assert_array_equal(found, reference.get_parameter(linear.weight_name).data[3:100])


@pytest.mark.parametrize(
    ("format", "quantize", "formats"), [("w4a16", "int4", {INT4, INT8}), ("w8a16", "int8", {INT8})]
)
def test_quantize_runs_symmetric_integers_on_the_integer_kernels(tmp_path, format, quantize, formats):
    expected = logits_of(save_quantized(format, small(**SIZES), tmp_path), IDS)
    assert plan_for(opened(tmp_path)).usable[0].quantize == "none"
    option = plan_for(opened(tmp_path, quantize=quantize)).usable[0]
    assert option.fused and f"compressed-tensors in {quantize[-1]}-bit integers" in str(option)
    with fused(tmp_path, option.quantize) as model:
        assert {kernel.format for kernel in model.program.kernels if isinstance(kernel, Matmul)} == formats
        logits = assert_same_bits_however_cut(model)
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize("format", ["nf4", "gptq", "w4a16-asymmetric", "w4a16-actorder"])
def test_quantize_leaves_other_stored_formats_exact(tmp_path, format):
    save_quantized(format, small(hidden_size=128, intermediate_size=128), tmp_path)
    assert plan_for(opened(tmp_path, quantize="int4")).usable[0].quantize == "none"


def test_only_fused_runs_stored_integers_without_their_package(tmp_path):
    save_quantized("w4a16", small(hidden_size=64, intermediate_size=64), tmp_path)
    checkpoint, gpu = opened(tmp_path, quantize="int4"), named_hardware("l4")
    assert plan_for(checkpoint, replace(gpu, gpus=(), packages=frozenset())).usable[0].quantize == "int4"
    assert str(plan_for(checkpoint, gpu).usable[0]).startswith("bfloat16 on GPU 0, compressed-tensors as stored")
    with pytest.raises(LoadError, match="Add the line `compressed-tensors`"):
        plan_for(checkpoint, replace(gpu, packages=frozenset()))


def test_a_tensor_that_is_not_understood_is_named(tmp_path):
    save_quantized("nf4", small(**SIZES), tmp_path)
    name = "model.layers.0.mlp.up_proj.rotation"
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {name: torch.ones(2)})
    assert name in decline_reason(opened(tmp_path))


def test_quantised_embeddings_are_refused_by_name(tmp_path):
    save_quantized("nf4", small(**SIZES), tmp_path, skip=("lm_head",))
    with pytest.raises(LoadError, match=r"embed_tokens.weight.absmax\. Quantise the model again without its embed"):
        opened(tmp_path)


def test_a_qlora_starts_without_torch(tmp_path):
    with_adapter(tmp_path, "nf4")
    assert_starts_without_torch(tmp_path / "adapter")
