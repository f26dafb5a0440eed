import logging
import weakref
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers

from handrail.checkpoint import versions
from handrail.core.errors import LoadError
from handrail.engine.cache_manager import CacheManager
from handrail.planning.cache_layout import CacheSize
from handrail.planning.devices import Gpu
from handrail.planning.hardware import Hardware, named_hardware
from handrail.runners.packed import build
from handrail.runners.sequential.runner import SequentialRunner
from handrail.service import assembly, torch_runners
from tests.support.missing_packages import needs
from tests.support.uploads import assert_serves, edit_json, opened, small, upload

SEQUENTIAL = {"runner": "sequential"}


@pytest.fixture(scope="module")
def uploaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assembly")
    return str(folder), upload(small(), folder)


def run_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def intercept(monkeypatch, before):
    """Calls `before(option)` ahead of each real load. Returns the options tried."""
    tried, load = [], torch_runners.load_transformers_model

    def load_transformers_model(checkpoint, option):
        tried.append(option)
        before(option)
        return load(checkpoint, option)

    monkeypatch.setattr(torch_runners, "load_transformers_model", load_transformers_model)
    return tried


def test_a_llama_on_a_cpu_runs_fused(uploaded):
    assert assert_serves(*uploaded, device="cpu")["runner"] == "fused"


def test_a_forced_runner_that_declines_says_why(tmp_path):
    upload(small(), tmp_path)
    edit_json(tmp_path / "config.json", hidden_act="gelu")
    with pytest.raises(LoadError, match="fused declines this model.*gelu"):
        assembly.load_service(str(tmp_path), {"runner": "fused"})


@pytest.mark.parametrize(("fallback", "rounded"), [(None, ["int8"]), (True, ["int8", "int4"])])
def test_out_of_memory_frees_everything_and_steps_down_loudly(uploaded, monkeypatch, caplog, fallback, rounded):
    held = []

    def before(option):
        assert all(tensor() is None for tensor in held)
        if option.device == "cuda":
            cycle = [torch.ones(9)]
            cycle.append(cycle)
            held.append(weakref.ref(cycle[0]))
            run_out_of_memory()

    monkeypatch.setattr(assembly, "this_machine", lambda **_: named_hardware("t4"))
    tried = intercept(monkeypatch, before)
    monkeypatch.setattr(logging.getLogger("handrail"), "propagate", True)
    plan = assert_serves(*uploaded, **SEQUENTIAL, fallback=fallback)
    steps = [("cuda", "none"), *(("cuda", each) for each in rounded), ("cpu", "none")]
    assert [(option.device, option.quantize) for option in tried] == steps
    assert len(plan["passed_over"]) == 3
    assert ("Set fallback = true" in plan["passed_over"][2]) == (fallback is None)
    assert any(r.levelno == logging.WARNING and "runs on the CPU" in r.getMessage() for r in caplog.records)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "jetmoe"])
def test_a_mixture_is_rounded_with_its_experts_or_not_at_all(family, tmp_path):
    upload(small(family, num_experts=4, num_local_experts=4, num_experts_per_tok=2), tmp_path)
    ladder = assembly.plan_for(opened(tmp_path, fallback=True), named_hardware("t4")).options
    if family == "qwen3_moe" or (family == "granitemoe" and versions.IS_5):
        checkpoint = opened(tmp_path, quantize="int8")
        option = assembly.plan_for(checkpoint, named_hardware("t4")).usable[0]
        assert option.weight_bytes < 0.65 * ladder[0].weight_bytes
        return
    assert {option.quantize for option in ladder if not option.fused} == {"none"}
    for name, value in (("quantize", "int4"), ("quantize", "int8"), ("draft_model", "self")):
        with pytest.raises(LoadError, match=f"{name} is .*its experts, which hold most of its weights, cannot be"):
            assembly.load_service(str(tmp_path), {name: value, "runner": "packed"})
    with pytest.raises(LoadError, match="quantize cannot help"):
        assembly.plan_for(opened(tmp_path, runner="packed"), Hardware(1000, (), frozenset()))


def test_running_out_in_the_warm_up_steps_down_unless_forbidden(uploaded, monkeypatch):
    tried, run = intercept(monkeypatch, lambda option: None), SequentialRunner.run
    monkeypatch.setattr(
        SequentialRunner, "run", lambda *given: run_out_of_memory() if tried[-1].dtype == "float32" else run(*given)
    )
    with closing(assembly.load_service(uploaded[0], SEQUENTIAL | {"device": "cpu"})) as service:
        assert service.info.plan["dtype"] == "bfloat16"
    with pytest.raises(LoadError, match="Memory ran out(?s:.*)fallback is false"):
        assembly.load_service(uploaded[0], SEQUENTIAL | {"device": "cpu", "fallback": False})


def test_running_out_while_packed_is_built_takes_the_next_option_not_sequential(tmp_path, monkeypatch):
    upload(small(hidden_act="gelu"), tmp_path)  # which fused declines
    tried, cache = intercept(monkeypatch, lambda option: None), build.KVCache
    monkeypatch.setattr(
        build, "KVCache", lambda *given: run_out_of_memory() if tried[-1].dtype == "float32" else cache(*given)
    )
    with closing(assembly.load_service(str(tmp_path), {"device": "cpu"})) as service:
        assert (service.info.plan["runner"], service.info.plan["dtype"]) == ("packed", "bfloat16")
    with pytest.raises(LoadError, match="Memory ran out(?s:.*)fallback is false"):
        assembly.load_service(str(tmp_path), {"device": "cpu", "fallback": False})


def test_a_fault_that_no_option_cures_stops_at_once(uploaded, monkeypatch):
    tried = intercept(monkeypatch, lambda option: torch.ones(2) @ torch.ones(3))
    with pytest.raises(LoadError, match="failed to load as .* RuntimeError"):
        assembly.load_service(uploaded[0], SEQUENTIAL)
    assert len(tried) == 1


def test_a_flash_attention_fault_costs_only_flash_attention(uploaded, monkeypatch):
    def before(option):
        raise ImportError("flash_attn_2_cuda: undefined symbol") if "flash" in option.attention else MemoryError

    hardware = Hardware(0, (Gpu("L4", 10**10, (8, 9)),), frozenset({"flash_attn"}))
    monkeypatch.setattr(assembly, "this_machine", lambda **_: hardware)
    tried = intercept(monkeypatch, before)
    with pytest.raises(LoadError):
        assembly.load_service(uploaded[0], {})
    assert [(option.dtype, option.quantize, option.attention) for option in tried] == [
        ("bfloat16", "none", "flash_attention_2"),
        ("bfloat16", "none", "sdpa"),
        ("bfloat16", "int8", "sdpa"),
    ]


def overflowing_on_gpus(monkeypatch, hardware):
    """Each GPU option is loaded on the CPU, and in float16 its activations overflow. Returns the options tried."""
    tried, load = [], torch_runners.load_transformers_model

    def load_transformers_model(checkpoint, option):
        tried.append((option.dtype, option.quantize))
        model = load(checkpoint, replace(option, device="cpu", gpus=(), quantize="none", weight_only_int8=False))
        model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows * 1e4 * 1e4)
        return model

    monkeypatch.setattr(assembly, "this_machine", lambda **_: hardware)
    monkeypatch.setattr(torch_runners, "load_transformers_model", load_transformers_model)
    return tried


def test_a_model_that_overflows_float16_is_loaded_again_in_float32(uploaded, monkeypatch):
    tried = overflowing_on_gpus(monkeypatch, named_hardware("t4"))
    with closing(assembly.load_service(uploaded[0], SEQUENTIAL | {"fallback": False})) as service:
        assert tried == [("float16", "none"), ("float32", "none")]
        assert "not numbers" in service.info.plan["passed_over"][0]
    with pytest.raises(LoadError, match="not numbers in torch.float16. Set dtype"):
        assembly.load_service(uploaded[0], SEQUENTIAL | {"dtype": "float16"})
    assert tried[2:] == [("float16", "none")]


def test_float32_after_an_overflow_takes_lighter_weights_if_it_must_and_may(uploaded, monkeypatch):
    t4, settings = named_hardware("t4"), SEQUENTIAL | {"device": "cuda"}
    wide = assembly.plan_for(opened(uploaded[0], **settings, dtype="float32"), t4).options[0]
    free = wide.need_bytes - wide.room_bytes // 25 + (512 << 20) - 1
    tried = overflowing_on_gpus(monkeypatch, replace(t4, gpus=(replace(t4.gpus[0], free=free),)))
    assembly.load_service(uploaded[0], settings).close()
    assert tried == [("float16", "none"), ("float32", "int8")]
    with pytest.raises(LoadError, match="not numbers in float16(?s:.*)float32 on GPU 0, 8-bit.*fallback is false"):
        assembly.load_service(uploaded[0], settings | {"fallback": False})


def test_the_log_has_the_cap_on_requests_and_warns_if_recurrent_states_set_it(uploaded, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "handrail")
    assembly.load_service(uploaded[0], {"runner": "packed", "cache_tokens": 512, "max_batch_size": 8}).close()
    assert "holds 512 tokens, and up to 8 requests" in caplog.text and "Only" not in caplog.text
    monkeypatch.setattr(build, "size_that_fits", lambda *_: CacheSize(32, 0, 8))
    with closing(assembly.load_service(uploaded[0], {"runner": "packed"})) as service:
        assert CacheManager(service.engine.capabilities, service.settings).max_sequences == 3
    assert "Only 3 requests run at once, where max_batch_size is 64" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("quantize", "tolerance"), [("none", 0.2), ("int8", 0.5), pytest.param("int4", 2.0, marks=needs("bitsandbytes"))]
)
def test_the_gpu_options(uploaded, quantize, tolerance):
    assert assert_serves(*uploaded, tolerance, quantize=quantize)["device"] == "cuda"


def test_no_load_fetches_kernels_from_the_hub(uploaded, monkeypatch):
    asked, load = [], transformers.LlamaForCausalLM.from_pretrained

    def from_pretrained(*args, **options):
        asked.append(options.get("use_kernels"))
        return load(*args, **options)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", from_pretrained)
    assert_serves(*uploaded, **SEQUENTIAL)
    assert set(asked) == {False if versions.IS_5 else None}


def test_a_context_that_the_cache_cuts_is_announced(uploaded, caplog):
    assembly.load_service(uploaded[0], SEQUENTIAL).close()
    assert "context is cut" not in caplog.text
    assembly.load_service(uploaded[0], SEQUENTIAL | {"cache_tokens": 32}).close()
    assert "to the 32 that the KV cache holds. For more, raise cache_tokens" in caplog.text
