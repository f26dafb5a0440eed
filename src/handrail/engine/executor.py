"""Hands a step to the runner, and keeps one work's failure from failing the others."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from handrail.core.errors import DeviceLostError
from handrail.core.garbage import collect_less_often
from handrail.core.runner import LaunchedStep, OverlappingRunner, Runner, RunnerOutput, Work
from handrail.engine.scheduler import ScheduledBatch

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Step:
    """A scheduled batch, from its start until its outputs are delivered."""

    batch: ScheduledBatch
    rows: int
    has_prefill: bool
    launched: LaunchedStep | None = None  # set if the step is in a device's queue
    looked_past: bool = False  # the scheduler has moved its sequences past it
    outputs: list[RunnerOutput] = field(default_factory=list)
    seconds: float = 0.0


class Executor:
    """Runs each step in three calls: `launch`, `complete` and `wait`.

    Between the first two, the engine delivers the step before. A runner that does not overlap does all its work in
    `complete`, and so does any runner after a failure.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._has_failed = runner, False
        self._overlapping = cast(OverlappingRunner, runner) if runner.capabilities.overlaps else None
        if self._overlapping:  # large steps would set off a full collection every few seconds, which takes 0.3 s
            collect_less_often()

    def launch(self, batch: ScheduledBatch, after: Step | None) -> Step:
        """Queue the batch's forward pass behind the step `after`, if the runner can."""
        works = [work for _, work in batch]
        step = Step(batch, sum(work.size for work in works), not all(sequence.is_decoding for sequence, _ in batch))
        try:
            if self._overlapping:
                step.launched = self._overlapping.launch(works, after.launched if after else None)
        except DeviceLostError:
            raise
        except Exception as error:
            self._drop(step, error)
        return step

    def complete(self, step: Step) -> None:
        """Queue or run the rest of a step, for its sequences that have not ended. No token is `PENDING` any more."""
        wanted = [not sequence.finished for sequence, _ in step.batch]
        try:
            if step.launched:
                step.launched.sample(wanted)
                return
        except DeviceLostError:
            raise
        except Exception as error:
            self._drop(step, error)
        works = [work for sequence, work in step.batch if not sequence.finished]
        began = time.perf_counter()
        outputs = iter(self._run(works) if works else ())
        step.outputs = [next(outputs) if each else RunnerOutput() for each in wanted]
        step.seconds = time.perf_counter() - began

    @staticmethod
    def wait(step: Step) -> None:
        """Fill in the step's outputs and its seconds."""
        if step.launched:
            step.outputs, step.seconds = step.launched.wait()

    def _drop(self, step: Step, error: Exception) -> None:
        """Leave a step that could not be queued to `run`, which reports the failure to its cause if it stays."""
        step.launched = None
        if not self._has_failed:
            logger.warning("A step failed with %s as it was queued. Such steps are run again.", type(error).__name__)
        self._has_failed = True

    def _run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        """Run one step. If it fails, run it again one work at a time, so that only the work at fault fails."""
        try:
            return self._runner.run(works)
        except DeviceLostError:
            raise
        except Exception as error:
            if len(works) == 1:
                return [RunnerOutput(error=error)]
        return [output for work in works for output in self._run([work])]
