"""The plan's memory against the runner's steps and sizing, on fake CUDA tensors at the sizes of real models."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from handrail.checkpoint.config import CheckpointConfig
from handrail.core.engine_request import EngineRequest
from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities, Work
from handrail.core.settings import Settings
from handrail.engine.cache_manager import CacheManager
from handrail.opening.config_alone import open_config_alone
from handrail.planning.hardware import named_hardware
from handrail.planning.memory import TOWER_WORKING_BYTES
from handrail.planning.step_memory import GRAPH_ROWS, GRAPH_TOKENS, STEP_TOKENS, StepMode, StepShape
from handrail.runners.packed import sizing
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.graphs import GraphRunner
from handrail.runners.packed.kv_cache import KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import StateCache
from handrail.runners.packed.self_check import survey_layers
from handrail.runners.sampling.on_device import Position, sample_positions, score_rows
from handrail.service.assembly import plan_for
from tests.support.fake_cuda import DEVICE, Meter, fake_cuda, on_fake_cuda
from tests.support.real_shapes import PERIODS, TEXT_MODELS, meta_model, published_config, real_config
from tests.support.requests import request_for

pytestmark = pytest.mark.once

CONTEXT = 8192
MOST_LOGIT_ROWS = 64 + 64 + 4 * 64  # a full batch, scored prompt tokens and drafts


def work(size, start=0, score=False):
    text = (5,) * (start + size)
    blocks = range(-(-len(text) // BLOCK_SIZE))[::-1]  # not adjacent, so that torch's attention must gather them
    return Work(0, EngineRequest.from_token_ids(text), text, start, len(text), blocks, score=score)


@contextmanager
def fake_runner(name, card, dtype, quantized):
    """One of each of the model's kinds of layer, as a step's peak does not depend on their number."""
    from handrail.runners.packed.delta_rule_kernel import TRITON
    from handrail.runners.packed.triton_kernel import TritonKernel

    config = real_config(name, num_hidden_layers=PERIODS.get(name, 1))
    model = meta_model(config, dtype, int8=quantized)
    with fake_cuda(named_hardware(card).gpus[0].capability):
        packed = PackedModel(on_fake_cuda(model), CONTEXT)
        layers, recurrent = survey_layers(model, packed, CONTEXT)

        def new_cache(_=None):
            states = StateCache(recurrent.layers, 4, TRITON) if recurrent.layers else None
            return KVCache(layers, CONTEXT // BLOCK_SIZE, CONTEXT // BLOCK_SIZE, states)

        eager = EagerRunner(packed, new_cache(), TritonKernel.on(DEVICE, dtype))
        yield SimpleNamespace(model=model, eager=eager, layers=layers, states=recurrent.layers, new_cache=new_cache)


def metered(action, *arguments):
    with Meter() as meter:
        action(*arguments)
    return meter


@pytest.mark.parametrize(
    ("name", "card", "dtype", "quantized"),
    [
        ("Llama-3.1-8B", "l4", torch.bfloat16, False),
        ("Llama-3.1-8B", "t4", torch.float16, True),
        ("Qwen3.5-9B", "l4", torch.bfloat16, False),
        ("Gemma-3-12B", "t4", torch.float32, True),
        ("Gemma-2-9B", "t4", torch.float32, True),
        ("Qwen3-30B-A3B", "l4", torch.bfloat16, False),
        ("gpt-oss-20b", "t4", torch.float32, True),
        ("Phi-4", "l4", torch.bfloat16, True),
        ("StarCoder2-7B", "l4", torch.bfloat16, False),
    ],
)
def test_the_formula_bounds_the_largest_steps(name, card, dtype, quantized):
    with fake_runner(name, card, dtype, quantized) as runner:
        eager, shape = runner.eager, StepShape.of(CheckpointConfig(runner.model.config), False)
        mode = StepMode(dtype.itemsize, quantized, True, card == "t4", eager.model.expert_bytes > 0)
        planned = shape.step_bytes(Settings(), CONTEXT, mode)
        steps = [
            [work(STEP_TOKENS, start=4096)],
            [work(MOST_LOGIT_ROWS // 64, score=True)] * 64 + [work(128)],
        ]
        if runner.states:  # a recurrent layer takes these token by token
            steps.append([work(256)] * (STEP_TOKENS // 256))
        if mode.copies_experts:  # for so few tokens, transformers may copy experts outside a graph too
            steps += [[work(size)] for size in range(1, 5)]
        peak = max(metered(eager.logits, works).peak for works in steps)
        assert 0.4 * planned.forward < peak <= planned.forward

        pool = planned.graphs - GRAPH_ROWS * shape.vocab_size * dtype.itemsize
        if quantized and shape.top_k:  # rounded experts are captured only with their kernel, which a load checks
            return
        captured = []

        def capture(step):
            captured.append(step)
            return step

        GraphRunner(eager, CONTEXT, GRAPH_ROWS, capture, longest_prefill=GRAPH_TOKENS)
        for meter in map(metered, (captured[0], captured[-1])):
            assert 0 < meter.peak <= pool and not meter.from_host


def sampled(vocab_size, rows, **params):
    positions = [Position.after((1, 2), request_for((1, 2), seed=row, **params), vocab_size) for row in range(rows)]
    with fake_cuda():
        return metered(sample_positions, torch.empty(rows, vocab_size, dtype=torch.bfloat16, device=DEVICE), positions)


@pytest.mark.parametrize("vocab_size", [32_001, 248_320])
def test_the_formula_bounds_the_sampler(vocab_size):
    planned = StepShape(vocab_size).step_bytes(Settings(), CONTEXT, StepMode(2, False, False, False, False))
    room = planned.sampler - 2 * MOST_LOGIT_ROWS * vocab_size * 2  # beside the logits, and a copy of the sampled rows
    everything = {"repetition_penalty": 1.1, "min_p": 0.01, "top_n_tokens": 20}
    kinds = [
        {"top_p": 0.1, "top_k": 1024, "min_p": 0.01},
        {"top_p": 0.05, "typical_p": 0.5, **everything},
        {"top_p": 0.05, "typical_p": 0.5, "top_k": vocab_size - 1, **everything},
    ]
    peaks = [sampled(vocab_size, 65, temperature=0.7, **kind).peak for kind in kinds]
    with fake_cuda():
        logits = torch.empty(64, vocab_size, dtype=torch.bfloat16, device=DEVICE)
        peaks.append(metered(score_rows, logits, torch.empty(64, dtype=torch.long, device=DEVICE), 20).peak)
    assert room / 3 < max(peaks) <= room


@pytest.mark.parametrize(
    ("params", "rows", "operations", "bytes_per_logit"),
    [({}, 128, 5, 3), ({"temperature": 0.7}, 64, 30, 35), ({"temperature": 0.7, "top_p": 0.9}, 64, 55, 75)],
)
def test_what_sampling_costs(params, rows, operations, bytes_per_logit):
    meter = sampled(128_256, rows, **params)
    assert meter.operations <= operations and meter.moved <= bytes_per_logit * rows * 128_256


def held_bytes(config, option):
    """What the whole model takes on the card, counted from transformers' own tensors."""
    model = meta_model(config, getattr(torch, option.dtype), int8=option.quantize != "none")
    parts = [model] if option.tower_bytes != 0 else [model.get_decoder(), model.get_output_embeddings()]
    tensors = {id(it): it for part in parts for it in (*part.parameters(), *part.buffers())}.values()
    if option.quantize == "int4":  # NF4 has a byte for each 64 weights, and a float for each 256 of those
        return int(sum(it.nbytes * (1 / 2 + 1 / 64 + 4 / 64 / 256 if it.dtype == torch.int8 else 1) for it in tensors))
    return sum(it.nbytes for it in tensors)


@pytest.mark.parametrize("card", ["l4", "t4"])
@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Gemma-3-12B", "Llama-3.1-8B", "Granite-3.1-3B-A800M"])
def test_the_runner_gets_the_cache_and_the_sequences_that_were_planned(name, card, tmp_path, monkeypatch):
    (config := published_config(name)).save_pretrained(tmp_path)
    checkpoint = open_config_alone(str(tmp_path), {"fallback": True})
    option, settings = plan_for(checkpoint, named_hardware(card)).usable[0], checkpoint.settings
    held = held_bytes(config, option) + (TOWER_WORKING_BYTES if option.tower_bytes else 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (option.room_bytes - held, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: held)
    monkeypatch.setattr(sizing, "peak_memory", lambda _, action: {DEVICE: metered(action).peak})

    with fake_runner(name, card, getattr(torch, option.dtype), option.quantize != "none") as runner:
        needs = sizing.step_memory(runner.eager, runner.new_cache, runner.model, checkpoint.context_length, settings)
    repeats = TEXT_MODELS[name]["num_hidden_layers"] // PERIODS.get(name, 1)
    layers, states = runner.layers * repeats, runner.states * repeats
    size = sizing.size_that_fits(layers, states, settings, checkpoint.context_length, needs)
    cache = CacheManager(RunnerCapabilities("packed", max_batched_tokens=STEP_TOKENS, **size._asdict()), settings)

    assert option.device == "cuda" and needs[DEVICE].gathers == (card == "t4")
    assert size.num_tokens == pytest.approx(option.capacity.tokens, rel=0.01)
    assert min(cache.max_sequences, settings.max_batch_size) == option.capacity.sequences
    if (name, card) == ("Qwen3.5-9B", "l4"):
        assert option.quantize == "none" and option.tower_bytes and size.num_tokens >= 20_000


def test_a_step_that_takes_more_than_the_formula_says_gets_its_room(monkeypatch):
    with fake_runner("Llama-3.1-8B", "l4", torch.bfloat16, False) as runner:
        monkeypatch.setattr(sizing, "peak_memory", lambda *_: {DEVICE: 10**9})
        needs = sizing.step_memory(runner.eager, runner.new_cache, runner.model, CONTEXT, Settings())
    assert needs[DEVICE].free_bytes > 1.5 * 10**9  # as the graphs' pool holds half as many tokens
