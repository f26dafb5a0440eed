"""The `sequential` runner. Sequences take turns, each with the cache that the model made for it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from handrail.core.errors import ClosedError
from handrail.core.resources import available_cores
from handrail.core.runner import RunnerCapabilities, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.runners import transformers_model as stock
from handrail.runners.cache_size import num_blocks
from handrail.runners.probe import Probe
from handrail.runners.sampling.host import prompt_logprobs, sample
from handrail.runners.sequential.feeder import Feeder, State
from handrail.runners.sequential.head import Head, find_head
from handrail.runners.sequential.survey import find_manner, weigh

log = logging.getLogger(__name__)

STEP_TOKENS = 512
SCORED_ROWS = 128  # of logits at a time, when a prompt that comes whole is scored


class SequentialRunner:
    def __init__(self, model: stock.Model, settings: Settings, context_length: int, probe: Probe) -> None:
        places = stock.devices(model)
        self._threads = (settings.threads or available_cores()) if places[0].type == "cpu" else None
        self.manner = manner = find_manner(model, probe)
        if not manner.cached:
            log.warning("No way of using this model's cache matches its plain forward pass. Long texts will be slow.")
        self._feeder: Feeder | None = Feeder(model, manner)
        self._head = None if manner.chunks else find_head(model, self._feeder, probe)
        self._states: dict[int, State] = {}

        per_token, per_sequence = weigh(self._feeder, probe)
        room = min(stock.cache_room(place) for place in places) * len(places)
        if places[0].type == "cuda":
            room = room * 3 // 4  # the rest is for activations, and for the copy by which a cache grows
        held = 1 if manner.exclusive else max(1, min(settings.max_batch_size, room // 2 // max(1, per_sequence)))
        self.capabilities = RunnerCapabilities(
            name="sequential",
            num_blocks=num_blocks(settings, context_length, per_token, room - held * per_sequence),
            max_batched_tokens=STEP_TOKENS,
            step_sequences=1,
            max_sequences=held,
            chunked_prefill=manner.chunks,
            paged=False,
            speculative_budget=1,
        )

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        stock.use_threads(self._threads)
        return [self._advance(work) for work in works]

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def close(self) -> None:
        self._states.clear()
        self._feeder = self._head = None
        stock.free_device_memory()

    def logits(self, work: Work) -> torch.Tensor:
        if self._feeder is None:
            raise ClosedError("The runner is closed.")
        # Taken out until the pass succeeds: one that fails leaves the cache half written.
        state = self._states.pop(work.sequence, None)
        if state is None or state.length != work.start:
            state = State()
        if self.manner.exclusive:
            self._states.clear()
        logits = self._feeder.feed(state, work.token_ids, work.stop, work.logit_rows)
        self._states[work.sequence] = state
        return logits

    def _advance_whole(self, work: Work, head: Head) -> RunnerOutput:
        """A prompt of any length may come in one work, so its logits are never held all at once."""
        with head.last_row_only() as inputs:
            last = self.logits(work).float().cpu().numpy()
        scores: list[float] = []
        if work.score:
            hidden = inputs.pop()[:, -work.size :]
            for first in range(0, work.size, SCORED_ROWS):
                rows = head.logits(hidden[:, first : first + SCORED_ROWS])
                scores += prompt_logprobs(work, rows.float().cpu().numpy(), first)
            if self.manner.exclusive:
                self._states.clear()  # those passes overwrote the state, so the prompt is read again
        return replace(sample(replace(work, score=False), last), prompt_logprobs=tuple(scores))

    def _advance(self, work: Work) -> RunnerOutput:
        try:
            if self._head:
                return self._advance_whole(work, self._head)
            logits = self.logits(work)
            return sample(work, logits.float().cpu().numpy()) if work.logit_rows else RunnerOutput()
        except torch.OutOfMemoryError:
            pass
        except Exception as error:
            return RunnerOutput(error=error)
        return RunnerOutput(error=stock.recover_from_out_of_memory())
