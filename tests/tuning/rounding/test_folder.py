"""The folder that calibrated rounding writes. The oracles are transformers, peft and compressed-tensors.

The tests of compressed-tensors run only where it is installed.
"""

import copy
import importlib.util
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from handrail.checkpoint.merge import MergedWeights
from handrail.checkpoint.versions import DTYPE_ARGUMENT, IS_5
from handrail.core.errors import ExportError
from handrail.runners.fused.formats import INT4, INT8
from handrail.runners.fused.sources import Sources, format_of
from handrail.service.assembly import plan_for
from handrail.tuning.rounding import batch, write_rounded
from handrail.tuning.rounding.calibration import Calibration
from tests.runners.fused.test_model import FAMILIES, fused, work
from tests.support.families import save_family
from tests.support.models import logits_of
from tests.support.quantized import save_quantized
from tests.support.uploads import ROWS, edit_json, edit_tensors, opened, small, upload, upload_adapter

SIZES = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}
_RANDOM = np.random.default_rng(0)
# A narrow task: a system prompt, and then a few of the tokens.
*TRAINING, HELD_OUT = ([1, 7, 8, 9, *_RANDOM.integers(20, 36, _RANDOM.integers(20, 40)).tolist()] for _ in range(41))


@pytest.fixture(autouse=True)
def small_batch(monkeypatch):
    monkeypatch.setattr(batch, "TOKENS", 2048)


def rounded(folder, quantize="int4", **settings):
    out = folder.with_name(f"{folder.name}-{quantize}")
    write_rounded(opened(folder, **settings), TRAINING, quantize, out)
    return out


def served(folder, quantize="none"):
    with fused(folder, quantize, threads=1) as model:
        return model.forward([work(ids=HELD_OUT)])[0].copy()


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def dequantized(model, folder):
    """Return a copy of a transformers model with the folder's weights, unpacked by Handrail's reader of the format."""
    weights, model = MergedWeights(opened(folder)), copy.deepcopy(model)
    for linear in opened(folder).model_config.projections:
        values = torch.from_numpy(weights.matrices(linear).copy())
        target = model.get_parameter(linear.weight_name).data
        target[..., linear.outputs.start : linear.outputs.stop, :] = values if target.ndim == 3 else values[0]
    return model


def loaded(kind, folder, **options):
    options |= {"output_loading_info": True, "attn_implementation": "eager", DTYPE_ARGUMENT: torch.float32}
    model, faults = kind.from_pretrained(folder, **options)
    assert not any(faults.values())
    return model


def family_model(family, folder):
    model_type, _, options = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING or ("num_experts_per_tok" in options and not IS_5):
        pytest.skip(f"this transformers cannot calibrate {model_type}")
    sizes = {"moe_intermediate_size": 32} if "moe_intermediate_size" in options else {}
    options = {} if model_type == "phi3" else options  # its RoPE factors are for a smaller head
    return upload(small(model_type, **copy.deepcopy(options) | SIZES | sizes), folder)


@pytest.mark.once
def test_calibration_loses_far_less_than_rounding_at_load_and_the_integer_kernels_keep_that(tmp_path):
    lora = {"target_modules": "all-linear", "lora_alpha": 0.5}
    reference = upload_adapter(tmp_path / "lora", tmp_path / "base", model=small(**SIZES), **lora)
    steps = []
    report = write_rounded(opened(tmp_path / "lora"), TRAINING, "int4", tmp_path / "out", lambda *at: steps.append(at))
    assert steps == [(done, 14) for done in range(15)]
    assert report.rows == len(TRAINING)
    assert not [file for file in (tmp_path / "out").iterdir() if file.name.startswith((".", "adapter"))]
    expected = logits_of(reference, HELD_OUT)
    assert error(served(tmp_path / "out", "int4"), expected) < 0.7 * error(served(tmp_path / "lora", "int4"), expected)


@pytest.mark.parametrize(
    "family", ["granite", "gemma2", "gemma4", "phi3", "olmo3", "lfm2", "qwen3_5", "qwen3_moe", "qwen3_5_moe", "mixtral"]
)
def test_the_two_halves_of_the_batch_are_the_exact_model_and_the_written_one(tmp_path, monkeypatch, family):
    model, passes, run = family_model(family, tmp_path / "model"), [], Calibration.run
    monkeypatch.setattr(Calibration, "run", lambda self, *given: passes.append((given[0], run(self, *given))))
    written = dequantized(model, rounded(tmp_path / "model"))
    [(laid_out, halves)] = passes
    last = laid_out.importance[-1].nonzero()[0][-1]
    slots = np.arange(last + 1) if laid_out.visible is None else laid_out.visible[-1, last].nonzero()[0]
    for half, oracle in zip(halves, (model, written), strict=True):
        expected = oracle.model(input_ids=torch.from_numpy(laid_out.ids[-1:, slots]), use_cache=False)[0][0]
        torch.testing.assert_close(half[-1, slots], expected, atol=1e-3, rtol=0)
    assert not torch.equal(*halves)


@pytest.mark.once
@pytest.mark.parametrize(
    ("family", "quantize"),
    [("llama", "int4"), ("phi3", "int8"), ("qwen3_moe", "int4"), ("qwen3_5_moe", "int4"), ("mixtral", "int4")],
)
def test_compressed_tensors_loads_the_same_model(tmp_path, family, quantize):
    pytest.importorskip("compressed_tensors")
    original = family_model(family, tmp_path / "model")
    out = rounded(tmp_path / "model", quantize)
    model = loaded(transformers.AutoModelForCausalLM, out)
    logits = logits_of(model, HELD_OUT)  # the first pass unpacks the weights
    for name, expected in dequantized(original, out).named_parameters():
        # transformers unpacks experts in the type of their scales.
        expected = expected.bfloat16().float() if ".experts." in name else expected
        assert torch.equal(model.get_parameter(name), expected), name
    if family == "llama":
        np.testing.assert_allclose(served(out), logits, atol=2e-4)


@pytest.mark.once
def test_a_deep_model_runs_its_last_down_projection_in_8_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "TOKENS", 1024)
    original = upload(small(hidden_size=32, intermediate_size=32, num_hidden_layers=9), tmp_path / "model")
    out = rounded(tmp_path / "model")
    checkpoint = opened(out, quantize="int4")
    config, quantize = checkpoint.model_config, plan_for(checkpoint).usable[0].quantize
    formats = {
        each.name: format_of(Sources(checkpoint, config).matrix(each), quantize, each) for each in config.projections
    }
    assert formats.pop("model.layers.8.mlp.down_proj") is formats.pop("lm_head") is INT8
    assert set(formats.values()) == {INT4}
    if importlib.util.find_spec("compressed_tensors"):
        expected = logits_of(dequantized(original, out), HELD_OUT)
        np.testing.assert_array_equal(logits_of(loaded(transformers.AutoModelForCausalLM, out), HELD_OUT), expected)
        unpacking = transformers.CompressedTensorsConfig(dequantize=True)
        unpacked = loaded(transformers.AutoModelForCausalLM, out, quantization_config=unpacking)
        for name, values in dequantized(original, out).named_parameters():  # this way unpacks in bfloat16
            assert torch.equal(unpacked.get_parameter(name).bfloat16(), values.bfloat16()), name


@pytest.mark.once
def test_scales_are_signed_and_fit_float16_and_the_ends_are_not_rounded(tmp_path):
    model = small(**SIZES)
    model.model.layers[0].mlp.up_proj.weight.data[:8] *= torch.logspace(-12, -2, 8)[:, None]
    model.model.layers[1].mlp.up_proj.weight.data.zero_()
    upload(model.bfloat16(), tmp_path / "model")
    tensors = load_file(rounded(tmp_path / "model") / "model.safetensors")
    scales = torch.cat([tensor.flatten() for name, tensor in tensors.items() if name.endswith("weight_scale")])
    assert scales.dtype == torch.bfloat16 and scales.min() < 0 < scales.max() and scales.all()
    assert torch.equal(scales.half().float(), scales.float())
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(tensors[name], model.get_parameter(name))


@pytest.mark.once
def test_a_qlora_is_rounded_from_the_values_that_it_was_trained_on(tmp_path):
    base = save_quantized("nf4", small(**SIZES | {"intermediate_size": 128}), tmp_path / "base")
    reference = upload_adapter(tmp_path / "lora", tmp_path / "plain", model=base, lora_alpha=0.5)
    edit_json(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    merged = reference.merge_and_unload()
    for name, found in dequantized(merged, rounded(tmp_path / "lora", "int8")).named_parameters():
        assert error(found.data, merged.get_parameter(name).data) < 0.03, name


def test_a_vision_tower_has_its_adapter_merged_and_is_not_rounded(tmp_path):
    model = save_family("gemma3", tmp_path / "base")
    lora = {"target_modules": ["q_proj"], "lora_alpha": 0.5}
    merged = upload_adapter(tmp_path / "lora", tmp_path / "base", model=model, **lora).merge_and_unload()
    out = rounded(tmp_path / "lora", "int8", images=False)
    [found] = [t for n, t in load_file(out / "model.safetensors").items() if re.search("vision.*q_proj.weight", n)]
    [expected] = [t for n, t in merged.named_parameters() if re.search("vision.*q_proj.weight", n)]
    torch.testing.assert_close(found, expected.data)
    expected = logits_of(merged, HELD_OUT)
    assert error(logits_of(dequantized(merged, out), HELD_OUT), expected) < 0.03
    if IS_5 and importlib.util.find_spec("compressed_tensors"):
        assert error(logits_of(loaded(transformers.AutoModelForImageTextToText, out), HELD_OUT), expected) < 0.03


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("gpt_neox", SIZES, "this gpt_neox model"),
        ("granitemoe", SIZES, "the experts of granitemoe"),
        ("mixtral", SIZES | {"intermediate_size": 40}, "groups of 32" if IS_5 else "needs transformers 5"),
        ("llama", {"hidden_size": 40}, "groups of 32"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(tmp_path, model_type, options, cause):
    upload(small(model_type, **options), tmp_path / "model")
    with pytest.raises(ExportError, match=cause):
        rounded(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.once
def test_bad_rows_and_weights_are_refused(tmp_path):
    upload(small(**SIZES), tmp_path / "model")
    for rows, cause in (([[]], "no rows"), ([[5, ROWS]], f"token {ROWS}")):
        with pytest.raises(ExportError, match=cause):
            write_rounded(opened(tmp_path / "model"), rows, "int4", tmp_path / "out")
    name = "model.layers.1.mlp.down_proj"
    edit_tensors(
        tmp_path / "model" / "model.safetensors",
        lambda tensors: tensors | {f"{name}.weight": tensors[f"{name}.weight"].fill_diagonal_(torch.nan)},
    )
    with pytest.raises(ExportError, match=f"{name} cannot be rounded"):
        rounded(tmp_path / "model")
