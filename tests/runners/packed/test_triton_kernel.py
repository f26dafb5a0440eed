"""The Triton attention kernel, in the interpreter."""

import pytest
import torch

from handrail.core.runner import Work
from handrail.runners import UnsupportedError
from handrail.runners.packed.batch import Batch, BatchBuilder, has_prefill
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams
from handrail.runners.packed.self_check import check_kernel
from tests.support.runners import as_on_a_gpu, asking, assert_matches, runner_for, serve, small, text
from tests.support.triton import interpreted, tl

from handrail.runners.packed.triton_kernel import TritonKernel  # isort: skip  # after the skip for want of Triton

pytestmark = pytest.mark.once

CPU = torch.device("cpu")


@pytest.mark.parametrize("multiprocessors", [1, 3])
@pytest.mark.parametrize(
    "layer",
    [
        AttentionLayer(4, 2, 16, 16, torch.float32, CPU, AttentionParams(0.25)),
        AttentionLayer(3, 1, 24, 12, torch.float32, CPU, AttentionParams(0.2, 70, 1.5, torch.tensor([0.5, -1.0, 3.0]))),
        AttentionLayer(1, 1, 32, 32, torch.float16, CPU, AttentionParams(0.2)),
    ],
)
def test_it_equals_plain_attention(layer, multiprocessors):
    steps = [[(200, 1)], [(0, 1), (15, 2), (60, 6)], [(250, 10)], [(0, 33), (40, 1), (0, 1)]]
    with interpreted():
        check_kernel(TritonKernel(multiprocessors, tensor_cores=True), [layer], steps)


def tiles_read(monkeypatch, kernel, start, size):
    """By each program that reads any, for a work with two query heads on one key head."""
    work = Work(0, asking((0,)), [0] * (start + size), start, start + size, range(64))
    batch = Batch.over(BatchBuilder(64).pack([work], [True], size)[0], size, 0, prefill=has_prefill([work]))
    cache, read = torch.zeros(1024, 1, 16), {}
    with interpreted(), monkeypatch.context() as patch:
        transposed = tl.trans  # once for each tile of keys

        def counted(tile):
            program = tuple(int(tl.program_id(axis).handle.data[0]) for axis in range(3))
            read[program] = read.get(program, 0) + 1
            return transposed(tile)

        patch.setattr(tl, "trans", counted)
        kernel(batch)(torch.zeros(size, 2, 16), cache, cache, AttentionParams(1.0))
    return list(read.values())


def test_splits_follow_the_length_and_the_card(monkeypatch):
    small_card, large_card = TritonKernel(1, True), TritonKernel(40, True)
    assert tiles_read(monkeypatch, small_card, 1023, 1) == [4] * 8
    assert tiles_read(monkeypatch, large_card, 1023, 1) == [2] * 16
    assert tiles_read(monkeypatch, large_card, 99, 1) == [2] * 2


@pytest.mark.parametrize("size", [5, 30])
def test_a_draft_or_a_short_turn_reads_its_history_once(size, monkeypatch):
    assert sum(tiles_read(monkeypatch, TritonKernel(40, True), 1024 - size, size)) == 1024 // 32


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
    monkeypatch.setattr(TritonKernel, "_attend", lambda _, __, query, *___: torch.zeros_like(query))
    model = small("llama", num_hidden_layers=1)
    with as_on_a_gpu() as launches:
        runner = runner_for(model, runner="packed")
        assert runner.eager.kernel is TileKernel and "Using the portable attention kernel" in caplog.text
        launches.clear()
        assert_matches(model, serve(runner, [asking(text(9), 2)])[0])
    assert "turn_and_store" in launches


@pytest.mark.parametrize(("window", "applied"), [(None, 512), (4096, None)])
def test_a_kernel_that_is_wrong_only_on_long_histories_is_caught(window, applied):
    def wrong(batch):
        return lambda query, keys, values, how: TileKernel(batch)(query, keys, values, how._replace(window=applied))

    layers = [AttentionLayer(2, 1, 16, 16, torch.bfloat16, CPU, AttentionParams(0.25, window))]
    check_kernel(TileKernel, layers)
    with pytest.raises(UnsupportedError, match="differs from plain attention"):
        check_kernel(wrong, layers)
