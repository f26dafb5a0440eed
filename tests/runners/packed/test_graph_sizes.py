"""Which steps get graphs, and what follows from the times that are measured at load."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from handrail.core.parts import Part
from handrail.core.runner import Work
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed import capture as cuda_graphs
from handrail.runners.packed.adapters import TabledWeights
from handrail.runners.packed.build import build_packed_runner
from handrail.runners.packed.graphs import GraphRunner
from handrail.runners.packed.timing import timer_on
from handrail.service.assembly import _described
from tests.support.lora import using
from tests.support.runners import (
    CONTEXT,
    VOCABULARY,
    as_on_a_gpu,
    asking,
    assert_matches,
    captured_runner,
    family,
    record_and_replay,
    serve,
    settings_with,
    small,
    text,
)

pytestmark = pytest.mark.once

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
# By estimate, a card's seconds for so many tokens. Python takes 20 ms more to launch a step without a graph.
CARDS = {
    "H100": lambda rows: max(0.006, rows / 40_000),
    "T4 in int8": lambda rows: 0.035 + rows / 2000 + (0.1 if rows > 64 else 0),
    "kernel for one row": lambda rows: 0.02 if rows == 1 else 0.1,
}


def timed_runner(model, capture, seconds, **options):
    def timer(logits, works):
        graph = getattr(logits, "keywords", {}).get("graph")
        return seconds(graph.size) if graph else max(0.02, seconds(sum(work.size for work in works)))

    settings = settings_with(**options)
    reference = Reference.of(model, settings, VOCABULARY, CONTEXT)
    return build_packed_runner(model, settings, CONTEXT, reference, capture, timer=timer)


@pytest.fixture
def unchecked(monkeypatch):
    """Graphs are chosen as for the Triton kernel, and never run."""
    monkeypatch.setattr("handrail.runners.packed.build._CPU_BATCHED_TOKENS", 2048)

    def graphs(choice, _, longest_prefill):
        choice.eager.kernel = SimpleNamespace(needs_tiles=False, takes=lambda works, _: [True] * len(works))
        choice.eager.logits = lambda works: torch.zeros(1, VOCABULARY)
        return GraphRunner(choice.eager, CONTEXT, choice.largest, choice.capture, longest_prefill=longest_prefill)

    monkeypatch.setattr("handrail.runners.packed.graph_choice.GraphChoice.best", graphs)


def steps(*sizes, **options):
    return [Work(n, asking((3,)), text(size), 0, size, range(8), **options) for n, size in enumerate(sizes)]


def chosen(graphs, works):
    graph = graphs.graph_for(works)
    return graph and (graph.size, graph.batch.prefill)


@pytest.mark.parametrize(
    ("card", "longest", "cheap"), [("H100", 1024, 16), ("T4 in int8", 64, 16), ("kernel for one row", 64, 2)]
)
def test_the_times_decide_the_graphs_for_prompts_and_the_budget_for_drafts(unchecked, card, longest, cheap):
    runner = timed_runner(family("llama"), lambda step: step, CARDS[card])
    capabilities = runner.capabilities
    assert (runner.graphs.captured[-1].size, capabilities.speculative_budget) == (longest, cheap)
    for rows, padded in ((1, 1), (3, 4), (49, 64), (1500, 1500), (2048, 2048)):
        assert capabilities.step_seconds[rows] == pytest.approx(CARDS[card](padded))
    assert _described(capabilities)["step_seconds"]["2048"] == pytest.approx(CARDS[card](2048), rel=1e-3)


def test_every_batch_has_a_graph_and_a_prompt_takes_a_bucket_with_room_for_its_logits(unchecked):
    graphs = timed_runner(family("llama"), lambda step: step, CARDS["H100"], max_batch_size=150).graphs
    for count in range(1, 151):
        size, prefill = chosen(graphs, steps(*[1] * count))
        assert count <= size <= max(2 * count - 1, 1) and (count <= 64 or size <= 1.25 * count) and not prefill
    assert chosen(graphs, steps(100, 100, *[1] * 100)) == (320, True)
    assert chosen(graphs, steps(*[2] * 100)) == (224, True)
    assert chosen(graphs, steps(100, 100, score=True)) is None
    assert chosen(graphs, steps(*[100] * 11)) is None


def test_a_step_with_few_adapters_of_a_common_rank_launches_few_tiles(unchecked):
    eager = timed_runner(family("llama"), lambda step: step, CARDS["H100"]).eager
    graphs = GraphRunner(eager, CONTEXT, 64, lambda step: step, named=True)

    def launched(*ranks):
        weights = [TabledWeights({}, torch.zeros(1), rank) for rank in ranks]
        adapters = [mock.Mock(digest=str(n), weights=each) for n, each in enumerate(weights)]
        requests = [using(adapters[n % len(ranks)], asking((3,))) for n in range(64)]
        graph = graphs.graph_for([Work(n, each, (3,), 0, 1, [0]) for n, each in enumerate(requests)])
        return graph and (graph.adapter_tiles, graph.rank)

    assert launched(16) == launched(8, 64, 16) == (7, 64)
    assert launched(128) == launched(*[16] * 8) == (64, 512)
    assert launched(513) is None


def test_prompts_in_buckets_match_transformers(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (2, 24))
    monkeypatch.setattr("handrail.runners.packed.graphs.GRAPH_ROWS", 12)
    monkeypatch.setattr("handrail.runners.packed.timing.SIZES", (2, 24))
    model = small("llama", **ONE_LAYER)
    with as_on_a_gpu():
        runner = timed_runner(model, record_and_replay, CARDS["H100"], max_batch_size=2, speculation=False)
        assert [(graph.size, graph.batch.prefill) for graph in runner.graphs.captured] == [(2, False), (24, True)]
        monkeypatch.setattr(runner.eager, "logits", None)
        requests = [asking(text(13), 2), asking(text(7, 1), 3, decoder_input_details=True)]
        assert_matches(model, serve(runner, requests, speculation=False, max_batch_size=2)[0])


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_timing_runs_every_size_in_a_cache_and_a_context_that_are_shorter(name, monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (1, 4))
    model, settings = family(name), settings_with(cache_tokens=64, max_batch_size=4)
    reference, timer = Reference.of(model, settings, VOCABULARY, CONTEXT), timer_on(torch.device("cpu"))
    runner = build_packed_runner(model, settings, CONTEXT, reference, lambda step: step, timer=timer)
    seconds = runner.capabilities.step_seconds
    assert len(seconds) == 513 and seconds[0] > 0 and list(seconds) == sorted(seconds)
    assert_matches(model, serve(runner, [asking(text(30), 4)])[0])


def test_the_parts_say_which_graphs_are_in_use_and_why_others_are_not(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    parts = captured_runner(family("llama"), lambda step: step, compile=True).capabilities.parts
    reason = "CUDA graphs with torch.compile: ZeroDivisionError: division by zero"
    assert Part("graphs", "CUDA graphs, for up to 4 tokens", reason) in parts


def test_no_graph_is_freed_before_the_runner_closes(monkeypatch):
    """These graphs replay nothing, so all of them fail the self-check."""
    made = weakref.WeakSet()

    class Graph:
        def __init__(self):
            made.add(self)

        def replay(self):
            pass

    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    monkeypatch.setattr(cuda_graphs, "_require_no_waiting", lambda _: None)
    contexts = dict.fromkeys(("device", "stream", "graph"), lambda *_, **__: nullcontext())
    calls = dict.fromkeys(("graph_pool_handle", "Stream", "synchronize"), lambda *_: None)
    with mock.patch.multiple(torch.cuda, CUDAGraph=Graph, **contexts, **calls):
        runner = captured_runner(family("llama"), cuda_graphs.GraphCapture(torch.device("cpu")))
    gc.collect()
    assert runner.graphs is None and len(made) > 0
    runner.close()
    gc.collect()
    assert len(made) == 0
