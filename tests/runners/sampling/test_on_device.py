"""The arithmetic of the device's sampler: its distributions, its slabs and what it costs."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from handrail.runners.sampling import host
from handrail.runners.sampling.on_device import Position, sample_positions, score_rows
from tests.support.requests import request_for
from tests.support.runners import Operations

pytestmark = pytest.mark.once

KINDS = [
    {},
    {"repetition_penalty": 1.3},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.3, "min_p": 0.01},
    {"temperature": 1.0, "top_p": 0.8, "top_k": 20, "top_n_tokens": 3},
    {"temperature": 1.0, "top_p": 0.05},
    {"temperature": 1.0, "typical_p": 0.5, "logit_bias": {3: 2.0}, "details": True},
]


def position(vocab_size, seed=0, **params):
    return Position.after((1, 2), request_for((1, 2), seed=seed, **params), vocab_size)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def tokens_of(logits, count, **params):
    positions = [position(len(logits), seed, **params) for seed in range(count)]
    return sample_positions(logits.expand(count, -1), positions)[:, 0].long()


@pytest.mark.parametrize(
    ("params", "least_kept"),
    [
        ({"top_p": 0.9}, 4000),
        ({"top_p": 0.4}, 1400),
        ({"top_p": 0.1}, 200),
        ({"top_p": 0.05}, 100),
        ({"top_p": 0.5, "top_k": 1000}, 400),
        ({"top_p": 0.6, "top_k": 3000}, 1500),
        ({"top_p": 0.5, "min_p": 0.1}, 1500),
        ({"top_p": 0.9, "min_p": 0.3}, 500),
    ],
)
def test_a_wide_nucleus_has_transformers_distribution(params, least_kept):
    logits, count = noise(6001), 2000
    warped = TemperatureLogitsWarper(2.5)(None, logits[None])
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        warped = warper(params[name])(None, warped) if name in params else warped
    probs, order = warped[0].softmax(-1).sort(descending=True)
    kept = int((probs > 0).sum())
    ranks = order.argsort()[tokens_of(logits, count, temperature=2.5, **params)]
    assert kept > least_kept and 0.99 * (kept - 1) <= ranks.max() < kept
    found = ranks.bincount(minlength=len(logits)).cumsum(0) / count
    assert (found - probs.cumsum(0)).abs().max() < 1.95 / count**0.5  # Kolmogorov's test, at the level 0.001


def test_the_token_that_crosses_top_p_is_kept_whole_with_its_ties():
    logits = torch.full((700,), -torch.inf)
    logits[[5, 300, 600, 699]] = torch.tensor([0.5, 0.2, 0.2, 0.1]).log()
    shares = tokens_of(logits, 3000, temperature=1.0, top_p=0.51).bincount(minlength=700) / 3000
    assert shares[[5, 300, 600]].tolist() == pytest.approx([5 / 9, 2 / 9, 2 / 9], abs=0.03)
    assert shares.count_nonzero() == 3


@pytest.mark.parametrize("params", [{}, {"top_k": 700}, {"min_p": 0.05}, {"typical_p": 0.7, "top_p": 0.9}])
def test_a_seed_gives_the_hosts_token_in_a_vocabulary_of_many_chunks(params):
    logits, params = 2 * noise(1500), {"temperature": 0.9, **params}
    expected = [
        host.random_sample(
            logits.numpy().copy(), int(logits.argmax()), position(1500, seed, **params).request.params, 2
        )
        for seed in range(100)
    ]
    assert tokens_of(logits, 100, **params).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_row_in_16_bits_among_others_gets_what_it_gets_alone_in_float32(dtype):
    kinds = [*np.random.default_rng(0).choice(KINDS, 150), *[KINDS[3]] * 70]
    positions = [position(600, seed, **kind) for seed, kind in enumerate(kinds)]
    logits = (2 * noise(len(kinds), 600)).to(dtype)
    table = sample_positions(logits.clone(), positions)
    for row, found, own in zip(logits, table, positions, strict=True):
        alone = sample_positions(row[None].float(), [own])[0]
        assert found[: min(3, len(alone))].tolist() == alone[:3].tolist()


@pytest.mark.parametrize("params", KINDS)
def test_a_row_that_is_not_finite_gets_a_token_of_the_vocabulary_and_spoils_no_other(params):
    logits = noise(6, 300)
    positions = [position(300, seed, **params) for seed in range(6)]
    expected = sample_positions(logits.clone(), positions)
    logits[0], logits[1], logits[2, 299], logits[3, 7] = torch.nan, -torch.inf, torch.nan, torch.inf
    with Operations() as run:
        table = sample_positions(logits, positions)
    assert not run.waits
    assert table[:, 0].min() >= 0 and table[:, 0].max() < 300 and not table[[0, 2, 3], 1].isfinite().any()
    assert table[4:].equal(expected[4:])


def test_rows_are_scored_in_float32():
    logits, tokens = noise(40, 300).bfloat16(), torch.arange(40)
    logprobs, table = logits.float().log_softmax(-1), score_rows(logits, tokens, 2)
    assert table[:, 0].tolist() == logprobs.diagonal().tolist()
    assert table[:, 3:].tolist() == logprobs.topk(2).values.tolist()
    assert logprobs.gather(1, table[:, 1:3].long()).tolist() == table[:, 3:].tolist()
    assert score_rows(logits[:0], tokens[:0], 2).shape == (0, 5)


def test_only_typical_p_and_a_tiny_top_p_sort_the_vocabulary():
    def widest_sort(**params):
        with Operations() as run:
            tokens_of(noise(2048), 2, temperature=1.0, **params)
        return max(args[0].shape[1] for op, args, _, _ in run.calls if op.overloadpacket.__name__ == "sort")

    assert widest_sort(top_p=0.9) == 10  # the draws
    assert widest_sort(top_p=0.01, top_k=9) == widest_sort(typical_p=0.5, top_k=9) == 9
    assert widest_sort(top_p=0.01) == widest_sort(typical_p=0.5) == 2048
