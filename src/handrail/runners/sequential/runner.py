"""The `sequential` runner. Sequences take turns, each with the cache that the model made for it."""

import logging
from collections.abc import Sequence

import torch

from handrail.core.errors import ClosedError
from handrail.core.resources import available_cores
from handrail.core.runner import Outcome, Traits, Work
from handrail.core.settings import Settings
from handrail.runners import transformers_model as stock
from handrail.runners.cache_size import cache_blocks
from handrail.runners.probe import Probe
from handrail.runners.sampler import decide
from handrail.runners.sequential.feeder import Feeder, State
from handrail.runners.sequential.survey import find_manner, weigh

log = logging.getLogger(__name__)

STEP_TOKENS = 512


class SequentialRunner:
    def __init__(self, model: stock.Model, settings: Settings, context_length: int, probe: Probe) -> None:
        places = stock.devices(model)
        self._threads = (settings.threads or available_cores()) if places[0].type == "cpu" else None
        self.manner = manner = find_manner(model, probe)
        if not manner.cached:
            log.warning("No way of using this model's cache matches its plain forward pass. Long texts will be slow.")
        self._feeder: Feeder | None = Feeder(model, manner)
        self._states: dict[int, State] = {}

        per_token, per_sequence = weigh(self._feeder, probe)
        room = min(stock.cache_room(place) for place in places) * len(places)
        if places[0].type == "cuda":
            room = room * 3 // 4  # the rest is for activations, and for the copy by which a cache grows
        held = 1 if manner.exclusive else max(1, min(settings.max_batch_size, room // 2 // max(1, per_sequence)))
        self.traits = Traits(
            name="sequential",
            cache_blocks=cache_blocks(settings, context_length, per_token, room - held * per_sequence),
            step_tokens=STEP_TOKENS,
            step_sequences=1,
            max_sequences=held,
            chunks_prompts=manner.chunks,
            paged=False,
            cheap_rows=1,
        )

    def run(self, works: Sequence[Work]) -> list[Outcome]:
        stock.use_threads(self._threads)
        return [self._advance(work) for work in works]

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def close(self) -> None:
        self._states.clear()
        self._feeder = None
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
        logits = self._feeder.feed(state, work.history, work.stop, work.logit_rows)
        self._states[work.sequence] = state
        return logits

    def _advance(self, work: Work) -> Outcome:
        try:
            logits = self.logits(work)
            return decide(work, logits.float().cpu().numpy()) if work.logit_rows else Outcome()
        except torch.OutOfMemoryError:
            pass
        except Exception as error:
            return Outcome(error=error)
        return Outcome(error=stock.recover_from_out_of_memory())
