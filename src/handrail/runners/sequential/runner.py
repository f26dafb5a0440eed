"""The `sequential` runner. Sequences take turns, each with the cache that the model made for it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from handrail.checkpoint.adapter import Adapter
from handrail.core.errors import ClosedError
from handrail.core.faults import describe, is_out_of_memory
from handrail.core.output import Token
from handrail.core.runner import RunnerCapabilities, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.planning.cache_layout import CacheLayout
from handrail.planning.memory import kv_cache_room
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.lora import AdaptableModel, AdapterWeights
from handrail.runners.gpu.reference import Reference
from handrail.runners.sampling.host import prompt_logprobs, sample
from handrail.runners.sequential.cache_mode import IncrementalModel, State, find_cache_mode, measure_cache

MAX_BATCHED_TOKENS = 512
SCORED_ROWS = 128  # of logits at a time, when a prompt that comes whole is scored

logger = logging.getLogger(__name__)


class Head:
    """Runs a model's output layer on a few rows at a time, as the logits of a whole prompt can outweigh the model."""

    def __init__(self, layer: torch.nn.Module, incremental: IncrementalModel, token: int) -> None:
        self._layer, self._incremental, self._token = layer, incremental, token

    @contextmanager
    def last_row_only(self) -> Iterator[list[torch.Tensor]]:
        """Give the output layer only the last row within the block. Yield a list that receives its whole input."""
        inputs: list[torch.Tensor] = []

        def withhold(_: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> torch.Tensor:
            inputs.append(given[0])
            return given[0][:, -1:]

        with self._layer.register_forward_pre_hook(withhold):
            yield inputs

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits for some rows of the output layer's input.

        The rows replace that layer's input in a forward pass of one token, so the model scales or caps the logits as
        usual.
        """
        with self._layer.register_forward_pre_hook(lambda *_: hidden):
            return self._incremental.feed(State(), (self._token,), 1, hidden.shape[1])


def find_head(model: hf.Model, incremental: IncrementalModel, reference: Reference) -> Head | None:
    """Return a `Head` for the model, or None if using one does not give the reference's logits."""
    text = reference.texts[0]
    try:
        head = Head(hf.unwrapped(model).get_output_embeddings(), incremental, text[0])
        with head.last_row_only() as inputs:
            last = incremental.feed(State(), text, len(text), len(text))
        [hidden] = inputs
        reference.check(0, 0, torch.cat([head.logits(hidden[:, -len(text) : -1]), last]))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.warning("Scoring a prompt will hold all of its logits at once, on this model: %s", describe(error))
        return None
    return head


class SequentialRunner:
    """The runner for models that `packed` cannot serve. Each work is a forward pass of its own."""

    def __init__(self, model: hf.Model, settings: Settings, context_length: int, reference: Reference) -> None:
        self._places = places = hf.devices(model)
        self._threads = hf.threads_for(model, settings)
        self.mode = mode = find_cache_mode(model, reference)
        if not mode.cached:
            logger.warning(
                "No way of using this model's cache matches its plain forward pass. Long texts will be slow."
            )
        self._incremental: IncrementalModel | None = IncrementalModel(model, mode)
        self._head = None if mode.chunks else find_head(model, self._incremental, reference)
        self._adaptable: AdaptableModel | None = AdaptableModel(model)
        self._states: dict[int, State] = {}

        per_token, per_sequence = measure_cache(self._incremental, reference)
        rooms = [kv_cache_room(str(place), settings, settings.max_adapter_bytes or 0) for place in places]
        room = min(rooms) * len(places)
        if places[0].type == "cuda":
            room = room * 3 // 4  # the rest is for activations, and for the copy by which a cache grows
        held = 1 if mode.exclusive else max(1, min(settings.max_batch_size, room // 2 // max(1, per_sequence)))
        self.capabilities = RunnerCapabilities(
            name="sequential",
            num_blocks=CacheLayout(per_token).size_for(room - held * per_sequence, settings, context_length).num_blocks,
            max_batched_tokens=max(MAX_BATCHED_TOKENS, self._incremental.images.longest_span),
            step_sequences=1,
            max_sequences=held,
            chunked_prefill=mode.chunks,
            paged=False,
            speculative_budget=1,
        )

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        hf.use_threads(self._threads)
        return [self._advance(work) for work in works]

    def load_adapter(self, adapter: Adapter) -> AdapterWeights:
        if (adaptable := self._adaptable) is None:
            raise ClosedError("The runner is closed.")
        return adaptable.read(adapter)

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def close(self) -> None:
        self._states.clear()
        self._incremental = self._head = self._adaptable = None
        hf.free_device_memory()

    def logits(self, work: Work) -> torch.Tensor:
        if self._incremental is None:
            raise ClosedError("The runner is closed.")
        # Taken out until the pass succeeds: one that fails leaves the cache half written.
        state = self._states.pop(work.sequence, None)
        if state is None or state.length != work.start:
            state = State()
        if self.mode.exclusive:
            self._states.clear()
        with self._adapter_of(work):
            logits = self._incremental.feed(state, work.token_ids, work.stop, work.logit_rows, work.request)
        self._states[work.sequence] = state
        return logits

    def _adapter_of(self, work: Work) -> AbstractContextManager[None]:
        """Return a context in which the work's named adapter, if any, takes the place of the checkpoint's own."""
        adapter, adaptable = work.request.adapter, self._adaptable
        return hf.swapped(adaptable.swaps(adapter.weights) if adapter and adaptable else ())

    def _advance_whole(self, work: Work, head: Head) -> RunnerOutput:
        """Run a work of a model that cannot take its prompt in chunks.

        The prompt may have any length, so it is scored a few rows at a time, and its logits are never all held at once.
        """
        with head.last_row_only() as inputs:
            last = self.logits(work).float().cpu().numpy()
        scores: list[Token] = []
        if work.score:
            hidden = inputs.pop()[:, -work.size :]
            for first in range(0, work.size, SCORED_ROWS):
                with self._adapter_of(work):
                    rows = head.logits(hidden[:, first : first + SCORED_ROWS])
                scores += prompt_logprobs(work, rows.float().cpu().numpy(), first)
            if self.mode.exclusive:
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
            hf.require_working(self._places)
            return RunnerOutput(error=error)
        return RunnerOutput(error=hf.recover_from_out_of_memory())
