import logging
from contextlib import closing

import pytest
import torch

from handrail.checkpoint.versions import BITSANDBYTES_ON_CPU
from handrail.core.errors import LoadError
from handrail.engine.engine import Engine
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed import attention, build
from handrail.service.assembly import choose_runner, plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support.models import SMALL
from tests.support.runners import (
    CONTEXT,
    VOCABULARY,
    WINDOW,
    Reply,
    asking,
    assert_matches,
    family,
    runner_for,
    serve,
    settings_with,
    small,
    text,
)
from tests.support.uploads import opened

DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.INFO, "handrail")


def warnings_in(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)


def forget_earlier_chunks(monkeypatch):
    right = attention.attend_chunk
    monkeypatch.setattr(attention, "attend_chunk", lambda q, k, v, *how: right(q, k[-len(q) :], v[-len(q) :], *how))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_attention_model_gets_packed(dtype, caplog):
    assert runner_for(small("llama", initializer_range=0.1).to(dtype)).capabilities.name == "packed"
    assert "Runner packed" in caplog.text


def test_dynamic_rope_is_packed_within_its_trained_length():
    model = small("llama", **DYNAMIC)
    assert_matches(model, serve(runner_for(model, runner="packed"), [asking(text(100)), asking(text(5))])[0])


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("mamba", {}, "recurrent or convolution state"),
        ("lfm2", {"layer_types": ["conv", "conv"]}, "without any attention"),
        ("bloom", {}, "cannot be told its tokens' positions"),
        ("gpt_neox_japanese", {}, "attention interface"),
        ("llama", DYNAMIC | {"max_position_embeddings": 64}, "dynamic RoPE"),
        ("llama", {"sliding_window": WINDOW}, "sliding window"),
        ("llama", {"attention_chunk_size": WINDOW}, "chunked"),
    ],
)
def test_what_packed_declines_goes_to_sequential_unless_packed_is_forced(kind, options, reason, caplog):
    model = small(kind, **options)
    assert runner_for(model, fallback=False).capabilities.name == "sequential"
    assert reason in warnings_in(caplog)
    assert "FALLBACK" not in caplog.text
    with pytest.raises(LoadError, match=f"{reason}.*Set runner to auto"):
        runner_for(model, runner="packed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_attention_fails_the_self_check(dtype, monkeypatch, caplog):
    forget_earlier_chunks(monkeypatch)
    model = small("llama").to(dtype)
    runner = runner_for(model)
    assert runner.capabilities.name == "sequential"
    assert "FALLBACK: the runner is sequential, as packed failed: its logits differ" in warnings_in(caplog)
    with pytest.raises(LoadError, match="fallback is false: its logits differ"):
        runner_for(model, fallback=False)
    if dtype == torch.float32:
        assert_matches(model, serve(runner, [asking(text(9))])[0])


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_window_that_is_off_by_one_fails_the_self_check(name, monkeypatch):
    right = attention.AttentionParams
    monkeypatch.setattr(
        attention, "AttentionParams", lambda scale, window, *rest: right(scale, window and window + 1, *rest)
    )
    with pytest.raises(LoadError, match="its logits differ"):
        runner_for(family(name), runner="packed")


def test_the_tolerance_follows_the_models_own_rounding():
    def tolerance(dtype, spread):
        model = small("llama", initializer_range=spread, num_hidden_layers=4).to(dtype)
        return Reference.of(model, settings_with(), VOCABULARY, CONTEXT).tolerance

    assert tolerance(torch.float16, 0.4) < tolerance(torch.bfloat16, 0.02) < tolerance(torch.bfloat16, 0.4) / 2


def test_an_unforeseen_exception_is_a_step_down(monkeypatch, caplog):
    monkeypatch.setattr(build, "KVCache", lambda *_: {}["surprise"])
    capabilities = runner_for(family("llama")).capabilities
    assert (capabilities.name, capabilities.parts[0].stepped_down) == ("sequential", "packed: KeyError: 'surprise'")
    assert "FALLBACK: the runner is sequential, as packed failed: KeyError" in warnings_in(caplog)
    with pytest.raises(LoadError, match="fallback is false: KeyError"):
        runner_for(family("llama"), fallback=False)


@pytest.mark.skipif(not BITSANDBYTES_ON_CPU, reason="needs transformers 5")
def test_eight_bits_batch_in_silence_and_a_fault_still_fails_the_check(monkeypatch, caplog):
    """On a trained model: a random one has none of the outliers that make LLM.int8 depend on the batch."""
    pytest.importorskip("bitsandbytes")
    checkpoint = opened(SMALL, quantize="int8", dtype="bfloat16", device="cpu", runner="packed", cache_tokens=256)
    model = load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])
    assert choose_runner(checkpoint, model).capabilities.name == "packed"
    assert not [record for record in caplog.records if record.name.startswith("bitsandbytes")]
    forget_earlier_chunks(monkeypatch)
    with pytest.raises(LoadError, match="its logits differ"):
        choose_runner(checkpoint, model)


def test_weights_that_give_nan_are_refused():
    model = small("llama")
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(LoadError, match="not numbers.*dtype"):
        runner_for(model)


@pytest.mark.parametrize("runner", ["auto", "sequential"])
def test_no_room_for_a_cache_is_a_load_error(runner, monkeypatch):
    monkeypatch.setattr("handrail.planning.memory.available_memory", lambda: 10_000)
    with pytest.raises(LoadError, match="KV cache"):
        runner_for(family("llama"), runner=runner, cache_tokens=None)


@pytest.mark.parametrize("runner", ["packed", "sequential"])
def test_the_engines_thread_uses_the_threads_that_were_set(runner):
    model, seen, before = small("llama"), set(), torch.get_num_threads()
    try:
        made = runner_for(model, runner=runner, threads=3)
        torch.set_num_threads(1)
        model.register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
        serve(made, [asking(text(3), 1)])
    finally:
        torch.set_num_threads(before)
    assert seen == {3}


@pytest.mark.parametrize("runner", ["packed", "sequential"])
@pytest.mark.parametrize("lost", [False, True])
def test_a_lost_gpu_stops_the_engine_and_any_other_fault_only_its_request(runner, lost, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    built, require_working = runner_for(family("llama"), runner=runner), hf.require_working
    monkeypatch.setattr(built, "logits", fault)
    monkeypatch.setattr(hf, "require_working", lambda _: require_working([torch.device("cuda", 0)]))
    monkeypatch.setattr(torch.cuda, "synchronize", fault if lost else lambda _: None)
    with closing(Engine(built, settings_with())) as engine:
        reply = Reply(asking(text(5)))
        engine.submit([(reply.request, reply)])
        assert "illegal memory access" in str(reply.wait().ending.error)
        assert engine.healthy != lost
