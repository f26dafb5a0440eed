"""The sampler's back end in NumPy. Each row is handled alone, so a batch changes nothing.

Seeded replies and resumed batch jobs depend on the tokens that a seed gives here: keep the arithmetic to the bit.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from handrail.core.engine_request import EngineRequest
from handrail.core.output import Token
from handrail.core.runner import RunnerOutput, Work
from handrail.core.sampling import SamplingParams
from handrail.runners.sampling.sampler import (
    MAX_LOGIT,
    MIN_LOGPROB,
    accept_draft,
    banned_token_ids,
    check_max_logit,
    inverse_temperature,
    needs_logprobs,
    repeatable_ids,
    uniform,
)

Logits = NDArray[np.float32]
Weights = NDArray[np.float32]  # probabilities, scaled so that the highest is 1

_CHUNK = 512
# Below this a weight is 0: exp and sums of subnormal numbers are very slow.
_LOWEST_EXPONENT = np.float32(-60)
_LOWEST_WEIGHT = np.exp(np.array([_LOWEST_EXPONENT]))[0]


def sample(work: Work, logits: Logits) -> RunnerOutput:
    """Return one work's output: tokens, prompt logprobs, a classifier's labels or an error.

    `logits` has `work.logit_rows` rows, and may be overwritten.
    """
    try:
        if work.samples and (classification := work.request.classification):
            return RunnerOutput(labels=classification.rank(logits[-1].tolist()))
        scores = prompt_logprobs(work, logits) if work.score else ()
        tokens = accept_draft(work, _sample_positions(work, logits)) if work.samples else ()
        return RunnerOutput(tokens, scores)
    except Exception as error:
        return RunnerOutput(error=error)


def prompt_logprobs(work: Work, logits: Logits, first_row: int = 0) -> tuple[Token, ...]:
    """Return the prompt token that follows each row of `logits`, with its logprob.

    `logits` holds consecutive rows of the work, starting at `first_row`.
    """
    following = work.token_ids[work.start + first_row + 1 : work.stop + 1]
    count = work.request.num_prompt_top_tokens
    return tuple(_scored(token, _log_softmax(row), count) for row, token in zip(logits, following, strict=False))


def _sample_positions(work: Work, logits: Logits) -> Iterator[Token]:
    """Yield a token for each position of the work, lazily, so that the rows after a rejected draft cost nothing."""
    for position, row in enumerate(logits[-1 - len(work.draft) :]):
        token_ids = [*work.token_ids, *work.draft[:position]] if position else work.token_ids
        yield _sample_position(row, work.request, token_ids)


def _sample_position(logits: Logits, request: EngineRequest, token_ids: Sequence[int]) -> Token:
    params = request.params
    logprobs = _log_softmax(logits) if needs_logprobs(params) else None
    apply_penalties(logits, request, token_ids)
    best = int(logits.argmax())  # the first NaN, if there is one
    check_max_logit(float(logits[best]))
    token = best if params.greedy else random_sample(logits, best, params, len(token_ids))
    return Token(token) if logprobs is None else _scored(token, logprobs, params.top_n_tokens)


def _scored(token: int, logprobs: Logits, num_top_tokens: int) -> Token:
    return Token(token, float(logprobs[token]), _top_logprobs(logprobs, num_top_tokens))


def _log_softmax(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):
        shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return np.maximum(shifted, np.float32(MIN_LOGPROB), out=shifted)


def _top_logprobs(logprobs: Logits, count: int) -> tuple[Token, ...]:
    if not count:
        return ()
    count = min(count, len(logprobs))
    ids = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    ids = ids[np.argsort(-logprobs[ids], kind="stable")[:count]]
    return tuple(map(Token, ids.tolist(), logprobs[ids].tolist()))


def apply_penalties(logits: Logits, request: EngineRequest, token_ids: Sequence[int]) -> None:
    """Apply logit biases, penalties, bans and the grammar's mask in place. `token_ids` is the prompt and the reply."""
    params = request.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
    if params.repetition_penalty != 1:  # as in transformers: multiplicative, and the prompt counts
        seen = repeatable_ids(token_ids, len(logits))
        values, penalty = logits[seen].astype(np.float64), params.repetition_penalty
        with np.errstate(over="ignore"):
            logits[seen] = np.where(values < 0, values * penalty, values / penalty).clip(-MAX_LOGIT, MAX_LOGIT)
    reply = token_ids[len(request.prompt_token_ids) :]
    # As in OpenAI's API: additive, and only the reply counts.
    if reply and (params.frequency_penalty or params.presence_penalty):
        used, counts = np.unique(reply, return_counts=True)
        logits[used] -= (counts * params.frequency_penalty + params.presence_penalty).astype(np.float32)
    if banned := banned_token_ids(request, token_ids, len(logits)):
        logits[banned] = -np.inf
    if request.constraint:
        np.putmask(logits, ~request.constraint.allowed(), -np.inf)


def random_sample(logits: Logits, best: int, params: SamplingParams, position: int) -> int:
    """Sample a token after temperature, top_k, top_p, min_p and typical_p, overwriting `logits`.

    `best` is the index of the highest logit, which must be finite. Tokens tied at a filter's threshold are all kept.
    """
    top, ids = logits[best], None
    if 0 < params.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -params.top_k)[-params.top_k])
        logits = logits[ids]
    weights = logits  # in place from here on: a pass over a large vocabulary costs less than allocating for it
    with np.errstate(over="ignore"):
        weights -= top
        weights *= np.float32(inverse_temperature(params))
    np.exp(weights.clip(_LOWEST_EXPONENT, 0, out=weights), out=weights)
    weights -= _LOWEST_WEIGHT
    if params.typical_p < 1:
        weights = _typical(_nucleus(weights, params), params.typical_p)
        index = _inverse_cdf(weights, _chunk_sums(weights), uniform(params.seed, position))
    else:
        index = _sample_nucleus(weights, params, position)
    return index if ids is None else int(ids[index])


def _sample_nucleus(weights: Weights, params: SamplingParams, position: int) -> int:
    """Sample an index under top_p and min_p by rejection sampling, which needs no sort.

    A token is in the nucleus if the likelier tokens add up to less than top_p. If a token is rejected, every token that
    is no likelier is outside the nucleus too, so each attempt about halves the mass that is left.
    """
    chunks = _chunk_sums(weights)
    limit = params.top_p * float(chunks.sum())
    if params.min_p:
        weights *= weights >= params.min_p  # the highest weight is 1
        chunks = _chunk_sums(weights)
    for attempt in itertools.count():
        index = _inverse_cdf(weights, chunks, uniform(params.seed, position, attempt))
        if params.top_p == 1 or weights[index] == 1:
            break
        weights *= weights > weights[index]
        chunks = _chunk_sums(weights)
        if chunks.sum() < limit:
            break
    return index


def _nucleus(weights: Weights, params: SamplingParams) -> Weights:
    floor = params.min_p
    if params.top_p < 1:
        falling = np.sort(weights)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        floor = max(floor, float(falling[mass.searchsorted(params.top_p * mass[-1])]))
    return weights * (weights >= floor)


def _typical(weights: Weights, typical_p: float) -> Weights:
    """Apply typical_p in place: keep the tokens whose surprise is nearest to the entropy, and zero the others."""
    ids = np.flatnonzero(weights)
    probs = weights[ids] / weights.sum(dtype=np.float64)
    surprise = -np.log(probs)
    distance = np.abs(surprise - (probs * surprise).sum())
    order = distance.argsort()
    mass = probs[order].cumsum()
    weights[ids[distance > distance[order[mass.searchsorted(typical_p * mass[-1])]]]] = 0
    return weights


def _chunk_sums(weights: Weights) -> Weights:
    return np.add.reduceat(weights, np.arange(0, len(weights), _CHUNK))


def _inverse_cdf(weights: Weights, chunks: Weights, fraction: float) -> int:
    """Return the index at which the cumulative weight passes `fraction` of the total.

    It finds the chunk first and then the index within it, because one long cumulative sum is slow.
    """
    chunk, fraction = _locate(chunks, fraction)
    return chunk * _CHUNK + _locate(weights[chunk * _CHUNK : (chunk + 1) * _CHUNK], fraction)[0]


def _locate(weights: Weights, fraction: float) -> tuple[int, float]:
    """Return the index at which the cumulative weight passes `fraction` of the total, and how far into that entry.

    The entry never has a weight of 0.
    """
    mass = weights.cumsum(dtype=np.float64)
    target = min(fraction * mass[-1], np.nextafter(mass[-1], 0))
    index = int(mass.searchsorted(target, side="right"))
    before = mass[index - 1] if index else 0.0
    return index, float((target - before) / (mass[index] - before))
