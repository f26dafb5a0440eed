"""The device sampler against the host's, on a CPU and, where there is one, on a GPU."""

import copy
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from handrail.core.runner import Work
from handrail.runners.sampling.device import DeviceSampling, sample_on_device, sample_on_host
from handrail.runners.transfers import Mark
from tests.support.requests import request_for
from tests.support.runners import Operations

pytestmark = pytest.mark.once

SIZE = 40
END = 2
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param


class Alternating:
    """A grammar: odd and even tokens in turn."""

    finished = False

    def __init__(self):
        self.taken = []

    def allowed(self):
        return np.arange(SIZE) % 2 == len(self.taken) % 2

    def advance(self, token):
        assert self.allowed()[token]
        self.taken.append(token)

    def fork(self):
        return copy.deepcopy(self)


def step(request, token_ids=None, draft=()):
    token_ids = token_ids or request.prompt_token_ids
    return Work(0, request, token_ids, len(token_ids) - 1, len(token_ids), (), draft)


def random_work(chance):
    options = {
        "temperature": [0.3, 1.0, 2.5, 1e-40],
        "top_k": [1, 5, 500],
        "min_p": [0.2, 1.0],
        "typical_p": [0.1, 0.8],
        "repetition_penalty": [0.5, 1.7],
        "frequency_penalty": [-0.5, 0.9],
        "presence_penalty": [1.2],
        "no_repeat_ngram_size": [1, 2],
        "logit_bias": [{3: 4.0, 7: -100.0}],
    }
    chosen = {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.45}
    if "typical_p" in chosen:  # alone, top_p spends the seed differently
        chosen["top_p"] = chance.choice([0.5, 0.9, 1.0])
    # The first id has no logit, like some image tokens.
    token_ids = (SIZE, *chance.choices(range(12), k=chance.randint(2, 11)))
    request = request_for(
        token_ids[:3],
        50,
        {END},
        seed=chance.getrandbits(64),
        **chosen,
        min_new_tokens=chance.choice([0, 20]),
        details=chance.random() < 0.3,
        top_n_tokens=chance.choice([0, 0, 3, 20]),
        constraint=chance.choice([None, Alternating()]),
    )
    kind = chance.random()
    if kind < 0.3:
        request = replace(request, num_prompt_top_tokens=len(token_ids) % 4)
        return Work(0, request, token_ids, 1, chance.randint(2, len(token_ids)), (), score=kind < 0.2)
    return step(request, token_ids, tuple(chance.choices(range(2, 6), k=chance.randint(0, 3))))


def test_batches_of_any_requests_get_the_hosts_outcomes(device):
    accepted = 0
    for seed in range(60):
        chance = random.Random(seed)
        works = [random_work(chance) for _ in range(chance.randint(1, 8))]
        twins = copy.deepcopy(works)
        logits = torch.randn(sum(w.logit_rows for w in works), SIZE, generator=torch.Generator().manual_seed(seed))
        logits[:, 2:6] += 3  # so that drafts are often right
        found, expected = sample_on_device(works, logits.to(device)), sample_on_host(twins, logits.clone())
        for work, twin, ours, theirs in zip(works, twins, found, expected, strict=True):
            assert ours.error is theirs.error is None
            assert [token.id for token in ours.tokens] == [token.id for token in theirs.tokens]
            scored = ((*output.prompt_logprobs, *output.tokens) for output in (ours, theirs))
            for one, other in zip(*scored, strict=True):
                assert one.logprob == pytest.approx(other.logprob, abs=1e-5)
                np.testing.assert_allclose(
                    *([(top.id, top.logprob) for top in each.top] for each in (one, other)), atol=1e-5
                )
            if work.request.constraint:
                assert work.request.constraint.taken == twin.request.constraint.taken
            accepted += len(ours.tokens) > 1
    assert accepted > 10


def test_top_p_has_the_right_distribution_and_a_seed_ignores_the_batch(device):
    logits = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15], device=device).log().expand(2000, -1)
    works = [step(request_for((1,), temperature=1.0, top_p=0.8, seed=seed)) for seed in range(2000)]
    sampled = [output.tokens[0].id for output in sample_on_device(works, logits)]
    shares = {token: count / 2000 for token, count in Counter(sampled).items()}
    assert shares == pytest.approx({1: 0.4 / 0.85, 3: 0.3 / 0.85, 4: 0.15 / 0.85}, abs=0.03)
    assert [sample_on_device([work], logits[:1])[0].tokens[0].id for work in works[:20]] == sampled[:20]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 3, "top_p": 0.9, "typical_p": 0.9}])
def test_a_failure_is_one_works_own(sampling, device):
    request = request_for((1,), 5, **sampling)
    outside = request_for((1,), 5, logit_bias={SIZE: 1.0}, **sampling)
    ruled_out = request_for((1,), 5, range(SIZE), min_new_tokens=1, **sampling)
    logits = torch.zeros(5, SIZE, device=device)
    logits[0, 5], logits[1, 5], logits[4, 9] = torch.nan, torch.inf, 50
    *failed, fine = sample_on_device([step(it) for it in (request, request, outside, ruled_out, request)], logits)
    for output, cause in zip(failed, ["not finite", "not finite", "outside the vocabulary", "ruled out"], strict=True):
        assert cause in str(output.error)
    assert fine.tokens[0].id == 9


def test_a_step_is_queued_without_a_wait_and_then_waits_once(monkeypatch):
    chance, waits = random.Random(1), []
    works = [random_work(chance) for _ in range(40)]
    monkeypatch.setattr(Mark, "wait", lambda mark: waits.append(mark))
    counts = [work.logit_rows for work in works]
    with Operations() as run, mock.patch.multiple(torch.Tensor, cpu=None, tolist=None, item=None):
        sampling = DeviceSampling(works, torch.randn(sum(counts), SIZE), [True] * len(works))
    assert (waits, run.waits) == ([], [])
    assert any(output.tokens for output in sampling.outputs())
    assert waits == [sampling.done]


def test_a_skipped_work_leaves_the_others_their_rows_and_its_grammar_as_it_was():
    requests = [replace(request_for((3, 4), 5), constraint=Alternating()) for _ in range(3)]
    works = [replace(step(request), sequence=number) for number, request in enumerate(requests)]
    sampling = DeviceSampling(works, torch.eye(SIZE)[[4, 6, 8]], [True, False, True])
    assert [[token.id for token in output.tokens] for output in sampling.outputs()] == [[4], [], [8]]
    assert [request.constraint.taken for request in requests] == [[4], [], [8]]
    assert (sampling.sampled.tokens.tolist(), sampling.sampled.rows) == ([4, 8], {0: 0, 2: 1})


def test_a_step_in_mid_prefill_still_waits_for_the_device(monkeypatch):
    waits = []
    monkeypatch.setattr(Mark, "wait", lambda mark: waits.append(mark))
    request = request_for((3, 4, 5), 1)
    [output] = sample_on_device([Work(0, request, request.prompt_token_ids, 0, 2, ())], torch.empty(0, SIZE))
    assert output.tokens == () and len(waits) == 1


@pytest.mark.parametrize("option", [{"top_p": 0.7}, {"typical_p": 0.6}])
def test_ties_at_the_edge_of_top_k_all_count(option, device):
    logits = torch.tensor([1.0, 3.0, 1.0, 2.0] + [1.0] * 8 + [0.0] * (SIZE - 12)).expand(60, -1)
    works = [step(request_for((1, 3), temperature=1.0, seed=seed, top_k=3, **option)) for seed in range(60)]
    found, expected = sample_on_device(works, logits.to(device)), sample_on_host(works, logits.clone())
    assert found == expected
    assert len({output.tokens for output in found}) > 3
