"""Attention in plain torch, where a GPU's kernels or 16 bits would get it wrong."""

import pytest
import torch

from handrail.core.errors import LoadError
from handrail.core.runner import Work
from handrail.runners.packed import kernels
from handrail.runners.packed.batch import Batch, BatchBuilder, tiles_in
from handrail.runners.packed.kv_cache import AttentionParams
from tests.support.runners import WINDOW, asking, assert_matches, family, runner_for, serve, text


def misread_the_mask(monkeypatch, always):
    """As CUDA's memory-efficient kernel does for heads of stride 0: a block's lone query gets the mask's first row."""
    right = kernels.scaled_dot_product_attention

    def attention(query, keys, values, mask, scale):
        if type(mask) is torch.Tensor and len(mask) % 32 == 1 and (always or keys.stride(1) == 0):
            mask = torch.cat([mask[:-1], mask[:1]])
        return right(query, keys, values, mask, scale=scale)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", attention)


def test_a_mask_never_meets_heads_of_stride_0(monkeypatch):
    misread_the_mask(monkeypatch, always=False)
    model = family("mistral")
    assert WINDOW < 33
    assert_matches(model, serve(runner_for(model, runner="packed"), [asking(text(33))], [asking(text(65, 1))])[0])


def test_a_misread_mask_is_found_at_load(monkeypatch):
    misread_the_mask(monkeypatch, always=True)
    with pytest.raises(LoadError, match="past a sliding window"):
        runner_for(family("mistral"), runner="packed")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_biases_do_not_drown_the_scores(dtype):
    chance, length = torch.Generator().manual_seed(0), 48
    query, keys, values = (torch.randn(count, 2, 64, generator=chance) for count in (1, length, length))
    query[..., 0] = keys[..., 0] = 400  # adds 20,000 to every score, which changes no weight
    query, keys, values = (part.to(dtype) for part in (query, keys, values))
    weights = torch.einsum("qhd,khd->hqk", query.double() / 8, keys.double()).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, values.double())

    work = Work(0, asking((0,)), [0] * length, length - 1, length, [0, 1, 2])
    buffer, _ = BatchBuilder(3).pack([work], [True], 1)
    as_a_row = kernels.TileKernel(Batch.over(buffer, 1, tiles_in(work)))(query, keys, values, AttentionParams(1 / 8))
    no_sinks = torch.full((2,), -torch.inf)  # which torch's own attention cannot take
    as_a_chunk = kernels.attend_chunk(query, keys, values, AttentionParams(1 / 8, sinks=no_sinks))
    for found in (as_a_row, as_a_chunk):
        assert (found - expected).norm() < 0.02 * expected.norm()
