"""The fixed-shape step, under a CPU's imitation of a CUDA graph."""

import logging

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from handrail.core.runner import Work
from tests.support.runners import (
    FAMILIES,
    Operations,
    asking,
    assert_matches,
    captured_runner,
    family,
    longrope,
    record_and_replay,
    runner_for,
    serve,
    small,
    text,
)

DENSE = [name for name in FAMILIES if name not in ("mixtral", "gpt_oss")]


@pytest.fixture(autouse=True)
def few_shapes(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4, 8))


def uncaptured(step):
    return step


def traffic():
    return [asking(text(n, n), 3 + n % 5) for n in (2, 30, 66)], [asking(text(3) * 9, 8)], [asking(text(5, 1), 2)]


@pytest.mark.parametrize("name", ["llama", "gemma2", "longrope"])
def test_replays_over_fixed_buffers_match_transformers(name):
    model, replays = longrope(switch=31) if name == "longrope" else family(name), []

    def capture(step):
        replay = record_and_replay(step)
        return lambda: replays.append(1) or replay()

    runner = captured_runner(model, capture)
    replays.clear()
    replies, totals = serve(runner, *traffic())
    assert len(replays) >= totals.steps - 3 - totals.preemptions  # all but long prompts, and LongRoPE's restarts
    assert_matches(model, replies, stepwise=name == "longrope")


@pytest.mark.parametrize("name", DENSE)
def test_the_step_never_waits_for_the_device_and_its_shapes_ignore_the_data(name):
    graph_runner = captured_runner(family(name), uncaptured, speculation=False).graphs
    [graph] = graph_runner.captured
    traces = []
    for works in (
        [Work(0, asking((3,)), text(1), 0, 1, [5])],
        [Work(0, asking((3,)), text(99), 98, 99, range(9), (4, 5))],
    ):
        graph_runner.logits(works, graph)
        with Operations() as run:
            graph.step()
        assert not run.waits
        traces.append([(operation, getattr(result, "shape", None)) for operation, _, _, result in run.calls])
    assert traces[0] == traces[1]


def test_the_step_runs_on_tensors_that_hold_no_data():
    """This also rules out `tolist` and `numpy`, which are no operations and so leave no trace."""
    [graph] = captured_runner(small("llama"), uncaptured, speculation=False).graphs.captured
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert graph.step().shape[0] == graph.size


def test_padding_touches_no_sequences_block():
    runner = captured_runner(family("llama"), uncaptured)
    cache = runner.eager.cache
    for slots in (*cache.keys, *cache.values):
        slots.fill_(torch.nan)
    assert runner.logits([Work(0, asking((3,)), (3,), 0, 1, [2])]).isfinite().all()
    written = {int(slot) for slots in cache.keys for slot in slots[:, 0, 0].isfinite().nonzero()}
    assert written == {2 * 16, cache.spare_block * 16}


def test_a_step_takes_the_smallest_shape_with_room_for_its_histories(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs._CONTEXTS", (32, 64))
    graph_runner = captured_runner(family("llama"), uncaptured).graphs

    def chosen(*lengths):
        graph = graph_runner.graph_for([Work(0, asking((3,)), text(n), n - 1, n, range(8)) for n in lengths])
        return graph and (graph.size, graph.tiles)

    assert [chosen(9), chosen(33), chosen(*[9] * 5), chosen(*[99] * 3)] == [(4, 4), (4, 8), (8, 8), None]
    assert chosen(*[9] * 9) is None


def test_a_model_that_waits_for_the_device_steps_down_to_eager(caplog):
    model = small("llama")
    model.model.norm.register_forward_hook(lambda _, __, output: output if output.sum() != 7 else None)
    runner = captured_runner(model, record_and_replay)
    assert runner.graphs is None
    assert "Stepping down from CUDA graphs: RuntimeError: operation not permitted" in caplog.text
    assert_matches(model, serve(runner, *traffic())[0])


def test_a_graph_that_ignores_its_buffers_fails_the_self_check(caplog):
    def frozen(step):
        output = step()
        return lambda: output

    assert captured_runner(family("llama"), frozen).graphs is None
    assert "Stepping down from CUDA graphs: its logits differ" in caplog.text


def test_compile_takes_the_whole_step_that_really_runs(monkeypatch):
    """Traced by torch's compiler as one graph; only the generation of machine code is left out, for its cost."""
    compile, calls = torch.compile, []

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    model = small("llama", num_hidden_layers=1)
    runner = runner_for(model, compile=True, max_batch_size=4, speculation=False)
    calls.clear()
    replies, totals = serve(runner, [asking(text(20), 5), asking(text(9, 1), 5)], speculation=False)
    assert len(calls) == totals.steps - 1
    assert_matches(model, replies)


def test_a_failed_compilation_keeps_the_graphs(monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: no_compiler)
    with caplog.at_level(logging.INFO, "handrail"):
        assert captured_runner(family("llama"), uncaptured, compile=True).graphs
    assert "Stepping down from CUDA graphs with torch.compile: RuntimeError: no C++ compiler" in caplog.text
    assert "use CUDA graphs." in caplog.text
