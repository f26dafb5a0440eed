"""On a GPU, with random weights. These fail if the runner steps down where it should not have to."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from handrail.core.errors import EngineError
from handrail.runners.gpu.reference import plain_logits
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams
from handrail.runners.packed.self_check import check_kernel
from tests.support.missing_packages import needs
from tests.support.runners import FAMILIES, asking, assert_matches, family, longrope, runner_for, serve, small, text

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

DEVICE = torch.device("cuda", 0)
EXPERTS = ("mixtral", "gpt_oss")  # routing reads counts back from the device, so these may run eagerly


def traffic():
    mixed = [asking(text(n, n), 4 + n % 9, decoder_input_details=n == 70) for n in (1, 7, 16, 21, 33, 70)]
    return mixed, [asking(text(70, 70)[:37] + text(5))], [asking(text(4) * 7, 40)]


def on_gpu(model):
    return copy.deepcopy(model).to(DEVICE)


def assert_near(model, replies, tolerance):
    """For types whose rounding can change the greedy token: the transformers model scores the same tokens alike."""
    for reply in replies:
        assert reply.ending.error is None
        ids = [token.id for token in reply.tokens]
        logprobs = plain_logits(model, (*reply.request.prompt_token_ids, *ids[:-1]))[-len(ids) :].log_softmax(-1)
        errors = logprobs[range(len(ids)), ids] - torch.tensor([token.logprob for token in reply.tokens])
        assert errors.abs().mean() < tolerance * logprobs.std(-1).mean()


@needs("triton")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers_on_the_cpu(name, caplog):
    runner = runner_for(on_gpu(family(name)), runner="packed")
    assert runner.eager.kernel is not TileKernel
    assert runner.graphs or name in EXPERTS
    assert "Stepping down from fused" not in caplog.text
    assert_matches(family(name), serve(runner, *traffic())[0])


def test_graphs_work_without_triton(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.kernel_choice.check_kernel", lambda *_: 1 / 0)
    runner = runner_for(on_gpu(family("gemma2")))
    assert runner.eager.kernel is TileKernel and runner.graphs
    assert_matches(family("gemma2"), serve(runner, *traffic())[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_triton_kernel_equals_plain_attention(dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    from handrail.runners.packed.triton_kernel import TritonKernel

    layers = [
        AttentionLayer(32, 8, 128, 128, dtype, DEVICE, AttentionParams(0.09)),
        AttentionLayer(16, 8, 256, 256, dtype, DEVICE, AttentionParams(0.06, 500, 50.0)),
        AttentionLayer(32, 32, 96, 96, dtype, DEVICE, AttentionParams(0.1, 2047)),
    ]
    steps = [[(9000, 1)], [(start, 1) for start in range(0, 3000, 47)], [(3000, 60)], [(0, 700), (2100, 33), (5, 1)]]
    check_kernel(TritonKernel.on(DEVICE, dtype), layers, steps)


@needs("triton")
@pytest.mark.parametrize("adapter", [None, "LoRA", "DoRA"])
def test_llama_8bs_layers_in_float16(adapter, caplog):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = small("llama", **shape, initializer_range=0.02).to(DEVICE, torch.float16)
    if adapter:
        import peft

        from handrail.hf.peft_model import replace_lora_layers

        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, use_dora=adapter == "DoRA")
        replace_lora_layers(model := peft.get_peft_model(model, config).eval())
    runner = runner_for(model, cache_tokens=None, max_adapter_bytes=1 << 28)
    assert (
        runner.graphs
        and runner.adapter_graphs
        and "Stepping down" not in caplog.text
        and "stay apart" not in caplog.text
    )
    assert_near(model, serve(runner, *traffic())[0], 0.03)


@needs("triton")
def test_graphs_serve_adapters_that_are_loaded_while_they_run(tmp_path, caplog):
    from tests.support.lora import SHAPES, assert_each_matches, load, trained, using  # it imports peft

    base = family("qwen2")
    saved = [trained(base, tmp_path / name, **shape) for name, shape in SHAPES.items()]
    runner = runner_for(on_gpu(base), max_adapter_bytes=1 << 20)
    assert runner.adapter_graphs and "Stepping down" not in caplog.text and "unusable" not in caplog.text
    oracles = {None: base} | {load(runner, adapter): oracle for oracle, adapter in saved}
    rounds = [[using(adapter, request) for request in requests for adapter in oracles] for requests in traffic()]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.map(runner.load_adapter, [adapter for _, adapter in saved] * 20)
        rounds.append(asking(text(3)) for _ in loading)  # so that the runner is not closed before they are done
        assert_each_matches(oracles, serve(runner, *rounds)[0])


def test_graphs_are_captured_while_another_thread_uses_the_gpu():
    done = threading.Event()

    def copy_back_and_forth():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.wait(0.001):
                torch.ones(1 << 16).to(DEVICE).cpu()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(copy_back_and_forth)
        try:
            assert runner_for(on_gpu(family("llama"))).graphs
        finally:
            done.set()
        other.result()


def test_longrope_is_captured():
    model = longrope()
    runner = runner_for(on_gpu(model))
    assert runner.graphs
    assert_matches(model, serve(runner, [asking(text(37), 7), asking(text(9), 7)])[0], stepwise=True)


@needs("triton")
def test_compile_is_captured(caplog):
    runner = runner_for(on_gpu(family("llama")), compile=True, max_batch_size=1, speculation=False)  # one shape
    assert runner.graphs and "Stepping down" not in caplog.text
    assert_matches(family("llama"), serve(runner, *traffic())[0])


@needs("bitsandbytes", "accelerate")
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, tmp_path):
    small("llama", hidden_size=128, intermediate_size=256, initializer_range=0.05).half().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.float16)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map={"": 0})
    runner = runner_for(model, runner="packed")
    assert runner.graphs or bits == 8  # LLM.int8 looks for outliers on the host
    assert_near(model, serve(runner, *traffic())[0], 0.12)


def test_a_model_that_waits_for_the_gpu_steps_down_and_leaves_it_usable(caplog):
    model = on_gpu(family("llama"))
    model.model.norm.register_forward_hook(lambda _, __, output: output if output.sum() != 7 else None)
    runner = runner_for(model)
    assert runner.graphs is None and "reads values back" in caplog.text
    assert torch.randn(3, device=DEVICE).isfinite().all()
    assert_matches(family("llama"), serve(runner, *traffic())[0])


def test_running_out_of_memory_fails_one_request():
    model = on_gpu(family("llama"))
    runner = runner_for(model)

    def exhaust(_, inputs):
        if inputs[0].shape[1] > 100:
            torch.empty(1 << 42, device=DEVICE)

    model.model.norm.register_forward_pre_hook(exhaust)
    (large, other), _ = serve(runner, [asking(text(118)), asking(text(9, 1))])
    assert isinstance(large.ending.error, EngineError)
    assert_matches(family("llama"), [other])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_two_gpus():
    import accelerate

    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    runner = runner_for(accelerate.dispatch_model(small("llama"), places), runner="packed")
    assert {keys.device.index for keys in runner.eager.cache.keys} == {0, 1}
    assert_matches(family("llama"), serve(runner, *traffic())[0])


def test_sequential():
    model = small("mamba", state_size=4)
    assert_matches(model, serve(runner_for(on_gpu(model)), traffic()[0])[0])
