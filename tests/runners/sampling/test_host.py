import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import InputError
from handrail.core.runner import Work
from handrail.core.sampling import SamplingParams
from handrail.runners.sampling.host import apply_penalties, random_sample, sample
from handrail.runners.sampling.sampler import banned_token_ids
from tests.support.requests import request_for

LOGITS = np.random.default_rng(0).normal(0, 1.5, 1200).astype(np.float32)
LOGITS[[3, 700, 1199]] += 5


def work_for(token_ids, draft=(), prompt=None, **options):
    request = request_for(token_ids[:prompt], 99, **options)
    return Work(0, request, token_ids, len(token_ids) - 1, len(token_ids), (), draft)


def chances_in_transformers(sampling):
    scores = torch.tensor(LOGITS)[None] / sampling.temperature
    warpers = [
        sampling.top_k and transformers.TopKLogitsWarper(sampling.top_k),
        sampling.top_p < 1 and transformers.TopPLogitsWarper(sampling.top_p),
        sampling.min_p and transformers.MinPLogitsWarper(sampling.min_p),
        sampling.typical_p < 1 and transformers.TypicalLogitsWarper(sampling.typical_p),
    ]
    for warper in filter(None, warpers):
        scores = warper(None, scores)
    return scores[0].softmax(-1).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.3},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"typical_p": 0.2},
        {"temperature": 1.4, "top_k": 100, "top_p": 0.6, "min_p": 0.1},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.5},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_transformers_samples(options):
    sampling, count = SamplingParams(**{"temperature": 1.0} | options), 2500
    sampled = [random_sample(LOGITS.copy(), int(LOGITS.argmax()), sampling, position) for position in range(count)]
    expected, found = chances_in_transformers(sampling), np.bincount(sampled, minlength=len(LOGITS)) / count
    assert not found[expected == 0].any()
    assert found[expected > 0.005].all()
    order = expected.argsort()
    assert np.abs((found - expected)[order].cumsum()).max() < 1.95 / count**0.5  # Kolmogorov-Smirnov at 0.1%


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [906, 327, 857, 1045, 573, 270]),
        ({"top_k": 40}, [898, 322, 838, 1040, 565, 262]),
        ({"top_p": 0.5}, [857, 666, 857, 999, 535, 887]),
        ({"min_p": 0.3}, [906, 333, 857, 1040, 573, 270]),
        ({"typical_p": 0.5}, [917, 322, 857, 1048, 573, 270]),
    ],
)
def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release(options, expected):
    logits = (np.arange(1200) * 37 % 101 / 10).astype(np.float32)
    params = SamplingParams(temperature=0.8, seed=7, **options)
    assert [random_sample(logits.copy(), int(logits.argmax()), params, position) for position in range(6)] == expected


def test_the_host_back_end_needs_no_torch():
    program = "import sys, handrail.runners.sampling.host; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e300])
def test_extreme_temperatures_keep_to_allowed_tokens(temperature):
    logits = np.array([0, -np.inf, 3, 1], np.float32)
    sampled = {
        random_sample(logits.copy(), 2, SamplingParams(temperature=temperature), position) for position in range(60)
    }
    assert sampled == ({2} if temperature < 1 else {0, 2, 3})


@given(st.lists(st.integers(0, 4), min_size=1, max_size=25), st.integers(1, 4), st.sampled_from([0.7, 1.3]))
def test_repetition_controls_equal_those_of_transformers(token_ids, size, penalty):
    logits, ids = LOGITS[:4].copy(), torch.tensor([token_ids])  # the id 4 has no logit, like some image tokens
    expected = transformers.RepetitionPenaltyLogitsProcessor(penalty)(ids, torch.tensor(LOGITS[:5])[None])
    expected = transformers.NoRepeatNGramLogitsProcessor(size)(ids, expected)[:, :4]
    sampling = SamplingParams(repetition_penalty=penalty, no_repeat_ngram_size=size)
    apply_penalties(logits, request_for(tuple(token_ids[:1]), 9, **sampling.given), token_ids)
    np.testing.assert_allclose(logits, expected[0], rtol=1e-6)


def test_the_longest_ngram_is_banned_and_a_longer_one_is_refused():
    token_ids = [1] * 1023 + [2] + [1] * 1022 + [3] + [1] * 1023
    request = request_for((1,), 9, no_repeat_ngram_size=1024)
    assert banned_token_ids(request, token_ids, 4) == [2]
    assert banned_token_ids(request, [1] * 32_000, 4) == [1]
    assert SamplingParams.parse({"no_repeat_ngram_size": 1024}).no_repeat_ngram_size == 1024
    with pytest.raises(InputError, match="no_repeat_ngram_size: .*1024"):
        SamplingParams.parse({"no_repeat_ngram_size": 16_000})


def test_openai_penalties_and_biases_add_and_ignore_the_prompt():
    logits = np.zeros(4, np.float32)
    sampling = SamplingParams(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={3: 2.0})
    apply_penalties(logits, request_for((0, 0), 9, **sampling.given), [0, 0, 1, 2, 1])
    assert logits.tolist() == [0, -1.25, -0.75, 2]


@pytest.mark.parametrize(("token_ids", "expected"), [([5, 6], 1), ([5, 6, 6], 0)])
def test_end_tokens_wait_for_min_new_tokens(token_ids, expected):
    work = work_for(token_ids, prompt=1, eos_token_ids=frozenset({0}), min_new_tokens=2)
    assert sample(work, np.array([[9, 1, 0]], np.float32)).tokens[0].id == expected


def test_logprobs_are_the_models_own():
    work = work_for([1], details=True, top_n_tokens=3, logit_bias={5: 100})
    [token], expected = sample(work, LOGITS[None].copy()).tokens, torch.tensor(LOGITS).log_softmax(-1)
    assert (token.id, token.logprob) == (5, pytest.approx(float(expected[5]), abs=1e-5))
    assert [other.id for other in token.top] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("wrong_at", [0, 2, None])
def test_a_draft_yields_what_single_steps_would(wrong_at):
    options = {"prompt": 2, "temperature": 1.0, "top_p": 0.9, "frequency_penalty": 2, "seed": 4}
    token_ids = [1, 2]
    for _ in range(4):
        token_ids.append(sample(work_for(token_ids, **options), LOGITS[None].copy()).tokens[0].id)
    draft = tuple(token + (place == wrong_at) for place, token in enumerate(token_ids[2:5]))
    output = sample(work_for([1, 2], draft, **options), np.tile(LOGITS, (4, 1)))
    assert [token.id for token in output.tokens] == token_ids[2:][: 4 if wrong_at is None else wrong_at + 1]


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "not finite"), (np.inf, "not finite"), (-np.inf, "ruled out")])
def test_unusable_logits_are_an_error_and_not_a_token(value, cause):
    output = sample(work_for([1]), np.array([[-np.inf, value]], np.float32))
    assert not output.tokens
    assert cause in str(output.error)
