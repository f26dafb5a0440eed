"""The engine's loop, on the thread that owns the runner: it takes new requests, schedules, runs a step and reports."""

import itertools
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import ClosedError, EngineError, HandrailError, OverloadedError
from handrail.core.output import FinishReason
from handrail.core.runner import BLOCK_SIZE, DraftModel, Runner, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.engine.draft_proposer import DraftProposer
from handrail.engine.executor import Executor, Step
from handrail.engine.scheduler import Scheduler
from handrail.engine.sequence import SequenceState, Streamer

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class EngineStats:
    """The engine's counters since it started."""

    steps: int = 0
    sequence_steps: int = 0  # divided by `steps`, the mean batch size
    overlapped_steps: int = 0  # those that were queued while the step before was still running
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
        self._runner, self._executor = runner, Executor(runner)
        self._running: Step | None = None  # the step that has started, and is not delivered yet
        self._delivery_seconds = 0.0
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
        self._running = None
        if self._proposer:
            self._proposer.close()
        self._runner.close()

    def _take_arrivals(self) -> bool:
        scheduler = self._scheduler
        with self._wake:
            if not (self._running or scheduler.waiting or scheduler.running):
                self._wake.wait_for(lambda: self._closed or self._arrivals)
            scheduler.waiting += self._arrivals
            self._arrivals = []
            return self._closed is None

    def _step(self) -> None:
        """Start one step. It is delivered at the end of this call, or in the next one once another step is queued."""
        scheduler, began = self._scheduler, time.perf_counter()
        for sequence in [s for s in (*scheduler.running, *scheduler.waiting) if s.cancelled]:
            self._finish(sequence, "cancelled")
        if running := self._running:
            scheduler.look_past(running.batch)
            running.looked_past = True
        for sequence in (preempted := scheduler.make_room()):
            self._release(sequence)
            self.stats.preemptions += 1
        if preempted:  # such a sequence may start again at once, and then needs all of its tokens
            self._deliver()
        batch = scheduler.schedule(ahead=self._running is not None)
        if not batch:
            self._deliver()
            return
        if not preempted:
            scheduler.overlap.record_host(self._delivery_seconds + time.perf_counter() - began)
        if self._proposer and not self._running:
            batch = self._proposer.propose(batch)
        for sequence, _ in batch:
            sequence.first_scheduled_time = sequence.first_scheduled_time or began
        step = self._executor.launch(batch, self._running)
        self.stats.overlapped_steps += bool(step.launched and self._running)
        self._deliver()
        self._executor.complete(step)
        self._running = step
        if not self._overlaps(step):
            self._deliver()

    def _overlaps(self, step: Step) -> bool:
        """Return whether the next step should be scheduled and queued while this one runs."""
        if not step.launched or any(work.draft for _, work in step.batch):
            return False
        may_use_draft_model = self._proposer and len(step.batch) <= self._proposer.max_sequences
        return not may_use_draft_model and self._scheduler.overlap.pays(step.rows)

    def _deliver(self) -> None:
        """Wait for the running step, if there is one, and give its outputs to their sequences."""
        scheduler, step, self._running = self._scheduler, self._running, None
        if step is None:
            return
        self._executor.wait(step)
        began = time.perf_counter()
        if step.launched or not any(sequence.finished for sequence, _ in step.batch):  # or not all of its rows ran
            scheduler.pacer.record(step.rows, step.seconds, step.has_prefill)
            if not step.has_prefill and not step.batch[-1][1].request.image_inputs:
                scheduler.step_times.record(step.rows, step.seconds)
                scheduler.overlap.record_decode(step.seconds)
        if self._proposer:
            self._proposer.update(step.batch, step.outputs)
        self.stats.steps += 1
        self.stats.sequence_steps += len(step.batch)
        for (sequence, work), output in zip(step.batch, step.outputs, strict=True):
            if not sequence.finished:
                self._update_from_output(sequence, work, output, step.looked_past)
        self._delivery_seconds = time.perf_counter() - began

    def _update_from_output(self, sequence: SequenceState, work: Work, output: RunnerOutput, looked_past: bool) -> None:
        if output.error:
            self._scheduler.cache.discard(sequence.allocation)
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
        is_behind = not looked_past or (sequence.in_last_step and sequence.allocation.block_table)  # unless preempted
        if is_behind:  # the newest token has not been fed yet
            self._scheduler.cache.advance(sequence.allocation, len(sequence.token_ids) - 1 if tokens else work.stop)
        if ending:
            self._finish(sequence, ending)

    def _finish(self, sequence: SequenceState, ending: FinishReason | HandrailError) -> None:
        sequence.finished = True
        sequence.drop_pending()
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
