from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources
from handrail.deploy.settings_file import presets
from handrail.planning.cache_layout import CacheLayout
from handrail.planning.hardware import GB, PACKAGES, named_hardware, this_machine
from handrail.planning.memory import MemoryEstimate, estimate_memory
from handrail.planning.plan import make_plan
from tests.support.uploads import edit_json, edit_tensors, opened

pytestmark = pytest.mark.once


def shaped(total, vocabulary, hidden, kv_values, context):
    other = 2 * vocabulary * hidden
    fused = {"none": 2 * total, "int8": total + total // 16, "int4": total * 5 // 8}
    caches = {name: CacheLayout(kv_values * width) for name, width in zip(fused, (4, 2, 1), strict=True)}
    return MemoryEstimate(total - other, other, CacheLayout(kv_values), context, fused_bytes=fused, fused_caches=caches)


LLAMA = shaped(8_030_261_248, 128_256, 4096, 2 * 32 * 8 * 128, 131_072)
QWEN = shaped(7_615_616_512, 152_064, 3584, 2 * 28 * 4 * 128, 32_768)
MISTRAL = shaped(7_241_732_096, 32_000, 4096, 2 * 32 * 8 * 128, 32_768)
LLAMA_70B = shaped(70_553_706_496, 128_256, 8192, 2 * 80 * 8 * 128, 131_072)
STORED_NF4 = MemoryEstimate(
    0, 1_050_939_392, CacheLayout(65_536), 8192, 3_600_000_000, "bfloat16", "bitsandbytes", 4, fused_declines="packed"
)
NOT_FUSED = replace(MISTRAL, fused_bytes={}, fused_declines="it has no kernels for it")


def machine(name, add=(), remove=(), **changes):
    hardware = named_hardware(name)
    return replace(hardware, packages=hardware.packages - set(remove) | set(add), **changes)


def plan(needs, hardware, **settings):
    return make_plan(needs, machine(hardware) if isinstance(hardware, str) else hardware, Settings(**settings))


@pytest.mark.parametrize("needs", [LLAMA, QWEN, MISTRAL], ids=["llama", "qwen", "mistral"])
@pytest.mark.parametrize(
    ("hardware", "best", "announced"),
    [
        ("t4", "float16 on GPU 0, 8-bit weights, sdpa", True),
        ("t4x4", "float16 on 4 GPUs, sdpa", False),
        ("l4", "bfloat16 on GPU 0, sdpa", False),
        ("a10g", "bfloat16 on GPU 0, sdpa", False),
        ("a100x2", "bfloat16 on GPU 0, sdpa", False),
        (machine("a100", add=["flash_attn"]), "bfloat16 on GPU 0, flash_attention_2", False),
        (machine("t4x2", add=["flash_attn"]), "float16 on 2 GPUs, sdpa", False),
        (machine("t4", remove=["bitsandbytes"]), "float16 on GPU 0, 8-bit weights, sdpa", True),
        (machine("t4", remove=["triton"]), "float16 on GPU 0, 8-bit weights, sdpa", True),
        (machine("t4", remove=["triton", "bitsandbytes"]), "float16 on GPU 0, 8-bit weights, sdpa", True),
        ("cpu-32gb", "float32 on the CPU, fused kernels", False),
        ("cpu-12gb", "float32 on the CPU, 8-bit weights, fused kernels", True),
    ],
)
def test_real_models_on_real_hardware(needs, hardware, best, announced):
    option = plan(needs, hardware).usable[0]
    assert (str(option), bool(option.costs)) == (best, announced)


@pytest.mark.parametrize(
    ("needs", "hardware", "settings", "best"),
    [
        (LLAMA_70B, "a100", {}, "bfloat16 on GPU 0, 8-bit weights, sdpa"),
        (LLAMA_70B, "l40s", {"fallback": True}, "bfloat16 on GPU 0, bitsandbytes NF4, sdpa"),
        (LLAMA, machine("t4", remove=["triton"]), {"fallback": True}, "float16 on GPU 0, bitsandbytes NF4, sdpa"),
        (LLAMA, "cpu-8gb", {"fallback": True}, "float32 on the CPU, 4-bit weights, fused kernels"),
        (LLAMA, "cpu-8gb", {"quantize": "int4"}, "float32 on the CPU, 4-bit weights, fused kernels"),
        (LLAMA_70B, "a100x2", {}, "bfloat16 on 2 GPUs, sdpa"),
        (LLAMA, "t4", {"quantize": "int4", "fallback": False}, "float16 on GPU 0, bitsandbytes NF4, sdpa"),
        (LLAMA, "l4", {"cache_tokens": 65_536}, "bfloat16 on GPU 0, 8-bit weights, sdpa"),
        (LLAMA, "l4", {"device": "cpu", "fallback": False}, "float32 on the CPU, fused kernels"),
        (LLAMA, "l4", {"runner": "fused", "fallback": False}, "float32 on the CPU, fused kernels"),
        (LLAMA, "l4", {"device": "cpu", "dtype": "bfloat16"}, "bfloat16 on the CPU, sdpa"),
        (LLAMA, machine("a100", add=["flash_attn"]), {"dtype": "float32"}, "float32 on GPU 0, sdpa"),
        (LLAMA, machine("cpu", mps_memory=24 * GB), {"device": "mps"}, "bfloat16 on the Apple GPU, sdpa"),
        (replace(LLAMA, stored_dtype="float16"), "a100", {}, "float16 on GPU 0, sdpa"),
        (replace(MISTRAL, fits_float16=False, attention=("eager",)), "t4x4", {}, "float32 on 4 GPUs, eager"),
        (NOT_FUSED, "cpu-32gb", {}, "float32 on the CPU, sdpa"),
        (NOT_FUSED, "cpu-24gb", {}, "bfloat16 on the CPU, sdpa"),
        (STORED_NF4, "t4", {"quantize": "int4"}, "float16 on GPU 0, bitsandbytes as stored, sdpa"),
    ],
)
def test_settings_and_formats(needs, hardware, settings, best):
    assert str(plan(needs, hardware, **settings).usable[0]) == best


def test_the_roomiest_gpu_is_taken_and_a_full_one_left_out():
    card = named_hardware("l4").gpus[0]
    hardware = machine("l4", gpus=(replace(card, free=0), replace(card, free=9 * GB), card))
    assert [option.gpus for option in plan(LLAMA, hardware).usable[:2]] == [(2,), (1, 2)]


@pytest.mark.parametrize(("capability", "quantize"), [((7, 0), "int8"), ((6, 1), "int4"), ((5, 2), "int8")])
def test_an_old_gpu_takes_the_fastest_format_that_it_has(capability, quantize):
    hardware = machine("t4", gpus=(replace(named_hardware("t4").gpus[0], capability=capability),))
    assert plan(LLAMA, hardware, fallback=True).usable[0].quantize == quantize


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}])
@pytest.mark.parametrize("needs", [LLAMA, replace(STORED_NF4, stored_bits=8)])
def test_no_gpu_runs_llm_int8(needs, settings):
    options = [option for option in plan(needs, "t4x2", **settings).options if option.gpus]
    in_8_bits = [option for option in options if option.quantize == "int8" or option.stored_format]
    assert in_8_bits and all(option.weight_only_int8 for option in in_8_bits)
    assert all(option.needs_bitsandbytes == bool(needs.stored_format) for option in in_8_bits)


def test_an_adapter_that_rewrites_its_base_takes_4_bits_before_llm_int8():
    needs = replace(LLAMA, rewrites_base=True)
    assert plan(needs, "t4", fallback=True).usable[0].quantize == "int4"
    asked = plan(needs, "t4", quantize="int8").usable[0]
    assert (asked.needs_bitsandbytes, asked.graphs) == (True, False)


def test_graphs_need_one_gpu_and_packed():
    cases = [("t4", {}), ("t4x2", {}), ("t4", {"runner": "sequential"}), ("cpu-32gb", {})]
    assert [plan(LLAMA, name, **settings).usable[0].graphs for name, settings in cases] == [True, False, False, False]


@pytest.mark.parametrize(
    ("needs", "hardware", "settings", "cause"),
    [
        (LLAMA, "t4", {"fallback": False}, r"needs 17\.\d GB of 15\.5 GB free(?s:.*)fallback is false"),
        (LLAMA_70B, "cpu", {}, r"needs 14\d\.\d GB of 15\.0 GB free"),
        (LLAMA, machine("t4", remove=["bitsandbytes"]), {"quantize": "int4", "device": "cuda"}, "line `bitsandbytes`"),
        (STORED_NF4, machine("t4", remove=["bitsandbytes"]), {}, "line `bitsandbytes` to requirements.txt"),
        (STORED_NF4, machine("cpu", bitsandbytes_on_cpu=False), {}, "needs transformers 5"),
        (replace(STORED_NF4, stored_format="gptq"), machine("t4", remove=["optimum"]), {}, "line `optimum`"),
        (STORED_NF4, "t4", {"quantize": "int8"}, "keeps its format"),
        (LLAMA, "cpu", {"device": "cuda"}, "finds no such GPU"),
        (LLAMA, "l4", {"runner": "fused", "device": "cuda"}, "float32 on the CPU"),
        (NOT_FUSED, "cpu", {"runner": "fused"}, "no kernels for it"),
    ],
)
def test_refusals(needs, hardware, settings, cause):
    with pytest.raises(LoadError, match=cause):
        plan(needs, hardware, **settings)


@pytest.mark.parametrize(("needs", "hardware"), [(LLAMA, "cpu-8gb"), (NOT_FUSED, "cpu-6gb"), (LLAMA_70B, "l40s")])
def test_unasked_rounding_stops_at_8_bits(needs, hardware):
    with pytest.raises(LoadError, match="would fit, but it rounds the weights to 4 bits.*Set fallback = true"):
        plan(needs, hardware, device="cuda" if hardware == "l40s" else "cpu")


@pytest.mark.parametrize("released", [False, True])
def test_the_preset_json_extractor_keeps_the_whole_ladder(released):
    stored = Path(__file__).parents[1] / "released/0.1.0/bundles/json_extractor/handrail.toml"
    settings = SettingsSources.empty().with_file(stored if released else presets()["json_extractor"]).resolve()
    assert make_plan(LLAMA, machine("cpu-8gb"), settings).usable[0].quantize == "int4"


def test_a_4_bit_draft_needs_no_fallback_as_it_changes_no_answer():
    assert plan(LLAMA, "cpu-32gb", draft_model="self").usable[0].draft.quantize == "int4"


def test_experts_that_torch_cannot_round_rule_out_only_its_options():
    needs = replace(LLAMA, unrounded_experts=True)
    assert str(plan(needs, "cpu-12gb").usable[0]) == "float32 on the CPU, 8-bit weights, fused kernels"
    assert plan(needs, "cpu-32gb", draft_model="self").usable[0].draft.fused
    assert {option.quantize for option in plan(needs, "t4").options if option.gpus} == {"none"}
    on_gpu, on_cpu = plan(needs, "l4", quantize="int8").options
    assert "cannot be rounded" in on_gpu.obstacle and on_cpu.fused and not on_cpu.obstacle
    drafted, plain, *_ = plan(needs, "a100", draft_model="self").options
    assert "cannot be rounded" in drafted.obstacle and plain.costs == ("leaves out draft_model",)
    for torch_only in ({"device": "cuda"}, {"runner": "packed"}, {"dtype": "bfloat16"}):
        for name, value in (("quantize", "int8"), ("draft_model", "self")):
            with pytest.raises(LoadError, match=f"{name} is .*cannot be rounded"):
                plan(needs, "l4", **torch_only, **{name: value})
    with pytest.raises(LoadError, match="loosen device, dtype, quantize"):
        plan(needs, "cpu-2gb")


@pytest.mark.parametrize("stored_format", PACKAGES)
def test_fused_needs_no_package_for_a_stored_format(stored_format):
    needs = replace(STORED_NF4, stored_format=stored_format, fused_bytes={"none": 5 * GB}, fused_declines=None)
    needs = replace(needs, fused_caches=MISTRAL.fused_caches)
    cpu, gpu = (replace(machine(name), packages=frozenset(), bitsandbytes_on_cpu=False) for name in ("cpu", "t4"))
    for found in (plan(needs, cpu), plan(needs, gpu, device="cpu"), plan(needs, gpu, runner="fused")):
        assert found.usable[0].fused and not found.usable[0].needs_bitsandbytes and not found.notes
    for hardware, settings in ((gpu, {}), (cpu, {"runner": "packed"}), (cpu, {"dtype": "bfloat16"})):
        with pytest.raises(LoadError, match="to requirements.txt"):
            plan(needs, hardware, **settings)
    draft = plan(replace(LLAMA, draft=needs), replace(cpu, host_memory=32 * GB), draft_model="small").usable[0].draft
    assert (draft.fused, draft.quantize) == (True, "none")


def test_missing_flash_attention_is_explained():
    assert "compute capability 8.0" in plan(LLAMA, "t4").notes[0]
    assert "flash-attn is not installed" in plan(LLAMA, "l4").notes[0]


@given(
    frees=st.lists(st.integers(0, 40 * GB), max_size=3),
    host=st.integers(0, 40 * GB),
    needs=st.sampled_from([LLAMA, NOT_FUSED]),
)
def test_without_fallback_nothing_is_lost_and_every_rung_fits(frees, host, needs):
    card = named_hardware("l4").gpus[0]
    hardware = machine("l4", gpus=tuple(replace(card, free=free) for free in frees), host_memory=host)
    try:
        options = plan(needs, hardware, fallback=False).usable
    except LoadError:
        assert max(frees, default=host) < 31 * GB
        return
    for option in options:
        assert (option.quantize, option.device, option.dtype) == (
            ("none", "cuda", "bfloat16") if frees else ("none", "cpu", "float32")
        )
        assert option.weight_bytes < (sum(frees[index] for index in option.gpus) if frees else host)


def test_needs_are_counted_from_headers(repo, model):
    needs = estimate_memory(opened(repo), {}, None)
    assert needs.linear_values == sum(p.numel() for name, p in model.named_parameters() if "_proj" in name)
    assert needs.linear_values + needs.other_values == model.num_parameters()
    assert (needs.cache, needs.stored_dtype) == (CacheLayout(2 * 2 * 2 * 8), "float32")


def test_compressed_tensors_are_counted_as_unpacked(repo):
    def pack(tensors):
        rows, columns = tensors.pop("model.layers.0.mlp.up_proj.weight").shape
        return tensors | {"model.layers.0.mlp.up_proj.weight_packed": torch.zeros(rows, columns // 8).int()}

    unquantised = plan(estimate_memory(opened(repo), {}, None), "t4").usable[0]
    edit_tensors(repo / "model.safetensors", pack)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4}}}
    edit_json(repo / "config.json", quantization_config={"quant_method": "compressed-tensors", "config_groups": groups})
    found = plan(estimate_memory(opened(repo), {}, None), "t4", quantize="int4")
    assert found.usable[0].weight_bytes == unquantised.weight_bytes
    assert "save no memory" in found.notes[-1]


@pytest.mark.parametrize(("visible", "broken"), [(None, True), ("0", True), ("", False), ("-1", False)])
def test_a_card_that_torch_cannot_use_is_a_fallback(tmp_path, monkeypatch, visible, broken):
    monkeypatch.setattr("handrail.planning.hardware._DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("os.environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    (tmp_path / "nvidiactl").touch()
    assert not this_machine().cuda_is_broken
    (tmp_path / "nvidia0").touch()
    hardware = replace(this_machine(), host_memory=32 * GB)
    assert bool(plan(LLAMA, hardware).usable[0].costs) == broken
    assert not plan(LLAMA, hardware, device="cpu").usable[0].costs
    if broken:
        with pytest.raises(LoadError, match="fallback is false.*update the driver"):
            plan(LLAMA, hardware, fallback=False)
