"""The Triton attention kernel, in the interpreter."""

from collections import Counter, defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch

from handrail.core.parts import Part
from handrail.core.runner import Work
from handrail.runners import UnsupportedError
from handrail.runners.packed.batch import Batch, BatchBuilder, has_prefill
from handrail.runners.packed.kernel_choice import parts
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams
from handrail.runners.packed.self_check import check_kernel
from tests.support.races import watched_for_races
from tests.support.runners import (
    FAMILIES,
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
from tests.support.triton import interpreted, tl, triton

from handrail.runners.packed.triton_kernel import TritonKernel  # isort: skip  # after the skip for want of Triton

pytestmark = pytest.mark.once

CPU = torch.device("cpu")


@pytest.mark.parametrize(("multiprocessors", "tensor_cores"), [(1, True), (3, False)])
@pytest.mark.parametrize(
    "layer",
    [
        AttentionLayer(4, 2, 16, 16, torch.float32, CPU, AttentionParams(0.25)),
        AttentionLayer(3, 1, 24, 12, torch.float32, CPU, AttentionParams(0.2, 70, 1.5, torch.tensor([0.5, -1.0, 3.0]))),
        AttentionLayer(1, 1, 32, 32, torch.float16, CPU, AttentionParams(0.2)),
    ],
)
def test_it_equals_plain_attention(layer, multiprocessors, tensor_cores):
    steps = [[(200, 1)], [(0, 1), (15, 2), (60, 6)], [(250, 10)], [(0, 33), (40, 1), (0, 1)]]
    with interpreted():
        check_kernel(TritonKernel(multiprocessors, tensor_cores), [layer], steps)


@pytest.mark.parametrize("tensor_cores", [True, False])
def test_wide_heads_go_in_pieces_and_equal_plain_attention(tensor_cores):
    layer = AttentionLayer(2, 1, 272, 264, torch.float32, CPU, AttentionParams(0.06))
    with interpreted(), watched_for_races() as races:
        check_kernel(TritonKernel(1, tensor_cores), [layer], [[(70, 1), (30, 9), (3, 2)]])
    assert not races


def batch_of(spans, size=None):
    """Each (start, size) is a work, and the rest of the batch is padding."""
    works = [Work(0, asking((0,)), [0] * (start + n), start, start + n, range(64)) for start, n in spans]
    size = size or sum(work.size for work in works)
    return Batch.over(BatchBuilder(64).pack(works, [True] * len(works), size)[0], size, 0, prefill=has_prefill(works))


def tiles_read(monkeypatch, kernel, batch, group=2, size=16):
    """For each launch that reads any tiles of values, how many each of its programs does. There is one key head."""
    cache, read = torch.zeros(1024, 1, size), defaultdict(Counter)
    with interpreted() as launches, monkeypatch.context() as patch:
        summed = tl.sum  # once for each tile

        def counted(*args):
            if launches[-1] == "attend_split":
                read[len(launches)][tuple(int(tl.program_id(axis).handle.data[0]) for axis in range(3))] += 1
            return summed(*args)

        patch.setattr(tl, "sum", counted)
        kernel(batch)(torch.zeros(len(batch.tokens), group, size), cache, cache, AttentionParams(1.0))
    return [list(programs.values()) for programs in read.values()]


def test_splits_follow_the_length_and_the_card(monkeypatch):
    small_card, large_card = TritonKernel(1, True), TritonKernel(40, True)
    assert tiles_read(monkeypatch, small_card, batch_of([(1023, 1)])) == [[4] * 8]
    assert tiles_read(monkeypatch, large_card, batch_of([(1023, 1)])) == [[2] * 16]
    assert tiles_read(monkeypatch, large_card, batch_of([(99, 1)])) == [[2] * 2]


def test_a_long_chat_is_split_as_finely_beside_a_prompt_and_padding_as_alone(monkeypatch):
    decodes, prompts = tiles_read(monkeypatch, TritonKernel(1, True), batch_of([(0, 64), (1023, 1)], 96))
    assert decodes == [4] * 8
    assert prompts == [1, 2]


@pytest.mark.parametrize("size", [5, 30])
def test_a_draft_or_a_short_turn_reads_its_history_once(size, monkeypatch):
    [programs] = tiles_read(monkeypatch, TritonKernel(2, True), batch_of([(1024 - size, size)]))
    assert len(programs) > 1 and sum(programs) == 1024 // 32


def test_at_head_size_512_eight_tokens_of_a_prompt_share_a_reading_of_their_history(monkeypatch):
    [programs] = tiles_read(monkeypatch, TritonKernel(1, True), batch_of([(48, 16)]), group=8, size=512)
    assert programs == [2] * 4  # two groups of tokens, and two halves of each value


def poisoned(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def test_a_graph_finds_its_decodes_and_prompts_anew_at_each_replay(monkeypatch):
    """Memory that no kernel wrote is NaN here, so padding must get its zeros, and no empty split may be read."""
    chance, params = torch.Generator().manual_seed(0), AttentionParams(0.25)
    query, keys, values = (torch.randn(*shape, 16, generator=chance) for shape in ((24, 4), (1040, 1), (1040, 1)))
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **how: poisoned(empty(*args, **how)))
    batch = replace(batch_of([], 24), blocks=torch.full((64,), 64), prefill=True)
    with interpreted(), watched_for_races() as races:
        replay = record_and_replay(lambda: TritonKernel(1, True)(batch)(query, keys, values, params))
        for spans in ([(150, 1), (3, 12), (70, 3)], [(290, 9)], [(0, 10), (20, 13), (140, 1)], [(5, 1)] * 9):
            step, used = batch_of(spans, 24), sum(size for _, size in spans)
            for name in ("positions", "last_visible", "offsets", "sizes", "tables", "blocks"):
                getattr(batch, name)[: len(getattr(step, name))] = getattr(step, name)
            portable = TileKernel(replace(step, tiles=torch.arange(128)))(query, keys, values, params)
            found = replay()
            torch.testing.assert_close(found[:used], portable[:used])
            assert not found[used:].any()
    assert not races


@pytest.mark.parametrize("prefill", [False, True])
def test_scratch_memory_does_not_grow_with_the_batch(prefill):
    """Llama-3.1-8B's heads on an H100."""

    def scratch(size):
        query, cache = torch.empty(size, 32, 128, dtype=torch.half, device="meta"), torch.empty(16, 8, 128).half()
        batch = replace(batch_of([], size), prefill=prefill)
        with mock.patch.object(triton.JITFunction, "run"), Operations() as run:
            TritonKernel(132, True)(batch)(query, cache, cache, AttentionParams(1.0))
        return sum(result.nbytes for *_, result in run.calls if getattr(result, "dtype", None) == torch.float32)

    assert 0 < scratch(16) == scratch(1024) < 12 << 20


def test_without_tensor_cores_long_chunks_go_to_torch():
    works = [Work(0, asking((0,)), [0] * size, 0, size, ()) for size in (1, 64, 65)]
    assert TritonKernel(40, False).takes(works, CPU) == [True, True, False]
    assert TritonKernel(40, True).takes(works, CPU) == [True] * 3


def test_triton_is_tried_even_when_the_portable_kernel_fails(monkeypatch):
    monkeypatch.setattr(TileKernel, "__call__", lambda _, query, *__: torch.zeros_like(query))
    model = small("llama", num_hidden_layers=1)
    assert runner_for(model).capabilities.name == "sequential"
    with as_on_a_gpu():
        runner = runner_for(model, runner="packed")
        assert isinstance(runner.eager.kernel, TritonKernel)
        assert_matches(model, serve(runner, [asking(text(9), 2)])[0])


def test_a_wrong_triton_kernel_leaves_the_portable_one_and_the_other_pieces(monkeypatch, caplog):
    monkeypatch.setattr(TritonKernel, "_attend", lambda _, __, ___, query, *____: torch.zeros_like(query))
    model = small("llama", num_hidden_layers=1)
    with as_on_a_gpu() as launches:
        runner = runner_for(model, runner="packed")
        assert runner.eager.kernel is TileKernel and "Using the portable attention kernel" in caplog.text
        reason = "it differs from plain attention by 100.0%"
        assert parts(model, runner.eager)[0] == Part("attention", "plain torch", reason)
        launches.clear()
        assert_matches(model, serve(runner, [asking(text(9), 2)])[0])
    assert "turn_and_store" in launches


def test_a_kind_of_layer_that_fails_steps_down_alone(monkeypatch):
    attend = TritonKernel._attend

    def only_sliding(*args):
        if args[-1].window is None:
            raise RuntimeError("out of resource: shared memory")
        return attend(*args)

    monkeypatch.setattr(TritonKernel, "_attend", only_sliding)
    monkeypatch.setattr("handrail.runners.packed.build.fuse", lambda *_: None)  # the interpreter is slow
    model = small("gemma3_text", **FAMILIES["gemma3_text"] | {"num_attention_heads": 2, "num_key_value_heads": 1})
    with as_on_a_gpu() as launches:
        runner = captured_runner(model, record_and_replay, max_batch_size=1, speculation=False)
        attention = runner.capabilities.parts[0]
        assert runner.graphs
        launches.clear()
        assert_matches(model, serve(runner, [asking(text(WINDOW + 3), 3)], speculation=False)[0])
    assert launches.count("attend_split") == 2  # the two decodes, in one layer
    assert attention.in_use == "Triton in 1 of 2 layers, otherwise plain torch"
    assert "full-attention layers with heads of size 16, RuntimeError: out of resource" in attention.stepped_down


@pytest.mark.parametrize(("window", "applied"), [(None, 512), (4096, None)])
def test_a_kernel_that_is_wrong_only_on_long_histories_is_caught(window, applied):
    def wrong(batch):
        return lambda query, keys, values, how: TileKernel(batch)(query, keys, values, how._replace(window=applied))

    layers = [AttentionLayer(2, 1, 16, 16, torch.bfloat16, CPU, AttentionParams(0.25, window))]
    check_kernel(TileKernel, layers)
    with pytest.raises(UnsupportedError, match="differs from plain attention"):
        check_kernel(wrong, layers)
