"""The rules that both sampling back ends share: which drafts are accepted, which tokens are banned, what a seed does.

A back end takes each position's logits through the same stages, in transformers' order: logit bias, penalties, bans and
the grammar's mask; then temperature, top_k, top_p, min_p and typical_p.
"""

import hashlib
import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import EngineError
from handrail.core.output import Token
from handrail.core.runner import Work
from handrail.core.sampling import SamplingParams

MAX_LOGIT = float(np.finfo(np.float32).max)
MIN_LOGPROB = -MAX_LOGIT  # JSON has no infinity


def accept_draft(work: Work, sampled: Iterable[Token]) -> tuple[Token, ...]:
    """Return the sampled tokens up to and including the first that differs from the draft, and advance the constraint.

    `sampled` has a token for each position, sampled as if the draft before it were right. A drafted token is accepted
    only if it is the very token that was sampled, so speculation changes no answer. An item of `sampled` is read only
    once the constraint has advanced to its position, so a back end may produce the items lazily.
    """
    request = work.request
    accepted = []
    for token, drafted in zip(sampled, (*work.draft, None), strict=False):
        accepted.append(token)
        if token.id in request.eos_token_ids:
            break
        if request.constraint:
            request.constraint.advance(token.id)
        if token.id != drafted:
            break
    return tuple(accepted)


def check_max_logit(max_logit: float) -> None:
    """Raise `EngineError` if the highest logit is not finite, because no token can then be sampled."""
    if max_logit == -math.inf:
        raise EngineError("Every token is ruled out. Loosen no_repeat_ngram_size, min_new_tokens or the grammar.")
    if not math.isfinite(max_logit):
        raise EngineError(
            "The model's logits are not finite. Check the weights for NaN; in float16, try another dtype."
        )


def uniform(seed: int, position: int, attempt: int = 0) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the arguments, not on batching or drafts."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, position, attempt), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def inverse_temperature(params: SamplingParams) -> float:
    """Return 1 / temperature, clamped so that in float32 it is neither 0 nor infinite."""
    return min(max(1 / params.temperature, 1e-30), 1e30)


def needs_logprobs(params: SamplingParams) -> bool:
    return params.logprobs or params.top_n_tokens > 0


def repeatable_ids(token_ids: Sequence[int], vocab_size: int) -> NDArray[np.int64]:
    """Return the ids that have a logit. A prompt's image token may have only an embedding."""
    ids = np.asarray(token_ids, np.int64)
    return ids[ids < vocab_size]


def banned_token_ids(request: EngineRequest, token_ids: Sequence[int], vocab_size: int) -> list[int]:
    """Return the ids that `no_repeat_ngram_size` and `min_new_tokens` forbid as the next token.

    Nothing is banned once the grammar is complete, so that the reply can end.
    """
    if not (request.params.no_repeat_ngram_size or request.params.min_new_tokens):
        return []
    completions = _ngram_completions(token_ids, request.params.no_repeat_ngram_size)
    banned = [token for token in completions if token < vocab_size]
    if len(token_ids) - len(request.prompt_token_ids) < request.params.min_new_tokens:
        banned += request.eos_token_ids
    return [] if banned and request.constraint and request.constraint.finished else banned


def _ngram_completions(token_ids: Sequence[int], size: int) -> list[int]:
    if not 0 < size <= len(token_ids):
        return []
    tokens = np.asarray(token_ids, np.int32)
    matches = np.ones(len(tokens) - size + 1, np.bool_)  # for each n-gram: whether it starts as the sequence ends
    for back in range(1, size):
        matches &= tokens[size - 1 - back : -back] == tokens[-back]
        if not matches.any():
            return []
    return list(np.unique(tokens[size - 1 :][matches]).tolist())
