"""From one work's logits to its outcome, on the host. Each row is handled alone, so a batch changes nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import EngineError
from handrail.core.output import Token
from handrail.core.request import Request
from handrail.core.runner import Outcome, Work
from handrail.runners.drawing import draw
from handrail.runners.penalties import penalise

Logits = NDArray[np.float32]


def sample(work: Work, logits: Logits) -> Outcome:
    """`logits` has `work.logit_rows` rows, and may be overwritten."""
    try:
        scores = prompt_logprobs(work, logits) if work.score else ()
        if not work.samples:
            return Outcome(prompt_logprobs=scores)
        # A drafted token is kept only if it is the very token that would have been picked without the draft.
        tokens: list[Token] = []
        history = work.token_ids
        for row, drafted in zip(logits[-1 - len(work.draft) :], (*work.draft, None), strict=True):
            tokens.append(token := _next_token(work.request, history, row))
            if token.id != drafted or token.id in work.request.eos_token_ids:
                break
            history = [*history, token.id]
        return Outcome(tuple(tokens), scores)
    except Exception as error:
        return Outcome(error=error)


def prompt_logprobs(work: Work, logits: Logits, first_row: int = 0) -> tuple[float, ...]:
    """Of the prompt token that follows each row. `logits` are the work's rows from `first_row` on, or some of them."""
    following = work.token_ids[work.start + first_row + 1 : work.stop + 1]
    return tuple(float(_log_softmax(row)[token]) for row, token in zip(logits, following, strict=False))


def _next_token(request: Request, history: Sequence[int], logits: Logits) -> Token:
    logprobs = _log_softmax(logits) if request.params.logprobs or request.params.top_n_tokens else None
    penalise(logits, request, history)
    best = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[best]):
        raise no_token_error(float(logits[best]))
    token = best if request.params.greedy else draw(logits, best, request.params, len(history))
    if request.constraint and token not in request.eos_token_ids:
        request.constraint.advance(token)
    if logprobs is None:
        return Token(token)
    return Token(token, float(logprobs[token]), _likeliest(logprobs, request.params.top_n_tokens))


def no_token_error(best_logit: float) -> EngineError:
    """Why no token can be picked, given that the highest logit is not finite."""
    if best_logit < 0:
        return EngineError("Every token is ruled out. Loosen no_repeat_ngram_size, min_new_tokens or the grammar.")
    return EngineError("The model's logits are not finite. Check the weights for NaN; in float16, try another dtype.")


def _log_softmax(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):
        shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return np.maximum(shifted, np.finfo(np.float32).min, out=shifted)  # JSON has no infinity


def _likeliest(logprobs: Logits, count: int) -> tuple[Token, ...]:
    if not count:
        return ()
    count = min(count, len(logprobs))
    ids = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    ids = ids[np.argsort(-logprobs[ids], kind="stable")[:count]]
    return tuple(map(Token, ids.tolist(), logprobs[ids].tolist()))
