"""`packed` with a step queued behind another, which feeds it the tokens that the host has not seen yet."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

from handrail.core.runner import PENDING, Work
from handrail.engine.overlap import OverlapPolicy
from handrail.runners.packed import runner as packed
from tests.runners.packed.test_hybrids import hybrid
from tests.runners.sampling.test_device import Alternating
from tests.support.lora import SHAPES, assert_each_matches, load, trained, using
from tests.support.runners import (
    VOCABULARY,
    Operations,
    asking,
    assert_matches,
    captured_runner,
    family,
    longrope,
    record_and_replay,
    serve,
    small,
    text,
)


@pytest.fixture(autouse=True)
def always(monkeypatch, overlap_unless_drafts_gain):
    monkeypatch.setattr(OverlapPolicy, "pays", lambda *_: True)
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))


def served(model, requests, capture=record_and_replay, **settings):
    return serve(captured_runner(model, capture, **settings), requests, speculation=False, max_batch_size=5)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "longrope", "qwen3_5_text"])
def test_answers_match_transformers_in_graphs_and_without_and_under_preemption(name):
    model = {"longrope": lambda: longrope(31), "qwen3_5_text": lambda: hybrid(name)}.get(name, lambda: family(name))()
    requests = [asking(text(length, length), 24 - length // 2) for length in (2, 9, 13, 14, 15, 30, 3)]
    replies, totals = served(model, requests, cache_tokens=16 * 9)
    assert totals.overlapped_steps > totals.steps / 2 and (totals.preemptions or name == "qwen3_5_text")
    assert_matches(model, replies, stepwise=name == "longrope")


def test_grammars_penalties_seeds_and_end_tokens_give_what_they_give_without_overlap(monkeypatch):
    monkeypatch.setattr("tests.runners.sampling.test_device.SIZE", VOCABULARY)

    def outcomes():
        requests = [
            replace(asking(text(5), 20, temperature=1.5, seed=1), constraint=Alternating()),
            asking(text(6, 1), 20, repetition_penalty=3.0, no_repeat_ngram_size=2),
            asking(text(7, 2), 20, temperature=2.0, top_p=0.9, seed=2, frequency_penalty=1.0),
            replace(asking(text(8, 3), 60, temperature=2.0, seed=3), eos_token_ids=frozenset(range(3, 12))),
        ]
        replies, totals = served(family("llama"), requests, lambda step: step)
        return [([token.id for token in each.tokens], each.ending.finish_reason) for each in replies], totals

    overlapped, totals = outcomes()
    monkeypatch.setattr(OverlapPolicy, "pays", lambda *_: False)
    in_turn, plain = outcomes()
    assert overlapped == in_turn and [reason for _, reason in in_turn] == ["length"] * 3 + ["eos_token"]
    assert totals.overlapped_steps > 15 and not plain.overlapped_steps


def test_adapters_that_need_passes_of_their_own_are_fed_too(tmp_path):
    base = small("qwen2", num_hidden_layers=1).requires_grad_(False)
    runner, oracles = captured_runner(base, lambda step: step), {None: base}
    for name in ("narrow", "dora"):
        oracle, adapter = trained(base, tmp_path / name, **SHAPES[name])
        named = load(runner, adapter)
        oracles[replace(named, weights=replace(named.weights, alone=True))] = oracle
    requests = [using(adapter, asking(text(4, seed), 8)) for seed, adapter in enumerate(oracles)]
    replies, totals = serve(runner, requests, speculation=False)
    assert totals.overlapped_steps > 5
    assert_each_matches(oracles, replies)


def test_a_sequence_whose_logits_fail_ends_alone_though_its_next_step_is_queued():
    model, bad = family("llama"), asking(text(3), 9, min_new_tokens=9, logit_bias={VOCABULARY: 1.0})
    (failed, *replies), _ = served(model, [bad, asking(text(4, 1), 9), asking(text(5, 2), 9)])
    assert "outside the vocabulary" in str(failed.ending.error)
    assert_matches(model, replies)


def test_running_out_of_memory_in_the_sampler_loses_no_token(monkeypatch):
    sampling, calls = packed.DeviceSampling, []

    def sometimes(*given):
        calls.append(1)
        if len(calls) % 3 == 0:
            raise torch.OutOfMemoryError
        return sampling(*given)

    monkeypatch.setattr(packed, "DeviceSampling", sometimes)
    replies, totals = served(family("llama"), [asking(text(4, seed), 12) for seed in range(3)])
    assert totals.overlapped_steps
    assert_matches(family("llama"), replies)


@pytest.mark.parametrize("size", [1, 9])
def test_a_step_is_queued_behind_another_without_reading_anything_back(size):
    runner = captured_runner(family("llama"), lambda step: step)
    requests = [asking(text(1, n)) for n in range(size)]
    first = runner.launch([Work(n, each, text(1, n), 0, 1, [n]) for n, each in enumerate(requests)], None)
    works = [Work(n, each, [*text(1, n), PENDING], 1, 2, [n]) for n, each in enumerate(requests)]
    with Operations() as run, mock.patch.multiple(torch.Tensor, cpu=None, tolist=None, item=None):
        first.sample([True] * size)
        assert runner.launch(works, first)
    assert not run.waits


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(("overlaps", "chunk"), [(True, 512), (True, 40), (False, 40)])
def test_a_prompt_that_overflows_leaves_no_nan_in_the_prefix_cache(name, overlaps, chunk, monkeypatch):
    """With chunks of 40, the token that overflows is cached before any logit shows it."""
    monkeypatch.setattr(OverlapPolicy, "pays", lambda *_: overlaps)
    monkeypatch.setattr("handrail.engine.pacer.PrefillPacer.prefill_budget", lambda *_: chunk)
    model = copy.deepcopy(hybrid(name) if name == "qwen3_5_text" else family(name))
    runner = captured_runner(model, lambda step: step)
    model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight.clone())
    model.get_input_embeddings().weight.data[1] = torch.inf
    bad, healthy = asking((*text(35), 1, *text(9, 1))), [asking((*text(35), *text(3, seed))) for seed in range(3)]
    together = healthy[:1] if chunk == 512 else []
    (failed, *replies), _ = serve(runner, [bad, *together], healthy[1:], speculation=False)
    assert "not finite" in str(failed.ending.error)
    assert_matches(model, replies)
