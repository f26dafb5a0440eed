"""Recurrent layers, window blocks and shared keys on `packed`, through the engine and against transformers."""

import functools
import inspect
import sys

import peft
import pytest
import torch

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.engine.lookup_proposer import Draft, LookupProposer
from handrail.hf.delta_rule import check_delta_rules
from handrail.hf.peft_model import replace_lora_layers
from handrail.planning.memory import estimate_memory
from handrail.runners import SelfCheckError
from handrail.runners.packed.recurrent.layers import DeltaInputs
from handrail.runners.packed.self_check import check_step_kernel
from tests.support.models import greedy_of, logits_of
from tests.support.runners import (
    WINDOW,
    Operations,
    as_on_a_gpu,
    asking,
    assert_matches,
    captured_runner,
    record_and_replay,
    runner_for,
    serve,
    small,
    text,
)
from tests.support.triton import interpreted
from tests.support.uploads import ROWS, opened, upload

_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SLIDING = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
OPTIONS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "gemma3_text": _SLIDING | {"sliding_window_pattern": 2},
    "gemma4_text": _SLIDING
    | {
        "layer_types": _SLIDING["layer_types"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 8,
    },
}
KINDS = ["qwen3_5_text", "lfm2", "gemma3_text"]


def hybrid(name):
    model = small(name, **OPTIONS[name])
    for module in model.modules():
        if hasattr(module, "A_log"):  # as drawn, a state is forgotten within a token or two, and no fault would show
            module.A_log.data.uniform_(-5, -2)
    return model


shared = functools.cache(hybrid)


def watched(runner):
    """A list that gains every work that the runner is given."""
    seen, run = [], runner.run
    runner.run = lambda works: seen.extend(works) or run(works)
    return seen


def drafting(monkeypatch, model, prompt, count):
    """Every draft is the true next token and then a wrong one."""
    truth = [*prompt, *greedy_of(model, list(prompt), count + 2)]

    def propose(proposer, limit, _):
        ids = list(map(ord, proposer._text))
        is_known = limit > 2 and ids == truth[: len(ids)]
        return Draft((truth[len(ids)], (truth[len(ids) + 1] + 1) % 96), (1.0, 1.0)) if is_known else Draft()

    monkeypatch.setattr(LookupProposer, "propose", propose)
    monkeypatch.setattr("handrail.engine.scheduler.draft_lengths", lambda _, __, chances: list(map(len, chances)))


@pytest.mark.parametrize("name", OPTIONS)
def test_alone_and_in_a_mixed_batch_with_chunked_prompts(name, monkeypatch):
    monkeypatch.setattr("handrail.engine.pacer.PrefillPacer.prefill_budget", lambda *_: 70)
    runner = runner_for(shared(name), runner="packed")
    seen = watched(runner)
    mixed = [asking(text(n, n), 3 + n % 5, decoder_input_details=n == 21) for n in (1, 2, 3, 7, 21, 110)]
    assert_matches(shared(name), serve(runner, [asking(text(30))], mixed)[0])
    assert any(work.start and work.size > 8 for work in seen)


@pytest.mark.parametrize("name", [*KINDS, "gemma4_text"])
def test_a_shared_prompt_and_an_earlier_turn_are_not_computed_again(name):
    model, system = shared(name), text(53)
    first = (*system, *text(9, 1))
    turn = (*first, *greedy_of(model, list(first), 6), *text(5, 2))
    together = [asking(first), asking((*system, *text(7, 3)))]
    replies, _ = serve(runner_for(model, runner="packed"), together, [asking(turn)], [asking((*system, 5, 6))])
    assert_matches(model, replies)
    cached = [reply.ending.num_cached_tokens for reply in replies]
    assert cached[1] >= 48 and cached[2] >= len(first) and cached[3] >= 48


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_after_preemption(name, prefix_cache):
    runner = runner_for(shared(name), runner="packed", cache_tokens=96)
    requests = [asking(text(14, seed), 22) for seed in range(3)]
    replies, totals = serve(runner, requests, prefix_cache=prefix_cache, speculation=False)
    assert totals.preemptions
    assert_matches(shared(name), replies)


@pytest.mark.parametrize("name", KINDS)
def test_with_drafts_that_are_half_rejected(name, monkeypatch):
    drafting(monkeypatch, shared(name), text(20), 14)
    runner = runner_for(shared(name), runner="packed")
    seen = watched(runner)
    assert_matches(shared(name), serve(runner, [asking(text(20), 14), asking(text(4, 1), 9)])[0])
    assert sum(bool(work.draft) for work in seen) >= 4


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "lfm2", "gemma4_text"])
def test_with_lora_the_decoding_step_fits_a_graph(name, monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    model = hybrid(name)
    targets = [n for n, layer in model.named_modules() if type(layer) is torch.nn.Linear and ".layers." in n]
    mixing = [n for n in targets if "attn" in n or ".conv." in n]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=mixing, init_lora_weights=False)).eval()
    replace_lora_layers(model)
    replays, steps = [], []

    def capture(step):
        steps.append(step)
        replay = record_and_replay(step)
        return lambda: replays.append(1) or replay()

    runner = captured_runner(model, capture, speculation=False)
    traces = []
    for work in (
        Work(0, asking((3,)), text(1), 0, 1, [5], window_table=[1], state_targets=((1, 0),)),
        Work(0, asking((3,)), text(2), 1, 2, [5], window_table=[1], state_source=0, state_targets=((2, 3),)),
    ):
        runner.logits([work])
        with Operations() as run:
            steps[0]()
        assert not run.waits
        traces.append([(operation, getattr(result, "shape", None)) for operation, _, _, result in run.calls])
    assert traces[0] == traces[1]
    replays.clear()
    replies, totals = serve(runner, [asking(text(n, n), 5) for n in (2, 30, 9)], speculation=False)
    assert len(replays) >= totals.steps - 2
    assert_matches(model, replies)


@pytest.mark.once
def test_the_cache_costs_what_windows_and_unshared_layers_need():
    runner = runner_for(shared("gemma4_text"), runner="packed", cache_tokens=8192, max_batch_size=2)
    cache, sizes = runner.eager.cache, runner.capabilities
    assert sizes.sliding_window == WINDOW and 0 < sizes.num_window_blocks < sizes.num_blocks // 8
    assert [len(keys) // BLOCK_SIZE - 1 for keys in cache.keys[:2]] == [sizes.num_window_blocks, sizes.num_blocks]
    assert [keys.shape[-1] for keys in cache.keys[:2]] == [8, 16]
    assert cache.keys[2] is cache.keys[0] and cache.values[3] is cache.values[1]


@pytest.mark.once
@pytest.mark.parametrize("name", ["qwen3_next", "lfm2", "gemma4_text"])
def test_the_plan_knows_what_the_cache_holds(name, tmp_path):
    upload(small(name, **OPTIONS[name] | {"vocab_size": ROWS, "vocab_size_per_layer_input": ROWS}), tmp_path)
    planned = estimate_memory(opened(tmp_path), {}, None).cache.widened(4)
    cache = runner_for(shared(name), runner="packed").eager.cache
    for slides, per_token in ((False, planned.token_bytes), (True, planned.window_token_bytes)):
        assert per_token == sum(it.bytes_per_token for it in cache.layers if it.slides == slides and it.source is None)
    state = sum(states[0].nbytes for states in cache.states.states) if cache.states else 0
    assert state <= planned.state_bytes <= 1.5 * state  # the plan allows a convolution one more input than it keeps


@pytest.mark.parametrize("name", ["gemma3_text", "mistral"])
def test_a_sequence_longer_than_all_window_blocks(name):
    model = small(name, **OPTIONS.get(name, {"sliding_window": WINDOW}), max_position_embeddings=1024)
    runner = runner_for(model, 1024, runner="packed", max_batch_size=1)
    assert runner.capabilities.num_window_blocks * BLOCK_SIZE < 700
    assert_matches(model, serve(runner, [asking(text(700), 20)], max_batch_size=1)[0])


@pytest.mark.once
def test_padding_and_a_repeated_step_spoil_no_state():
    model = shared("qwen3_5_text")
    runner = captured_runner(model, lambda step: step, speculation=False)
    for states in runner.eager.cache.states.states:
        states[:-2] = torch.nan
    runner.logits([Work(0, asking((3,)), text(9), 0, 8, [0], state_targets=((8, 2),))])
    work = Work(0, asking((3,)), text(9), 8, 9, [0], state_source=2, state_targets=((9, 1),))
    for _ in range(2):
        torch.testing.assert_close(runner.logits([work])[0].numpy(), logits_of(model, text(9))[-1], atol=1e-4, rtol=0)
    for states in runner.eager.cache.states.states:
        assert states[:-2].flatten(1).isfinite().all(1).nonzero().flatten().tolist() == [1, 2]


@pytest.mark.once
def test_as_on_a_gpu_drafts_and_prompts_go_through_the_triton_kernel(monkeypatch, caplog):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    options = {"layer_types": _DELTA["layer_types"][:2], "num_hidden_layers": 2, "linear_num_value_heads": 2}
    model = small("qwen3_5_text", **_DELTA | options)
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)
    drafting(monkeypatch, model, text(18), 6)
    with as_on_a_gpu() as launches:
        runner = captured_runner(model, lambda step: step)
        assert runner.graphs.graph_for([Work(0, asking((3,)), text(2), 1, 2, [0], draft=(4, 5))])
        launches.clear()
        replies, totals = serve(runner, [asking(text(18), 6)])
    assert launches.count("advance_states") == totals.steps
    assert "Stepping down" not in caplog.text and "unusable" not in caplog.text
    assert_matches(model, replies)


def delta_inputs(key_size, value_size, dtype):
    keys, values = torch.empty(5, 1, key_size, dtype=dtype), torch.empty(5, 2, value_size, dtype=dtype)
    return DeltaInputs(keys, keys, values, torch.empty(5, 2), torch.empty(5, 2, dtype=dtype))


@pytest.mark.once
def test_the_triton_kernel_passes_its_check_on_ragged_heads_and_a_forgetful_one_fails():
    from handrail.runners.packed.delta_rule_kernel import TRITON

    def forgetful(inputs, states, *indices):
        return TRITON.run(inputs, states.clone(), *indices)

    with interpreted():
        check_step_kernel(TRITON, delta_inputs(24, 40, torch.float16))
        with pytest.raises(SelfCheckError, match="differs from the portable kernel"):
            check_step_kernel(TRITON._replace(run=forgetful), delta_inputs(8, 8, torch.float32))


@pytest.mark.once
@pytest.mark.parametrize("factor", [1.001, 1.1])
def test_flash_linear_attention_is_used_only_if_it_passes_its_check(factor, monkeypatch, caplog):
    model, calls = shared("qwen3_5_text"), []
    family = sys.modules[type(model).__module__]
    own = inspect.unwrap(family.torch_chunk_gated_delta_rule)

    @functools.wraps(own)  # as transformers wraps it where the package is installed
    def theirs(*inputs, **options):
        calls.append(1)
        output, state = own(*inputs, **options)
        return output, state if state is None else state * factor

    monkeypatch.setattr(family, "torch_chunk_gated_delta_rule", theirs)
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: name == "fla")
        check_delta_rules(model)
    runner = runner_for(model, runner="packed")
    calls.clear()
    runner.logits([Work(0, asking((3,)), text(9), 0, 9, [0], state_targets=((9, 0),))])
    assert bool(calls) == ("flash-linear-attention: ArithmeticError" not in caplog.text) == (factor < 1.1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", OPTIONS)
def test_on_a_gpu(name, monkeypatch, caplog):
    drafting(monkeypatch, shared(name), text(20), 14)
    runner = runner_for(hybrid(name).cuda(), 512, runner="packed")
    assert runner.graphs and "unusable" not in caplog.text
    assert_matches(shared(name), serve(runner, [asking(text(20), 14), asking(text(300, 1)), asking(text(1))])[0])
