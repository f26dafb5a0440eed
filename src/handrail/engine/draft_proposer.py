"""Speculative decoding with a draft model: a second runner decodes ahead, and the target checks its tokens in one step.

The draft samples with the request's own params and seed, so it makes the target's random draws.
"""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from handrail.core.engine_request import Constraint, EngineRequest
from handrail.core.errors import DeviceLostError
from handrail.core.runner import DraftModel, RunnerCapabilities, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.engine.cache_manager import Allocation, CacheManager
from handrail.engine.draft_policy import AcceptanceRate, DraftPolicy
from handrail.engine.pacer import PrefillPacer
from handrail.engine.scheduler import ScheduledBatch, Scheduler
from handrail.engine.sequence import SequenceState
from handrail.engine.step_times import StepTimes

_RETRY_SHARE = 0.015  # the share of time spent retrying a draft model that does not pay, in case it now does
_PREFILL_PER_TOKEN = 32  # the draft model prefills at most this many tokens for each token left to generate

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Draft:
    """The tokens that the draft model proposes for one sequence in one step."""

    sequence: SequenceState
    work: Work  # for the draft model: the tokens that it has yet to read, with room reserved for the draft
    limit: int
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    # The chance that the first 0, 1, 2... tokens are all accepted.
    chances: list[float] = field(default_factory=lambda: [1.0])
    num_fed: int = 0  # the length that the draft model has read

    def next_work(self) -> Work:
        work, stop = self.work, self.work.stop + len(self.token_ids)
        if not self.token_ids:
            return replace(work, draft=(), state_targets=tuple(each for each in work.state_targets if each[0] <= stop))
        states = dict(work.state_targets)
        return replace(
            work,
            token_ids=[*work.token_ids, *self.token_ids],
            start=stop - 1,
            stop=stop,
            draft=(),
            copy=None,
            window_copy=None,
            state_source=states.get(stop - 1),
            state_targets=((stop, states[stop]),) if states else (),
        )


class DraftProposer:
    """The proposer that runs a draft model before each decoding step, when that is likely to save time.

    A draft model that is a lighter copy of the target shares the target's KV cache. Any other model has its own cache,
    which is brought up to date for a sequence only when that sequence is about to be drafted for.
    """

    def __init__(self, model: DraftModel, target: RunnerCapabilities, scheduler: Scheduler, settings: Settings) -> None:
        self._model = model
        self._target_cache = target_cache = scheduler.cache
        capabilities = model.runner.capabilities
        self._cache = target_cache if model.shares_cache else CacheManager(capabilities, settings, has_draft_model=True)
        self._pacer = PrefillPacer(capabilities)
        self.max_sequences = target.speculative_budget - 1
        self._max_rows = min(2 * target.speculative_budget, target.max_batched_tokens)
        self._allocations: dict[SequenceState, Allocation] = {}  # in a cache of the draft model's own
        self._drafts: list[_Draft] = []
        self._acceptance, self._target_times = AcceptanceRate(), scheduler.step_times
        self._draft_times = StepTimes(capabilities.speculative_budget, capabilities.step_seconds)
        self._steps_without = 0
        self._has_failed = False

    def propose(self, batch: ScheduledBatch) -> ScheduledBatch:
        """Return `batch` with the model's drafts in place of any that they are likely to beat. Then call `update`."""
        if len(batch) > self.max_sequences or not self._target_times or not _only_decodes(batch):
            return batch
        candidates = [sequence for sequence, _ in batch if self._can_draft(sequence)]
        others = [work for sequence, work in batch if sequence not in candidates]
        rows = len(candidates) + sum(work.size for work in others)
        if not candidates or (limit := (self._max_rows - rows) // len(candidates)) < 1:
            return batch
        rates = [self._acceptance.chance(sequence.request.params.greedy) for sequence in candidates]
        draft_seconds = self._draft_times.estimate(len(candidates))[-1] if self._draft_times else 0.0
        target_seconds = self._target_times.estimate(self._max_rows)
        policy = DraftPolicy(target_seconds, draft_seconds, rows, rates)
        looked_up = [sequence.draft_chances for sequence in candidates]
        if any(looked_up) and not policy.beats(looked_up, rows):
            return batch
        self._steps_without += 1
        trial = not self._draft_times or not policy.goes_on(rows, [1.0] * len(rates), rates)
        if trial:
            cost = draft_seconds + target_seconds[rows + 1] - target_seconds[rows]
            if self._draft_times and (
                len(batch) > 1 or cost > _RETRY_SHARE * self._steps_without * target_seconds[rows]
            ):
                return batch
            limit = 1
        self._steps_without = 0
        self._drafts = [draft for sequence in candidates if (draft := self._begin(sequence, limit, len(batch)))]
        self._decode(policy, rows, keep_all=trial)
        works = {
            draft.sequence: self._target_cache.work(draft.sequence.allocation, 1, draft.token_ids)
            for draft in self._drafts
            if draft.token_ids
        }
        return [(sequence, works.get(sequence, work)) for sequence, work in batch]

    def update(self, batch: ScheduledBatch, outputs: list[RunnerOutput]) -> None:
        """Record which drafts were accepted, and advance the draft model's own cache past them."""
        tokens = {
            sequence: [token.id for token in output.tokens]
            for (sequence, _), output in zip(batch, outputs, strict=True)
        }
        for draft in self._drafts:
            accepted = 0
            for drafted, confidence, token in zip(
                draft.token_ids, draft.confidences, tokens[draft.sequence], strict=False
            ):
                self._acceptance.record(draft.sequence.request.params.greedy, confidence, drafted == token)
                accepted += drafted == token
            if allocation := self._allocations.get(draft.sequence):
                allocation.token_ids += draft.token_ids[:accepted]
                self._cache.advance(allocation, min(draft.num_fed, len(allocation.token_ids)))
        self._drafts = []

    def release(self, sequence: SequenceState) -> None:
        if allocation := self._allocations.pop(sequence, None):
            self._cache.free(allocation)

    def close(self) -> None:
        self._model.runner.close()

    def _can_draft(self, sequence: SequenceState) -> bool:
        fits = len(sequence.token_ids) + self._max_rows < self._model.context_length
        is_paged = self._target_cache.is_paged(sequence.request)
        return is_paged and fits and sequence.num_tokens_left > 1

    def _begin(self, sequence: SequenceState, limit: int, num_decodes: int) -> _Draft | None:
        """Reserve room in both caches for a draft of up to `limit` tokens. Return None if the sequence cannot draft."""
        _, limit = self._target_cache.reserve(sequence.allocation, 1, min(limit, sequence.num_tokens_left - 1))
        if not limit:
            return None
        if self._model.shares_cache:
            work = self._cache.work(sequence.allocation, 1, [0] * limit)
        elif allocation := self._catch_up(sequence, num_decodes):
            size, fed = self._cache.reserve(allocation, allocation.num_uncomputed_tokens, limit - 1)
            work, limit = self._cache.work(allocation, size, [0] * fed), fed + 1  # the last token is not fed
        else:
            return None
        return _Draft(sequence, replace(work, request=self._request(sequence.request)), limit)

    def _catch_up(self, sequence: SequenceState, num_decodes: int) -> Allocation | None:
        """Prefill one chunk of the sequence in the draft model's own cache, if that cache is behind.

        Return the sequence's allocation there once at most two tokens are left to read, and otherwise None.
        """
        allocation = self._allocations.get(sequence) or Allocation(
            sequence.id, self._draft_inputs(sequence.request), []
        )
        # A token outside the draft model's vocabulary, such as one that the fine-tune added, is read as token 0.
        unread = sequence.token_ids[len(allocation.token_ids) :]
        allocation.token_ids += [token if token < self._model.vocab_size else 0 for token in unread]
        if sequence not in self._allocations:
            match = self._cache.match(allocation)
            worthwhile = len(unread) - match.length <= _PREFILL_PER_TOKEN * sequence.num_tokens_left
            if not worthwhile or not self._cache.start(allocation, match):
                return None
            self._allocations[sequence] = allocation
        if self._cache.is_outgrown(allocation) or not self._cache.make_room(allocation):
            self.release(sequence)
            return None
        if (behind := allocation.num_uncomputed_tokens - 1) > 1:
            size, _ = self._cache.reserve(allocation, min(behind, max(1, self._pacer.prefill_budget(num_decodes))))
            began = time.perf_counter()
            [output] = self._run([work := self._cache.work(allocation, size)])
            self._pacer.record(size, time.perf_counter() - began, has_prefill=True)
            if output.error:
                self.release(sequence)
                return None
            self._cache.advance(allocation, work.stop)
        return allocation if allocation.num_uncomputed_tokens <= 2 and self._cache.make_room(allocation) else None

    def _decode(self, policy: DraftPolicy, rows: int, keep_all: bool) -> None:
        active = self._drafts
        while active:
            works = [draft.next_work() for draft in active]
            began = time.perf_counter()
            outputs = self._run(works)
            self._draft_times.record(len(works), time.perf_counter() - began)
            extended = []
            for draft, work, output in zip(active, works, outputs, strict=True):
                draft.num_fed = work.stop
                if output.error:
                    self.release(draft.sequence)
                if output.tokens and self._extend(draft, output):
                    rows += 1
                    extended.append(draft)
                else:
                    self._acceptance.record(draft.work.request.params.greedy, 0.0, accepted=False)
            active = [
                draft
                for draft in extended
                if len(draft.token_ids) < draft.limit and draft.token_ids[-1] not in draft.work.request.eos_token_ids
            ]
            rates = [self._acceptance.chance(draft.work.request.params.greedy) for draft in active]
            if active and not policy.goes_on(rows, [draft.chances[-1] for draft in active], rates):
                break
        for draft in () if keep_all else self._drafts:
            while draft.token_ids and not policy.keeps(rows, draft.chances[len(draft.token_ids)]):
                draft.token_ids.pop()
                rows -= 1

    def _extend(self, draft: _Draft, output: RunnerOutput) -> bool:
        [token] = output.tokens
        if token.id >= self._model.target_vocab_size:
            return False
        confidence = math.exp(token.logprob or 0.0)
        draft.token_ids.append(token.id)
        draft.confidences.append(confidence)
        draft.chances.append(draft.chances[-1] * self._acceptance.chance(draft.work.request.params.greedy, confidence))
        return True

    def _run(self, works: list[Work]) -> list[RunnerOutput]:
        """Run one step of the draft model.

        Any failure but a lost device becomes an error output, and ends no request.
        """
        try:
            return self._model.runner.run(works)
        except DeviceLostError:
            raise
        except Exception as error:
            if not self._has_failed:
                logger.warning("The draft model failed a step. Such steps go on without it: %r", error)
            self._has_failed = True
            return [RunnerOutput(error=error)] * len(works)

    def _draft_inputs(self, request: EngineRequest) -> EngineRequest:
        """Return the request without its adapter and images, unless the draft model is a copy of the target.

        Both are made for the target's layers, which another model does not have.
        """
        if self._model.shares_cache:
            return request
        return replace(request, adapter=None, image_spans=(), rope_positions=None)

    def _request(self, request: EngineRequest) -> EngineRequest:
        """Return the request that the draft model samples with.

        It names only tokens in the draft model's vocabulary, asks for logprobs to use as confidences, and has a fork of
        the constraint, which can run ahead of the target's.
        """
        size = self._model.vocab_size
        bias = {token: value for token, value in request.params.logit_bias.items() if token < size}
        return replace(
            self._draft_inputs(request),
            params=request.params.replace(logit_bias=bias, details=True, top_n_tokens=0),
            eos_token_ids=frozenset(token for token in request.eos_token_ids if token < size),
            constraint=request.constraint and _Resized(request.constraint.fork(), size),
        )


def _only_decodes(batch: ScheduledBatch) -> bool:
    return all(work.samples and work.stop - work.start == 1 and not work.score for _, work in batch)


@dataclass(frozen=True, slots=True)
class _Resized:
    """A constraint whose mask is cut or padded to the size of the draft model's vocabulary."""

    inner: Constraint
    vocab_size: int

    @property
    def finished(self) -> bool:
        return self.inner.finished

    def allowed(self) -> NDArray[np.bool_]:
        mask = self.inner.allowed()[: self.vocab_size]
        return np.pad(mask, (0, self.vocab_size - len(mask)))

    def advance(self, token: int) -> None:
        self.inner.advance(token)

    def forced(self) -> list[int]:
        return self.inner.forced()

    def fork(self) -> Self:
        return replace(self, inner=self.inner.fork())
