"""The readers of stored formats give the very weights that a file holds, or decline."""

import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from handrail.checkpoint.quantized import UnknownFormatError, find_quantized, is_spare, is_understood
from handrail.core.errors import LoadError
from handrail.repo.stored import Stored, numpy_dtype
from handrail.repo.tensor_files import tensors_in
from tests.support.quantized import FORMATS, WRITERS
from tests.support.uploads import edit_json, small, upload

pytestmark = pytest.mark.once
SHAPE = (224, 160)  # so that blocks run across rows, and the last group is short
NAME = "layer.weight"


def stored(tensors, folder):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return tensors_in(folder / "model.safetensors")


def written(format, shape=SHAPE):
    """Return a format's config, one matrix's tensors, and its weights."""
    config, write = WRITERS[format]
    parts, weights = write(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    return config, {f"layer{suffix}": tensor for suffix, tensor in parts.items()}, weights.numpy()


def assert_holds(matrix, weights):
    """Read in runs that fit no block, on several threads and out of order."""
    weights = weights.reshape(matrix.shape)
    runs = [range(start, min(start + 37, len(weights))) for start in range(0, len(weights), 37)]
    with ThreadPoolExecutor(3) as threads:
        found = np.concatenate(list(threads.map(matrix.dequantize, runs[::-1]))[::-1])
    np.testing.assert_allclose(found, weights, rtol=3e-7)
    codes, scales, zero_points = matrix.read(runs[1])
    assert (codes.dtype, codes.shape) == (np.uint8, (37, matrix.shape[1]))
    assert scales.dtype == numpy_dtype(matrix.coding.scale_dtype)
    assert scales.shape == (37, -(-matrix.shape[1] // matrix.coding.group))
    assert zero_points.dtype == np.uint8 if matrix.coding.has_zero_points else zero_points is None


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_described_from_headers_and_read_exactly(format, tmp_path):
    config, tensors, weights = written(format)
    local, fetched = stored(tensors | {"plain.weight": torch.zeros(SHAPE)}, tmp_path), []

    def fetch(name):
        fetched.append(name)
        return local[name]

    remote = {name: replace(each, offset=None, fetch=partial(fetch, name)) for name, each in local.items()}
    matrix = find_quantized(config, remote, NAME, SHAPE)
    assert (fetched, sorted(matrix.tensors)) == ([], sorted(tensors))
    assert_holds(matrix, weights)
    assert find_quantized(config, remote, "plain.weight", SHAPE) is None


@pytest.mark.parametrize("format", ["fp4", "gptq-desc-act", "fp8"])
def test_tensors_that_a_pickle_left_in_memory(format, tmp_path):
    config, tensors, weights = written(format)
    loaded = {name: replace(each, offset=None, load=each.read) for name, each in stored(tensors, tmp_path).items()}
    assert_holds(find_quantized(config, loaded, NAME, SHAPE), weights)


@pytest.mark.parametrize("format", FORMATS)
def test_a_missing_or_misshapen_tensor_is_declined(format, tmp_path):
    config, tensors, _ = written(format)
    found = stored(tensors, tmp_path)
    for name in found:
        if name.endswith((".weight_shape", ".weight_format")) or ".quant_state." in name:
            continue
        with pytest.raises(UnknownFormatError, match="layer"):
            find_quantized(config, found | {name: replace(found[name], shape=(7, 3))}, NAME, SHAPE)
        if not name.endswith(".g_idx") or config["desc_act"]:
            with pytest.raises(UnknownFormatError, match="layer"):
                find_quantized(config, {each: found[each] for each in found if each != name}, NAME, SHAPE)


@pytest.mark.parametrize("format", ["nf4", "w4a16", "fp8"])
def test_only_the_rows_asked_for_are_read(format, tmp_path, monkeypatch):
    config, tensors, _ = written(format, (1024, 256))
    matrix, sizes, read = find_quantized(config, stored(tensors, tmp_path), NAME, (1024, 256)), [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda self, rows=None: (sizes.append((v := read(self, rows)).nbytes), v)[1])
    matrix.read(range(500, 516))
    assert 0 < max(sizes) <= 16 * 256


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_a_matrix_that_lies_by_input_is_read_once_and_then_dropped(format, tmp_path):
    config, tensors, _ = written(format)
    found, reads = stored(tensors, tmp_path), []

    def load():
        values = found["layer.qweight"].read()
        reads.append(weakref.ref(values))
        return values

    matrix = find_quantized(config, found | {"layer.qweight": replace(found["layer.qweight"], load=load)}, NAME, SHAPE)
    for start in range(0, SHAPE[0], 28):
        matrix.read(range(start, start + 28))
    assert [each() for each in reads] == [None]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(96, 64), (64, 64), (64, 32)])
def test_stacked_fp8_experts_either_way_round(tmp_path, hidden, inner, transposed):
    config, write = WRITERS["fp8"]
    shapes, tensors, weights = {"gate_up_proj": (3, 2 * inner, hidden), "down_proj": (3, hidden, inner)}, {}, {}
    for name, shape in shapes.items():
        parts, weights[name] = write(torch.randn(shape))
        tensors |= {f"experts.{name}{end[len('.weight') :]}": t.mT if transposed else t for end, t in parts.items()}
    found = stored(tensors, tmp_path)
    for name, shape in shapes.items():
        assert_holds(find_quantized(config, found, f"experts.{name}", shape), weights[name].numpy())


def test_mxfp4_experts(tmp_path):
    config, tensors, weights = written("mxfp4", (3, 64, 96))
    matrix = find_quantized(config, stored(tensors, tmp_path), "layer", (3, 96, 64))
    assert (matrix.coding.scale_dtype, sorted(matrix.tensors)) == ("bfloat16", sorted(tensors))
    assert_holds(matrix, weights.transpose(0, 2, 1))


def test_each_layer_is_read_by_the_options_that_it_fits(tmp_path):
    formats = ("w4a16", "w4a16-asymmetric", "w8a16", "fp8-channel", "nvfp4")
    groups = {format: WRITERS[format][0]["config_groups"]["group_0"] for format in formats}
    mixed = WRITERS["w4a16"][0] | {"format": "mixed-precision", "config_groups": groups}
    dynamic = WRITERS["gptq"][0] | {"dynamic": {"+:.*a": {"bits": 8, "group_size": -1}, "-:.*b": {}}}
    for config, format in [*((mixed, format) for format in formats), (dynamic, "gptq"), (dynamic, "gptq-8")]:
        _, tensors, weights = written(format)
        assert_holds(find_quantized(config, stored(tensors, tmp_path), NAME, SHAPE), weights)


def test_groups_that_fit_alike_and_read_differently_are_declined(tmp_path):
    config, tensors, _ = written("w4a16-asymmetric")
    group = config["config_groups"]["group_0"]
    groups = {"a": group, "b": {"weights": group["weights"] | {"group_size": 72}}}
    with pytest.raises(UnknownFormatError, match="several fit"):
        find_quantized(config | {"config_groups": groups}, stored(tensors, tmp_path), NAME, SHAPE)


@pytest.mark.parametrize(
    ("format", "options", "named"),
    [
        ("gptq", {"quant_method": "hqq"}, "hqq"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"bits": 5}, "bits"),
        ("gptq", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "dynamic"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("nf4", {"bnb_4bit_quant_type": "af4"}, "af4"),
        ("fp8", {"expert_dtype": "fp4"}, "expert_dtype"),
        ("fp8", {"weight_block_size": [0, 128]}, "weight_block_size"),
        ("w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("w4a16", {"config_groups": {"W4A16": ["Linear"]}}, "config_groups"),
        ("w4a16", {"config_groups": {"a": {"weights": {"num_bits": 6}}}}, "num_bits"),
        ("w4a16", {"config_groups": {"a": {"weights": {"strategy": "attn_head"}}}}, "attn_head"),
    ],
)
def test_an_unknown_variant_is_declined_by_name(format, options, named):
    config = WRITERS[format][0]
    assert is_understood(config) and not is_understood(config | options)
    with pytest.raises(UnknownFormatError, match=named):
        find_quantized(config | options, {}, NAME, SHAPE)


def _quant_state(tensor, **changes):
    return torch.tensor(list(json.dumps(json.loads(bytes(tensor.tolist())) | changes).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("format", "suffix", "change", "named"),
    [
        ("nf4", ".weight.quant_map", lambda levels: levels.flip(0), "quant_map"),
        ("nf4", ".weight.quant_state.bitsandbytes__nf4", partial(_quant_state, shape=SHAPE[::-1]), "quant_state"),
        ("nf4", ".weight.quant_state.bitsandbytes__nf4", partial(_quant_state, blocksize=128), "quant_state"),
        ("nf4", ".weight.quant_state.bitsandbytes__nf4", lambda state: state[:-5], "quant_state is damaged"),
        ("llm-int8", ".weight_format", lambda order: order + 2, "weight_format"),
        ("gptq", ".g_idx", lambda groups: groups.flip(0), "desc_act"),
        ("gptq-desc-act", ".g_idx", lambda groups: groups.clamp(min=1), "g_idx"),
    ],
)
def test_values_that_contradict_the_headers_fail_the_read(tmp_path, format, suffix, change, named):
    config, tensors, _ = written(format)
    tensors[f"layer{suffix}"] = change(tensors[f"layer{suffix}"])
    matrix = find_quantized(config, stored(tensors, tmp_path), NAME, SHAPE)
    with pytest.raises(LoadError, match=named):
        matrix.read(range(8))


def test_spare_tensors(tmp_path):
    values = {"zero.bias": torch.zeros(4), "set.bias": torch.ones(4), "attn.k_scale": torch.ones(1)}
    found = stored(values | {"act.scales": torch.ones(4)}, tmp_path)
    assert {name for name in found if is_spare(WRITERS["gptq"][0], name, found[name])} == {"zero.bias", "attn.k_scale"}
    assert not any(is_spare({}, name, found[name]) for name in found)


READ_CONFIGS = """
import sys
from handrail.checkpoint.config import read_config
from handrail.repo.locate import find_repo

print(*(read_config(find_repo(each), None, False, []).quantization["quant_method"] for each in sys.argv[1:]))
assert not {"torch", "transformers", "bitsandbytes"} & set(sys.modules)
"""


def test_a_config_is_read_without_torch(tmp_path):
    configs = [WRITERS[format][0] for format in ("gptq", "awq", "w4a16", "fp8", "mxfp4")] + [{"load_in_4bit": True}]
    folders = [tmp_path / str(number) for number in range(len(configs))]
    for config, folder in zip(configs, folders, strict=True):
        upload(small(), folder, tokenizer=False)
        edit_json(folder / "config.json", quantization_config=config)
    done = subprocess.run([sys.executable, "-c", READ_CONFIGS, *folders], capture_output=True, text=True)
    assert done.stdout.split() == ["gptq", "awq", "compressed-tensors", "fp8", "mxfp4", "bitsandbytes"]
    assert done.returncode == 0, done.stderr
