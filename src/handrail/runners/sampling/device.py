"""The sampler's back end in torch, for logits that stay on a GPU. A step waits once, to read its results back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import torch

from handrail.core.output import Token
from handrail.core.runner import RunnerOutput, Work
from handrail.core.sampling import SamplingParams
from handrail.runners.sampling import host
from handrail.runners.sampling.on_device import Position, sample_positions, score_rows
from handrail.runners.sampling.sampler import (
    accept_draft,
    check_max_logit,
    needs_logprobs,
)
from handrail.runners.transfers import Mark, upload


@dataclass(slots=True)
class _Plan:
    """What to sample and score for one work of the step."""

    work: Work
    scored: Sequence[int]  # the prompt tokens whose logprobs are asked for
    positions: list[Position] = field(default_factory=list)
    error: Exception | None = None


class Sampled(NamedTuple):
    """The tokens that a step sampled, which are still on the device."""

    tokens: torch.Tensor
    rows: Mapping[int, int]  # for each sequence, the place of its first token


class DeviceSampling:
    """The sampling and scoring of one step, which is queued on the device when this is made.

    No constraint advances until `outputs` is called, so a step that fails before that can be retried.
    """

    @torch.inference_mode()
    def __init__(self, works: Sequence[Work], logits: torch.Tensor, wanted: Sequence[bool]) -> None:
        """`logits` has each work's `logit_rows`, in order. A work that is not `wanted` is skipped."""
        device, vocab_size = logits.device, logits.shape[1]
        self._plans = [_plan(work, vocab_size) if each else None for work, each in zip(works, wanted, strict=True)]
        positions, rows, sampled_rows = list[Position](), dict[int, int](), list[int]()
        scored: list[tuple[int, int]] = []  # a row, and the prompt token that follows it
        for plan, stop in zip(self._plans, accumulate(work.logit_rows for work in works), strict=True):
            if plan and plan.positions:
                rows[plan.work.sequence], last_token = len(positions), stop - 1 - len(plan.work.draft)
                sampled_rows += range(last_token, last_token + len(plan.positions))
                positions += plan.positions
            if plan and plan.scored:
                scored += enumerate(plan.scored, stop - plan.work.logit_rows)

        tables = [logits.new_zeros(1, 1, dtype=torch.double)] * 2
        if scored:
            scored_rows, tokens = upload(scored, device).T
            most = max(plan.work.request.num_prompt_top_tokens for plan in self._plans if plan and plan.scored)
            tables[1] = score_rows(logits[scored_rows], tokens, most)
        if positions:
            own = logits if len(positions) == len(logits) else logits[upload(sampled_rows, device)]
            tables[0] = sample_positions(own, positions)
        self.sampled = Sampled(tables[0][:, 0].long(), rows)
        # A copy from a GPU that does not block goes to pinned memory, and is complete once `done` is reached.
        self._tables = [table.to("cpu", non_blocking=device.type == "cuda") for table in tables]
        self.done = Mark(device)

    def outputs(self) -> list[RunnerOutput]:
        """Wait for the device, and return an output for each work."""
        self.done.wait()
        samples, scores = (iter(table.tolist()) for table in self._tables)
        return [_output(plan, samples, scores) if plan else RunnerOutput() for plan in self._plans]


def sample_on_device(works: Sequence[Work], logits: torch.Tensor) -> list[RunnerOutput]:
    """Sample and score every work on the device. `logits` has each work's `logit_rows`, in order."""
    return DeviceSampling(works, logits, [True] * len(works)).outputs()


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
    most = plan.work.request.num_prompt_top_tokens
    scores = tuple(_scored(token, next(all_scores), most) for token in plan.scored) if plan.scored else ()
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
