"""The engine's loop, on the thread that owns the runner: it takes new requests, schedules, runs a step and reports."""

import itertools
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import ClosedError, DeviceLostError, EngineError, HandrailError, OverloadedError
from handrail.core.output import FinishReason
from handrail.core.runner import BLOCK_SIZE, DraftModel, Runner, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.engine.draft_proposer import DraftProposer
from handrail.engine.scheduler import Scheduler
from handrail.engine.sequence import SequenceState, Streamer

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class EngineStats:
    """The engine's counters since it started."""

    steps: int = 0
    sequence_steps: int = 0  # divided by `steps`, the mean batch size
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The current length of the queue and use of the KV cache."""

    waiting: int
    running: int
    cache_tokens: int  # the KV cache's size
    used_tokens: int  # in blocks that running sequences hold
    kept_tokens: int  # in blocks that only the prefix cache holds


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """A copy of an engine's state at one moment, for health checks and metrics."""

    healthy: bool
    stats: EngineStats
    scheduler_stats: SchedulerStats

    def check_health(self) -> None:
        if not self.healthy:
            raise ClosedError("The engine has stopped. The server's log says why; restart it.")


class Engine:
    """Runs requests in continuous batches on a thread of its own.

    Its public methods are safe to call from any thread. It owns the runner and the draft model's runner, and closes
    both.
    """

    def __init__(self, runner: Runner, settings: Settings, draft_model: DraftModel | None = None) -> None:
        self.capabilities = runner.capabilities
        self.stats = EngineStats()
        self._runner = runner
        self._max_queue = settings.max_queue
        self._scheduler = Scheduler(self.capabilities, settings, has_draft_model=draft_model is not None)
        self._proposer = draft_model and DraftProposer(draft_model, self.capabilities, self._scheduler, settings)
        self._ids = itertools.count()
        self._arrivals: list[SequenceState] = []
        # The lock is reentrant, because garbage collection of a handler may call `close` while it is held.
        self._wake = threading.Condition()
        self._closed: str | None = None
        self._thread = threading.Thread(target=self._loop, name="handrail-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._closed is None and self._thread.is_alive()

    @property
    def scheduler_stats(self) -> SchedulerStats:
        scheduler, pool = self._scheduler, self._scheduler.cache.blocks
        return SchedulerStats(
            waiting=len(self._arrivals) + len(scheduler.waiting),
            running=len(scheduler.running),
            cache_tokens=pool.num_blocks * BLOCK_SIZE,
            used_tokens=(pool.num_blocks - pool.num_free_blocks) * BLOCK_SIZE,
            kept_tokens=pool.num_idle_blocks * BLOCK_SIZE,
        )

    def status(self) -> EngineStatus:
        return EngineStatus(self.healthy, replace(self.stats), self.scheduler_stats)

    def submit(self, requests: Sequence[tuple[EngineRequest, Streamer]]) -> list[SequenceState]:
        """Queue all of the requests, or raise and queue none."""
        for request, _ in requests:
            self._scheduler.check(request)
        with self._wake:
            if not self.healthy:
                raise ClosedError(self._closed or "The engine's thread is gone. After a fork, make a new handler.")
            if self.scheduler_stats.waiting + len(requests) > self._max_queue:
                raise OverloadedError(f"The queue is full (max_queue is {self._max_queue}). Try again shortly.")
            sequences = [SequenceState(next(self._ids), request, streamer) for request, streamer in requests]
            self._arrivals += sequences
            self._wake.notify()
        return sequences

    def close(self) -> None:
        """Fail the unfinished requests, close the runners and stop the engine's thread."""
        with self._wake:
            self._closed = self._closed or "The handler is closed."
            self._wake.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _loop(self) -> None:
        scheduler = self._scheduler
        try:
            while self._take_arrivals():
                self._step()
        except BaseException as error:
            logger.exception("The engine stopped.")
            with self._wake:
                self._closed = f"The engine stopped on {type(error).__name__}: {error}. Restart the process."
        for sequence in (*scheduler.running, *scheduler.waiting, *self._arrivals):
            self._notify(sequence, ClosedError(self._closed))
        if self._proposer:
            self._proposer.close()
        self._runner.close()

    def _take_arrivals(self) -> bool:
        scheduler = self._scheduler
        with self._wake:
            self._wake.wait_for(lambda: self._closed or self._arrivals or scheduler.waiting or scheduler.running)
            scheduler.waiting += self._arrivals
            self._arrivals = []
            return self._closed is None

    def _step(self) -> None:
        scheduler = self._scheduler
        for sequence in [s for s in (*scheduler.running, *scheduler.waiting) if s.cancelled]:
            self._finish(sequence, "cancelled")
        for sequence in scheduler.make_room():
            self._release(sequence)
            self.stats.preemptions += 1
        if not (batch := scheduler.schedule()):
            return
        if self._proposer:
            batch = self._proposer.propose(batch)
        works = [work for _, work in batch]
        has_prefill = not all(sequence.is_decoding for sequence, _ in batch)
        began = time.perf_counter()
        outputs = self._run(works)
        seconds = time.perf_counter() - began
        rows = sum(work.size for work in works)
        scheduler.pacer.record(rows, seconds, has_prefill)
        if not has_prefill and not works[-1].request.image_inputs:
            scheduler.step_times.record(rows, seconds)
        if self._proposer:
            self._proposer.update(batch, outputs)
        self.stats.steps += 1
        self.stats.sequence_steps += len(batch)
        for (sequence, work), output in zip(batch, outputs, strict=True):
            sequence.first_scheduled_time = sequence.first_scheduled_time or began
            self._update_from_output(sequence, work, output)

    def _run(self, works: list[Work]) -> list[RunnerOutput]:
        """Run one step. If it fails, run it again one work at a time, so that only the work at fault fails."""
        try:
            return self._runner.run(works)
        except DeviceLostError:
            raise
        except Exception as error:
            if len(works) == 1:
                return [RunnerOutput(error=error)]
        return [output for work in works for output in self._run([work])]

    def _update_from_output(self, sequence: SequenceState, work: Work, output: RunnerOutput) -> None:
        if output.error:
            self._finish(sequence, _as_failure(output.error))
            return
        if work.score:
            offset = work.start - sequence.request.score_start  # negative if the runner cannot chunk a prefill
            sequence.prompt_logprobs[max(0, offset) :] = output.prompt_logprobs[max(0, -offset) :]
        self.stats.drafted_tokens += len(work.draft)
        self.stats.accepted_tokens += len(output.tokens[1:])
        # A request for no tokens ends with its prompt, and what was sampled there is dropped.
        tokens = output.tokens if sequence.request.params.max_new_tokens else ()
        ending: FinishReason | HandrailError | None = "length" if output.tokens and not tokens else None
        if output.labels:
            sequence.labels, ending = output.labels, "eos_token"
        try:
            for token in tokens:
                sequence.first_token_time = sequence.first_token_time or time.perf_counter()
                ending = sequence.append(token.id)
                ending = "stop_sequence" if sequence.streamer.on_token(token, ending) else ending
                if ending:
                    break
        except Exception as error:
            ending = _as_failure(error)
        # The newest token has not been fed yet.
        self._scheduler.cache.advance(sequence.allocation, len(sequence.token_ids) - 1 if tokens else work.stop)
        if ending:
            self._finish(sequence, ending)

    def _finish(self, sequence: SequenceState, ending: FinishReason | HandrailError) -> None:
        self._release(sequence)
        self._scheduler.remove(sequence)
        self._notify(sequence, ending)
        if sequence.proposer and sequence.request.learns_drafts and isinstance(ending, str):
            reply = sequence.token_ids[len(sequence.request.prompt_token_ids) :]
            self._scheduler.learned.learn(sequence.request, reply)

    def _release(self, sequence: SequenceState) -> None:
        self._runner.release(sequence.id)
        if self._proposer:
            self._proposer.release(sequence)

    @staticmethod
    def _notify(sequence: SequenceState, ending: FinishReason | HandrailError) -> None:
        try:
            sequence.streamer.on_finish(sequence.final_output(ending))
        except Exception:
            logger.exception("A caller could not be told that its request ended.")


def _as_failure(error: Exception) -> HandrailError:
    if isinstance(error, HandrailError):
        return error
    logger.error("A request failed.", exc_info=error)
    failure = EngineError(f"Generation failed with {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
