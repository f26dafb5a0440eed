"""Decides each step's works: running replies first, then drafts or prompt chunks in the room that is left."""

from collections import deque

from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities, Work
from handrail.core.settings import Settings
from handrail.engine.blocks import BlockPool, Match, blocks_for
from handrail.engine.drafts import NgramProposer
from handrail.engine.pacing import Pacer
from handrail.engine.sequence import SequenceState

_KEPT_TOKENS = 8192
# A prompt waits for another one to be read if that saves it this many tokens.
_WORTH_WAITING = 8
# Scoring needs a row of logits for each token, and a row can be 1 MB.
_SCORED_CHUNK = 64

Step = list[tuple[SequenceState, Work]]


class Scheduler:
    """`running` is in order of arrival. The oldest is never preempted and fits alone, so there is always progress."""

    def __init__(self, capabilities: RunnerCapabilities, settings: Settings) -> None:
        self._capabilities = capabilities
        self._max_running = min(
            settings.max_batch_size,
            capabilities.max_batched_tokens,
            capabilities.max_sequences or capabilities.max_batched_tokens,
        )
        self._shares = capabilities.paged and settings.prefix_cache
        self._drafts = capabilities.paged and settings.speculation
        kept = settings.prefix_cache_tokens or (None if capabilities.cache_reserved else _KEPT_TOKENS)
        self.pool = BlockPool(capabilities.num_blocks, blocks_for(kept) if kept else capabilities.num_blocks)
        self.pacer = Pacer(capabilities)
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._steps = 0

    def make_room(self) -> list[SequenceState]:
        """Give each running sequence a slot for its next token. Returns those preempted to find one."""
        preempted = []
        for sequence in self.running:  # shrinks from its end as we go
            while not self._grow(sequence, len(sequence.token_ids)):
                preempted.append(victim := self.running[-1])
                self.remove(victim)
                self.waiting.appendleft(victim)
                if victim is sequence:
                    break
        return preempted

    def schedule(self) -> Step:
        """Call `make_room` first. Empty only if there are no sequences."""
        self._admit()
        self._steps += 1
        chosen = self.running
        if self._capabilities.step_sequences:
            chosen = sorted(chosen, key=lambda sequence: sequence.last_step)[: self._capabilities.step_sequences]
        decoding = [sequence for sequence in chosen if sequence.decoding]
        chunks = self._chunks([sequence for sequence in chosen if not sequence.decoding], len(decoding))
        spare = (
            0
            if chunks
            else min(self._capabilities.speculative_budget, self._capabilities.max_batched_tokens) - len(decoding)
        )
        step = []
        for place, sequence in enumerate(decoding):
            draft = self._draft(sequence, -(-spare // (len(decoding) - place)))
            spare -= len(draft)
            step.append((sequence, self._work(sequence, 1, draft)))
        return step + [(sequence, self._work(sequence, size)) for sequence, size in chunks]

    def advance(self, sequence: SequenceState, computed: int) -> None:
        """A step has left the first `computed` tokens of the history in the cache."""
        self._drop_source(sequence)
        if self._shares:
            self.pool.publish(sequence.blocks, sequence.token_ids, sequence.num_computed_tokens, computed)
        sequence.num_computed_tokens = computed

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._drop_source(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed_tokens = [], 0

    def _admit(self) -> None:
        """First come, first served; a sequence starts with blocks for its whole history."""
        deferred: list[SequenceState] = []
        while self.waiting and len(self.running) + len(deferred) < self._max_running:
            sequence = self.waiting[0]
            # The last token is always fed, for its logits.
            shares = self._shares and not sequence.scoring
            match = self.pool.match(sequence.token_ids[:-1]) if shares else Match()
            if shares and self._being_read(sequence, match.length + _WORTH_WAITING):
                deferred.append(self.waiting.popleft())
            elif self._start(sequence, match):
                self.running.append(self.waiting.popleft())
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _being_read(self, sequence: SequenceState, length: int) -> bool:
        if length >= len(sequence.token_ids):
            return False
        prefix = sequence.token_ids[:length]
        reading = (
            other.token_ids for other in self.running if other.num_computed_tokens < length <= len(other.token_ids)
        )
        return any(other[length - 1] == prefix[-1] and other[:length] == prefix for other in reading)

    def _start(self, sequence: SequenceState, match: Match) -> bool:
        needed = blocks_for(len(sequence.token_ids)) - sum(block.ref_count > 0 for block in match.shared)
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        spare = self.pool.available - needed - len(self.running)
        if spare < 0:
            return False
        sequence.blocks = [self.pool.hold(block) for block in match.shared]
        sequence.num_computed_tokens = len(match.shared) * BLOCK_SIZE
        if match.source and spare:
            sequence.source, sequence.num_computed_tokens = self.pool.hold(match.source), match.length
        if sequence.started is None:
            sequence.cached_tokens = sequence.num_computed_tokens
        if self._drafts and sequence.proposer is None:
            sequence.proposer = NgramProposer(sequence.token_ids)
        return self._grow(sequence, len(sequence.token_ids))

    def _chunks(self, reading: list[SequenceState], decoding: int) -> list[tuple[SequenceState, int]]:
        """Shortest first, so that a long prompt holds up nobody; the oldest keeps a share, so that it ends too."""
        if not reading or not self._capabilities.chunked_prefill:
            return [(sequence, sequence.pending) for sequence in reading[:1]]
        budget = self.pacer.prompt_budget(decoding)
        kept = {reading[0]: min(reading[0].pending, budget // 4)}
        budget -= kept[reading[0]]
        chunks, scorable = [], _SCORED_CHUNK
        for sequence in sorted(reading, key=lambda sequence: sequence.pending):
            budget += kept.get(sequence, 0)
            if size := min(sequence.pending, budget, scorable if sequence.scoring else budget):
                chunks.append((sequence, size))
                budget -= size
                scorable -= size * sequence.scoring
        return chunks

    def _draft(self, sequence: SequenceState, rows: int) -> tuple[int, ...]:
        limit = min(rows, sequence.request.params.max_new_tokens - sequence.generated - 1)
        if limit <= 0 or sequence.proposer is None:
            return ()
        constraint = sequence.request.constraint
        draft = tuple(constraint.forced()[:limit] if constraint else ()) or sequence.proposer.propose(limit)
        return draft if self._grow(sequence, len(sequence.token_ids) + len(draft)) else ()

    def _work(self, sequence: SequenceState, size: int, draft: tuple[int, ...] = ()) -> Work:
        sequence.last_step = self._steps
        start, blocks = sequence.num_computed_tokens, [block.id for block in sequence.blocks]
        copy = (sequence.source.id, blocks[start // BLOCK_SIZE]) if sequence.source else None
        return Work(
            sequence.id,
            sequence.request,
            sequence.token_ids,
            start,
            start + size,
            blocks,
            draft,
            copy,
            sequence.scoring,
        )

    def _grow(self, sequence: SequenceState, tokens: int) -> bool:
        missing = blocks_for(tokens) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks += [self.pool.take() for _ in range(missing)]
        return True

    def _drop_source(self, sequence: SequenceState) -> None:
        if sequence.source:
            self.pool.release([sequence.source])
            sequence.source = None
