"""The scheduler, which chooses each step's works: decodes first, then prefill chunks, and then drafts."""

from collections import deque
from itertools import cycle, islice

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import InputError
from handrail.core.runner import (
    BLOCK_SIZE,
    MAX_DRAFT,
    MAX_DRAFTED_ROWS,
    MAX_SCORED_ROWS,
    MEAN_DRAFT,
    PENDING,
    RunnerCapabilities,
    Work,
)
from handrail.core.sequences import common_length
from handrail.core.settings import Settings
from handrail.engine.block_pool import Block, PrefixMatch
from handrail.engine.cache_manager import WORTH_SHARING, Allocation, CacheManager
from handrail.engine.draft_policy import draft_gain, draft_lengths, least_chance
from handrail.engine.learned_tables import LearnedTables
from handrail.engine.lookup_proposer import Draft, LookupProposer, Openings
from handrail.engine.overlap import OverlapPolicy
from handrail.engine.pacer import PrefillPacer
from handrail.engine.sequence import SequenceState
from handrail.engine.step_times import StepTimes

# The most prompt tokens of a step that no caller waits for, as a caller who arrives must wait for that step.
_BACKGROUND_PREFILL = 16
# The most running sequences with `image_inputs`. They take turns, so more would gain no speed, and each has its own
# cache beside the runner's.
MAX_IMAGE_SEQUENCES = 4
_SURVEYED = 8  # how many sequences a step without drafts asks for one, to learn what drafts would gain
_NO_DRAFT = Draft()

ScheduledBatch = list[tuple[SequenceState, Work]]


class Scheduler:
    """The queues of waiting and running sequences, and the choice of what each step runs.

    `running` is in order of admission. Its oldest sequence is never preempted for room, and fits the cache alone, so
    there is always progress.
    """

    def __init__(self, capabilities: RunnerCapabilities, settings: Settings, has_draft_model: bool = False) -> None:
        self._capabilities = capabilities
        self._max_running = min(
            settings.max_batch_size,
            capabilities.max_batched_tokens,
            capabilities.max_sequences or capabilities.max_batched_tokens,
        )
        self._speculative_decoding = settings.speculation and capabilities.speculative_budget > 1
        self.cache = CacheManager(capabilities, settings, has_draft_model)
        self.pacer = PrefillPacer(capabilities)
        self.step_times = StepTimes(capabilities.speculative_budget, capabilities.step_seconds)
        self.overlap = OverlapPolicy(capabilities.step_seconds)
        self.learned = LearnedTables()
        self._openings = Openings()
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._steps = 0
        self._unconfirmed: set[Block] = set()  # the blocks of the running step's prompts, which may yet fail

    def check(self, request: EngineRequest) -> None:
        """Raise `InputError` if the request has an image that no step has room for. Safe to call from any thread."""
        for span in request.image_spans if self._capabilities.chunked_prefill else ():
            size = span.stop - span.start
            if span.bidirectional and (size > self._capabilities.max_batched_tokens or not self.cache.fits(span)):
                problem = f"has an image of {size:,} tokens, which must be read in one step, and no step has the room."
                raise InputError(request.field, f"{problem} Send a smaller image, or raise cache_tokens.")

    def look_past(self, batch: ScheduledBatch) -> None:
        """Move sequences past the step that is running, which has no draft, so that the next one can be scheduled.

        The device runs steps in order, so later steps may already count on what this one writes, and reuse what it
        releases. A token that it samples is `PENDING` until the engine has the step's outputs.
        """
        self._unconfirmed = set()
        for sequence, work in batch:
            if sequence.finished:
                continue
            if work.samples and sequence.num_tokens_left <= 1:
                sequence.in_last_step = True
                continue
            if work.samples:
                sequence.token_ids.append(PENDING)
            self.cache.advance(sequence.allocation, work.stop)
            if work.size > 1:
                self._unconfirmed.update(sequence.allocation.block_table[work.start // BLOCK_SIZE :])

    def make_room(self) -> list[SequenceState]:
        """Give each running sequence room for its next step, and return the sequences that were preempted.

        The newest sequences are preempted when the cache is full. So is any that has grown past `rope_switch`.
        """
        preempted = [sequence for sequence in self.running if self.cache.is_outgrown(sequence.allocation)]
        for sequence in reversed(preempted):
            self.remove(sequence)
            self.waiting.appendleft(sequence)
        for sequence in self.running:  # preemption removes items from the end of this list during the loop
            while not self.cache.make_room(sequence.allocation):
                preempted.append(victim := self.running[-1])
                self.remove(victim)
                self.waiting.appendleft(victim)
                if victim is sequence:
                    break
        return preempted

    def schedule(self, ahead: bool = False) -> ScheduledBatch:
        """Admit waiting sequences, and return the next step's works. Call `make_room` first.

        `ahead` says that a step is still running. No draft can then be made, as the latest tokens are unknown.
        The result may be empty if a newly admitted sequence needs another call of `make_room`.
        """
        self._admit(self._unconfirmed if ahead else set())
        self._steps += 1
        chosen = [sequence for sequence in self.running if not sequence.in_last_step]
        if self._capabilities.step_sequences:
            chosen = sorted(chosen, key=lambda sequence: sequence.last_step)[: self._capabilities.step_sequences]
        batch = self._batched([sequence for sequence in chosen if not sequence.request.image_inputs], ahead)
        # Sequences with `image_inputs` each need a forward pass of their own, so one of them joins each step.
        alone = [(each, inputs) for each in chosen if (inputs := each.request.image_inputs)]
        if alone:
            sequence, inputs = min(alone, key=lambda pair: pair[0].last_step)
            size = 1 if sequence.allocation.num_computed_tokens else len(inputs.token_ids)
            batch.append((sequence, self._work(sequence, size, _NO_DRAFT)))
        return batch

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence.allocation.block_table else self.waiting).remove(sequence)
        self.cache.free(sequence.allocation)

    def _batched(self, chosen: list[SequenceState], ahead: bool) -> ScheduledBatch:
        """Return the works of the sequences that can share a forward pass."""
        decodes, prefills = list[SequenceState](), list[SequenceState]()
        for sequence in chosen:
            (decodes if sequence.is_decoding else prefills).append(sequence)
        if whole := self._whole_span(prefills):
            chunks = [(whole, whole.allocation.min_step_size)]
            del decodes[self._capabilities.max_batched_tokens - whole.allocation.min_step_size :]
        else:
            chunks = self._prefill_chunks(prefills, len(decodes))
        fed = [*((sequence, 1) for sequence in decodes), *chunks]
        drafts = self._drafts(fed, ahead)
        return [(sequence, self._work(sequence, size, drafts.get(sequence, _NO_DRAFT))) for sequence, size in fed]

    def _admit(self, unconfirmed: set[Block]) -> None:
        """Start waiting sequences in order of arrival.

        One that waits for another to compute its prefix is passed over, and so is one beyond `MAX_IMAGE_SEQUENCES`.
        One whose prefix ends in an `unconfirmed` block waits for the outputs of the step that fills it.
        """
        deferred: list[SequenceState] = []
        while self.waiting and len(self.running) < self._max_running:
            sequence = self.waiting[0]
            if not _is_computing(sequence.awaited) and not self._waits_for_turn(sequence):
                match = self.cache.match(sequence.allocation, sequence.num_shareable_tokens)
                sequence.awaited = self._find_pending_prefix(sequence, match)
                if not sequence.awaited and unconfirmed.isdisjoint((*match.shared[-1:], match.source)):
                    if not self._start(sequence, match):
                        break
                    self.running.append(self.waiting.popleft())
                    continue
            deferred.append(self.waiting.popleft())
        self.waiting.extendleft(reversed(deferred))

    def _waits_for_turn(self, sequence: SequenceState) -> bool:
        others = (each for each in self.running if each.request.image_inputs)
        return bool(sequence.request.image_inputs) and len(list(others)) >= MAX_IMAGE_SEQUENCES

    def _find_pending_prefix(self, sequence: SequenceState, match: PrefixMatch) -> tuple[Allocation, int] | None:
        """Find a running sequence that is about to compute more of `sequence`'s prefix than the cache has.

        Return its allocation and the length of the common prefix, or None. It is told to keep a snapshot at that
        length.
        """
        own, stop = sequence.allocation, sequence.num_shareable_tokens
        cached = self.cache.resumable(match).length
        if not self.cache.shares(sequence.request) or stop < cached + WORTH_SHARING:
            return None
        upcoming = slice(cached, cached + WORTH_SHARING)
        for other in (
            each.allocation for each in self.running if not each.is_decoding and self.cache.is_paged(each.request)
        ):
            if other.cache_scope != own.cache_scope or other.cache_keys[upcoming] != own.cache_keys[upcoming]:
                continue
            length = common_length(own.cache_keys[:stop], other.cache_keys[:stop])
            if length >= cached + WORTH_SHARING and length > other.num_computed_tokens:
                other.snapshot_lengths.add(length)
                return other, length
        return None

    def _start(self, sequence: SequenceState, match: PrefixMatch) -> bool:
        if not self.cache.start(sequence.allocation, match):
            return False
        if sequence.first_scheduled_time is None:
            sequence.num_cached_tokens = sequence.allocation.num_computed_tokens
        request = sequence.request
        drafts = self._speculative_decoding and self.cache.is_paged(request)
        if drafts and sequence.proposer is None and sequence.num_tokens_left > 1:
            tables = [request.draft_table, self.learned.table_for(request) if request.learns_drafts else None]
            sequence.proposer = LookupProposer(request, list(filter(None, tables)), self._openings)
        return True

    def _whole_span(self, prefills: list[SequenceState]) -> SequenceState | None:
        """Return the oldest sequence that is at a bidirectional image span and has room to feed it in one step."""
        at_span = (
            each for each in prefills if each.allocation.min_step_size > 1 and self._capabilities.chunked_prefill
        )
        return next((sequence for sequence in at_span if self.cache.make_room(sequence.allocation)), None)

    def _prefill_chunks(self, prefills: list[SequenceState], num_decodes: int) -> list[tuple[SequenceState, int]]:
        """Divide the step's prefill budget, and return each chosen sequence with the size of its chunk.

        The shortest prompt goes first, so that a long one holds up nobody. A quarter of the budget is reserved for the
        oldest, so that it cannot starve.
        """
        if not prefills or not self._capabilities.chunked_prefill:
            return [(sequence, sequence.num_uncomputed_tokens) for sequence in prefills[:1]]
        budget, logprobs_budget = self.pacer.prefill_budget(num_decodes), MAX_SCORED_ROWS
        if all(sequence.request.is_background for sequence in prefills):
            budget = min(budget, _BACKGROUND_PREFILL)
        oldest = prefills[0]
        reserved = min(oldest.num_uncomputed_tokens, budget // 4)
        budget -= reserved
        chunks = []
        for sequence in sorted(prefills, key=lambda sequence: sequence.num_uncomputed_tokens):
            if sequence is oldest:
                budget += reserved
            size = min(sequence.num_uncomputed_tokens, budget)
            if span := sequence.allocation.next_span:
                size = min(size, max(0, span.start - sequence.allocation.num_computed_tokens))
            if (unscored := sequence.request.score_start - sequence.allocation.num_computed_tokens) > 0:
                size = min(size, unscored)
            elif sequence.needs_prompt_logprobs:
                size = min(size, logprobs_budget)
                logprobs_budget -= size
            if size:
                chunks.append((sequence, size))
                budget -= size
        return chunks

    def _drafts(self, fed: list[tuple[SequenceState, int]], ahead: bool) -> dict[SequenceState, Draft]:
        """Return the drafts that are worth their rows, in a step that feeds each sequence that many tokens.

        A prompt's last chunk gets one too, as many replies begin alike. If the step is scheduled `ahead`, there are
        none. Some sequences then stand for all in an estimate of what drafts would gain, and take turns at it.
        """
        if not self._speculative_decoding:
            return {}
        sampled = [each for each, size in fed if size == each.num_uncomputed_tokens and not each.needs_prompt_logprobs]
        rows = sum(size for _, size in fed)
        most = rows + max(MAX_DRAFT, MEAN_DRAFT * len(sampled))
        most = min(most, MAX_DRAFTED_ROWS, self._capabilities.max_batched_tokens)
        if most <= rows or not any(sequence.proposer for sequence in sampled):
            self.overlap.record_draft_gain(0.0)
            return {}
        seconds = self.step_times.estimate(most)
        least, stride = least_chance(seconds, len(sampled)), -(-len(sampled) // _SURVEYED) if ahead else 1
        drafts = [
            each.proposer.propose(min(MAX_DRAFT, each.num_tokens_left - 1), least) if each.proposer else _NO_DRAFT
            for each in sampled[self._steps % stride :: stride]
        ]
        chances = list(islice(cycle(draft.chances for draft in drafts), len(sampled)))
        lengths = draft_lengths(seconds, rows, chances)
        self.overlap.record_draft_gain(draft_gain(seconds, rows, chances, lengths))
        if ahead:
            return {}
        return {
            sequence: Draft(draft.token_ids[:length], draft.chances[:length])
            for sequence, draft, length in zip(sampled, drafts, lengths, strict=True)
        }

    def _work(self, sequence: SequenceState, size: int, draft: Draft) -> Work:
        sequence.last_step = self._steps
        size, drafted = self.cache.reserve(sequence.allocation, size, len(draft.token_ids))
        sequence.draft_chances = draft.chances[:drafted]
        stop = sequence.allocation.num_computed_tokens + size
        score = sequence.needs_prompt_logprobs and stop > sequence.request.score_start
        return self.cache.work(sequence.allocation, size, draft.token_ids[:drafted], score)


def _is_computing(awaited: tuple[Allocation, int] | None) -> bool:
    """Return whether the awaited sequence is still running and has not yet computed the awaited length."""
    return awaited is not None and bool(awaited[0].block_table) and awaited[0].num_computed_tokens < awaited[1]
