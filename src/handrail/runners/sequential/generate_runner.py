"""Runs the requests that have `image_inputs` through the model's own `generate`, beside a runner for the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import cast

import torch

from handrail.checkpoint.adapter import Adapter
from handrail.core.engine_request import EngineRequest
from handrail.core.errors import ClosedError, InputError
from handrail.core.output import Token
from handrail.core.runner import (
    LaunchedStep,
    OverlappingRunner,
    Runner,
    RunnerCapabilities,
    RunnerOutput,
    Work,
    blocks_for,
)
from handrail.core.settings import Settings
from handrail.planning.memory import kv_cache_room
from handrail.runners import UnsupportedError
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.lora import AdaptableModel
from handrail.runners.sampling.host import sample
from handrail.runners.sequential.generation import Generation, stateful_parts
from handrail.runners.sequential.runner import MAX_BATCHED_TOKENS

_SEQUENCES_WITHOUT_TEXT_RUNNER = 4


@contextmanager
def spare_gpu_memory(model: hf.Model, settings: Settings) -> Iterator[None]:
    """Hold a quarter of each GPU's room during the block, so that a KV cache leaves it for the caches of `generate`."""
    gpus = [place for place in hf.devices(model) if place.type == "cuda" and not settings.cache_tokens]
    held = [torch.empty(max(0, kv_cache_room(str(gpu), settings)) // 4, dtype=torch.uint8, device=gpu) for gpu in gpus]
    try:
        yield
    finally:
        del held
        hf.free_device_memory()


class GenerateRunner:
    """Gives the works of text to the runner `text`, and runs the others itself. Both use one copy of the weights.

    `text` is None for a model that reads its prompt both ways, which no other runner serves. All works then run here.
    """

    def __init__(self, model: hf.Model, settings: Settings, context_length: int, text: Runner | None) -> None:
        self.text = text
        self._model = hf.unwrapped(model)
        self._adaptable: AdaptableModel | None = AdaptableModel(model)
        self._shared = stateful_parts(self._model)
        self._places, self._threads = hf.devices(model), hf.threads_for(model, settings)
        self._generations: dict[int, Generation] = {}
        self.capabilities = text.capabilities if text else _capabilities(settings, context_length)

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        # The text goes first: it may raise, which it must do before any constraint has advanced.
        texts = [work for work in works if self.text and not work.request.image_inputs]
        outputs = self.text.run(texts) if self.text and texts else []
        done = {work.sequence: output for work, output in zip(texts, outputs, strict=True)}
        return [done.get(work.sequence) or self._run_alone(work) for work in works]

    def launch(self, works: Sequence[Work], after: LaunchedStep | None) -> LaunchedStep | None:
        """Pass a step of text alone on to `text`. This is called only if that runner overlaps."""
        if any(work.request.image_inputs for work in works):
            return None
        return cast(OverlappingRunner, self.text).launch(works, after)

    def load_adapter(self, adapter: Adapter) -> object:
        if (adaptable := self._adaptable) is None:
            raise ClosedError("The runner is closed.")
        return self.text.load_adapter(adapter) if self.text else adaptable.read(adapter)

    def release(self, sequence: int) -> None:
        if generation := self._generations.pop(sequence, None):
            generation.close()
        if self.text:
            self.text.release(sequence)

    def close(self) -> None:
        for sequence in list(self._generations):
            self.release(sequence)
        self._model, self._adaptable, self._shared = None, None, []
        if self.text:
            self.text.close()
        hf.free_device_memory()

    def _run_alone(self, work: Work) -> RunnerOutput:
        if (adaptable := self._adaptable) is None:
            raise ClosedError("The runner is closed.")
        adapter, inputs = work.request.adapter, work.request.image_inputs
        try:
            swaps = adaptable.swaps(adapter.weights) if adapter else ()
            with hf.swapped(swaps), inputs.with_tower(self._model) if inputs else nullcontext():
                return self._advance(work)
        except torch.OutOfMemoryError:
            pass
        except UnsupportedError as error:
            return RunnerOutput(error=InputError(work.request.field, f"cannot be answered by this model: {error}."))
        except Exception as error:
            hf.require_working(self._places)
            return RunnerOutput(error=error)
        return RunnerOutput(error=hf.recover_from_out_of_memory())

    def _advance(self, work: Work) -> RunnerOutput:
        """Feed the work's tokens as they were generated, or would be: the prompt at once, and the rest one by one."""
        length = _prompt_length(work.request)
        # The engine drops the prompt's own scores, which come before `score_start`.
        scores = [Token(id) for id in work.token_ids[work.start + 1 : length]] if work.score else []
        output = RunnerOutput()
        for stop in range(max(length, work.start + 1), work.stop + 1):
            if stop == length:
                logits = self._begin(work, length).start()
            else:
                logits = self._generations[work.sequence].feed(work.token_ids[stop - 1])
            output = sample(replace(work, start=stop - 1, stop=stop), logits.float().cpu().numpy())
            if output.error:
                break
            scores += output.prompt_logprobs
        return replace(output, prompt_logprobs=tuple(scores))

    def _begin(self, work: Work, length: int) -> Generation:
        request = work.request
        inputs = request.image_inputs.values if request.image_inputs else {}
        most = len(request.prompt_token_ids) - length + max(1, request.params.max_new_tokens)
        generation = Generation(self._model, self._shared, work.token_ids[:length], inputs, most, self._threads)
        self._generations[work.sequence] = generation
        return generation


def _prompt_length(request: EngineRequest) -> int:
    """Return the length of a request's prompt, without any continuation that is scored."""
    return request.score_start + 1 if request.task == "score" else len(request.prompt_token_ids)


def _capabilities(settings: Settings, context_length: int) -> RunnerCapabilities:
    tokens = settings.cache_tokens or _SEQUENCES_WITHOUT_TEXT_RUNNER * context_length
    return RunnerCapabilities(
        name="sequential",
        num_blocks=blocks_for(tokens),
        max_batched_tokens=MAX_BATCHED_TOKENS,
        step_sequences=1,
        max_sequences=_SEQUENCES_WITHOUT_TEXT_RUNNER,
        chunked_prefill=False,
        paged=False,
        speculative_budget=1,
        causal=False,
    )
