"""The sampler's back end in torch, for logits that stay on a GPU. A step waits once, to read one small tensor back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

import numpy as np
import torch

from handrail.core.output import Token
from handrail.core.runner import RunnerOutput, Work
from handrail.core.sampling import SamplingParams
from handrail.runners.sampling import host
from handrail.runners.sampling.on_device import Position, log_softmax, logprob_columns, sample_positions
from handrail.runners.sampling.sampler import (
    accept_draft,
    check_max_logit,
    needs_logprobs,
)
from handrail.runners.transfers import upload


@dataclass(slots=True)
class _Plan:
    """What to sample and score for one work of the step."""

    work: Work
    scored: Sequence[int]  # the prompt tokens whose logprobs are asked for
    positions: list[Position] = field(default_factory=list)
    error: Exception | None = None


@torch.inference_mode()
def sample_on_device(works: Sequence[Work], logits: torch.Tensor) -> list[RunnerOutput]:
    """Sample and score every work on the device, and return an output for each.

    `logits` has each work's `logit_rows`, in order. No constraint advances until the device has finished, so a step
    that fails there can be retried.
    """
    plans = [_plan(work, logits.shape[1]) for work in works]
    positions = [position for plan in plans for position in plan.positions]
    sampled_rows: list[int] = []
    scored: list[tuple[int, int]] = []  # a row, and the prompt token that follows it
    first = 0
    for plan in plans:
        last_token = first + plan.work.logit_rows - 1 - len(plan.work.draft)
        sampled_rows += range(last_token, last_token + len(plan.positions))
        scored += enumerate(plan.scored, first)
        first += plan.work.logit_rows

    table = score_table = logits.new_empty(0, 0, dtype=torch.double)
    if positions:
        table = sample_positions(logits[upload(sampled_rows, logits.device)].float(), positions)
    if scored:
        rows, tokens = upload(scored, logits.device).T
        num_top_tokens = max(plan.work.request.num_prompt_top_tokens for plan in plans if plan.scored)
        score_table = logprob_columns(log_softmax(logits[rows].float()), tokens, num_top_tokens)
    # The extra zero makes the copy wait for the device even if nothing was sampled. The scheduler needs the true time
    # of a step in mid-prefill too.
    on_host = torch.cat([table.flatten(), score_table.flatten(), table.new_zeros(1)]).cpu()

    samples = iter(on_host[: table.numel()].view(table.shape).tolist())
    scores = iter(on_host[table.numel() : -1].view(score_table.shape).tolist())
    return [_output(plan, samples, scores) for plan in plans]


def _plan(work: Work, vocab_size: int) -> _Plan:
    """Prepare a work's positions for sampling.

    All positions are sampled at once, so each is prepared as if the drafted tokens before it were accepted.
    """
    plan = _Plan(work, work.token_ids[work.start + 1 : work.stop + 1] if work.score else ())
    if not work.samples:
        return plan
    request, token_ids = work.request, work.token_ids
    try:
        if request.constraint and work.draft:
            request = replace(request, constraint=request.constraint.fork())
        plan.positions.append(Position.after(token_ids, request, vocab_size))
        for drafted in work.draft:
            allowed = plan.positions[-1].allowed
            if drafted in request.eos_token_ids or (allowed is not None and not allowed[drafted]):
                break
            if request.constraint:
                request.constraint.advance(drafted)
            token_ids = [*token_ids, drafted]
            plan.positions.append(Position.after(token_ids, request, vocab_size))
    except Exception as error:
        if not plan.positions:  # a failure at a later position only shortens the draft
            plan.error = error
    return plan


def _output(plan: _Plan, all_samples: Iterator[list[float]], all_scores: Iterator[list[float]]) -> RunnerOutput:
    """Consume one work's rows from the step's two iterators of results, and build the work's output."""
    samples = list(islice(all_samples, len(plan.positions)))
    scores = tuple(_scored(token, next(all_scores), plan.work.request.num_prompt_top_tokens) for token in plan.scored)
    if plan.error:
        return RunnerOutput(error=plan.error)
    try:
        sampled = (_read_token(row, plan.work.request.params) for row in samples)
        return RunnerOutput(accept_draft(plan.work, sampled), scores)
    except Exception as error:
        return RunnerOutput(error=error)


def _read_token(row: list[float], params: SamplingParams) -> Token:
    """Convert a row of `sample_positions` to a `Token`. Raise `EngineError` if its highest logit is not finite."""
    token, max_logit, *rest = row
    check_max_logit(max_logit)
    return _scored(int(token), rest, params.top_n_tokens) if needs_logprobs(params) else Token(int(token))


def _scored(token: int, row: list[float], num_top_tokens: int) -> Token:
    """Build a `Token` with its logprob and top alternatives from a row of `logprob_columns`."""
    logprob, *top = row
    ids, logprobs = top[: len(top) // 2], top[len(top) // 2 :]
    ranked = sorted(map(Token, map(int, ids), logprobs), key=lambda other: (-(other.logprob or 0), other.id))
    return Token(token, logprob, tuple(ranked[:num_top_tokens]))


def sample_on_host(works: Sequence[Work], logits: torch.Tensor) -> list[RunnerOutput]:
    """Copy a step's logits to the host, and sample there. `logits` has each work's `logit_rows`, in order."""
    ends = list(accumulate(work.logit_rows for work in works))
    parts = np.split(logits.float().cpu().numpy(), ends[:-1])
    return [host.sample(work, rows) for work, rows in zip(works, parts, strict=True)]
