"""The host sampler's meaning in torch, for logits that stay on a GPU. A step reads one small tensor back.

A seed gives the same draw as on the host, except under `top_p` alone, where only the distribution is the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

import torch

from handrail.core.output import Token
from handrail.core.runner import Outcome, Work
from handrail.runners.device_rules import Row, draw_rows, penalise_rows, row_for, upload
from handrail.runners.sampler import no_token_error

_LOWEST = torch.finfo(torch.float32).min


@dataclass(slots=True)
class _Plan:
    """One work's share of the step. A drafted position is prepared as if the draft before it were accepted."""

    work: Work
    first: int  # its first row of logits
    following: Sequence[int] = ()  # the prompt tokens to score
    rows: list[Row] = field(default_factory=list)
    error: Exception | None = None


def sampler_bytes(rows: int, vocab_size: int) -> int:
    """A bound on the memory that sampling takes: sorts, 64-bit sums and their copies."""
    return max(rows, 64) * vocab_size * 64


@torch.inference_mode()
def sample_on_device(works: Sequence[Work], logits: torch.Tensor) -> list[Outcome]:
    """`logits` has each work's `logit_rows`, in order. No constraint advances until the device's part is over."""
    firsts = accumulate((work.logit_rows for work in works), initial=0)
    plans = [_plan(work, first, logits.shape[1]) for work, first in zip(works, firsts, strict=False)]
    picking = [plan.first + plan.work.logit_rows - 1 - len(plan.work.draft) for plan in plans]
    places = [first + index for plan, first in zip(plans, picking, strict=True) for index in range(len(plan.rows))]
    scored = [(plan.first + index, token) for plan in plans for index, token in enumerate(plan.following)]
    rows = [row for plan in plans for row in plan.rows]

    picks = _pick(logits[upload(places, logits)].float(), rows) if rows else logits.new_empty(0, 0, dtype=torch.double)
    results = [picks.flatten()]
    if scored:
        at, tokens = upload(scored, logits).T
        results.append(_logprobs(logits[at].float()).gather(1, tokens[:, None]).flatten().double())
    on_host = torch.cat(results).cpu()
    picked, scores = iter(on_host[: picks.numel()].view(picks.shape).tolist()), iter(on_host[picks.numel() :].tolist())
    return [_outcome(plan, list(islice(picked, len(plan.rows))), scores) for plan in plans]


def _plan(work: Work, first: int, vocab_size: int) -> _Plan:
    plan = _Plan(work, first, work.token_ids[work.start + 1 : work.stop + 1] if work.score else ())
    if not work.samples:
        return plan
    request, history = work.request, work.token_ids
    try:
        if request.constraint and work.draft:
            request = replace(request, constraint=request.constraint.fork())
        plan.rows.append(row_for(request, history, vocab_size))
        for drafted in work.draft:
            allowed = plan.rows[-1].allowed
            if drafted in request.eos_token_ids or (allowed is not None and not allowed[drafted]):
                break
            if request.constraint:
                request.constraint.advance(drafted)
            history = [*history, drafted]
            plan.rows.append(row_for(request, history, vocab_size))
    except Exception as error:
        if not plan.rows:  # a later row's failure is the draft's, and may never be reached
            plan.error = error
    return plan


def _pick(logits: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """For each row: the token and the best logit; then, if any asks, its logprob, the top ids and their logprobs."""
    asked = any(row.request.params.logprobs or row.request.params.top_n_tokens for row in rows)
    logprobs = _logprobs(logits) if asked else None
    penalise_rows(logits, rows)
    best, tokens = logits.max(-1)
    if drawn := [index for index, row in enumerate(rows) if not row.request.params.greedy]:
        at = upload(drawn, logits)
        tokens[at] = draw_rows(logits[at], best[at], [rows[index] for index in drawn])
    columns = [tokens[:, None], best[:, None]]
    if logprobs is not None:
        top = logprobs.topk(min(max(row.request.params.top_n_tokens for row in rows), logits.shape[1]))
        columns += [logprobs.gather(1, tokens[:, None]), top.indices, top.values]
    return torch.cat([column.double() for column in columns], dim=1)


def _logprobs(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).clamp_min(_LOWEST)  # JSON has no infinity


def _outcome(plan: _Plan, picks: list[list[float]], all_scores: Iterator[float]) -> Outcome:
    request, scores = plan.work.request, tuple(islice(all_scores, len(plan.following)))
    if plan.error:
        return Outcome(error=plan.error)
    tokens: list[Token] = []
    try:
        for (picked, best, *rest), drafted in zip(picks, (*plan.work.draft, None), strict=False):
            if not abs(best) < torch.inf:
                raise no_token_error(best)
            tokens.append(token := _token(int(picked), rest, request.params.logprobs, request.params.top_n_tokens))
            if request.constraint and token.id not in request.eos_token_ids:
                request.constraint.advance(token.id)
            if token.id != drafted:
                break
    except Exception as error:
        return Outcome(error=error)
    return Outcome(tuple(tokens), scores)


def _token(token: int, numbers: list[float], logprobs: bool, count: int) -> Token:
    if not logprobs and not count:
        return Token(token)
    width = len(numbers) // 2
    top = map(Token, map(int, numbers[1 : 1 + width]), numbers[1 + width :])
    return Token(token, numbers[0], tuple(sorted(top, key=lambda other: (-(other.logprob or 0), other.id))[:count]))
