"""What a request does to the logits before a token is picked: biases, penalties and bans."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from handrail.core.request import Request

_LARGEST = float(np.finfo(np.float32).max)


def penalise(logits: NDArray[np.float32], request: Request, history: Sequence[int]) -> None:
    """In place. `history` is the prompt and the reply so far."""
    sampling = request.params
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if sampling.repetition_penalty != 1:  # transformers': multiplicative, and the prompt counts
        seen = np.asarray(history)
        values, penalty = logits[seen].astype(np.float64), sampling.repetition_penalty
        with np.errstate(over="ignore"):
            logits[seen] = np.where(values < 0, values * penalty, values / penalty).clip(-_LARGEST, _LARGEST)
    reply = history[len(request.prompt_token_ids) :]
    if reply and (sampling.frequency_penalty or sampling.presence_penalty):  # OpenAI's: additive, the reply alone
        used, counts = np.unique(reply, return_counts=True)
        logits[used] -= (counts * sampling.frequency_penalty + sampling.presence_penalty).astype(np.float32)
    if banned := banned_tokens(request, history):
        logits[banned] = -np.inf
    if request.constraint:
        np.putmask(logits, ~request.constraint.allowed(), -np.inf)


def banned_tokens(request: Request, history: Sequence[int]) -> list[int]:
    """What `no_repeat_ngram_size` and `min_new_tokens` rule out next. A grammar that is complete may always end."""
    banned = _ngram_completions(history, request.params.no_repeat_ngram_size)
    if len(history) - len(request.prompt_token_ids) < request.params.min_new_tokens:
        banned += request.eos_token_ids
    return [] if banned and request.constraint and request.constraint.finished else banned


def _ngram_completions(history: Sequence[int], size: int) -> list[int]:
    if not 0 < size <= len(history):
        return []
    tokens = np.asarray(history, np.int32)
    matches = np.ones(len(tokens) - size + 1, np.bool_)  # for each n-gram: whether it starts as the history ends
    for back in range(1, size):
        matches &= tokens[size - 1 - back : -back] == tokens[-back]
        if not matches.any():
            return []
    return list(np.unique(tokens[size - 1 :][matches]).tolist())
