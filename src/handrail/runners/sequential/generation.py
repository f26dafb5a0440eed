"""Steps through a model's own `generate`, one token at a time, with each token chosen from outside.

Only `generate` knows how a family's masks, positions and caches go on from one token to the next. It cannot be paused,
so it runs on a thread of its own, and waits in a logits processor. That thread runs only while its caller waits for it.
"""

import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers

from handrail.runners import UnsupportedError
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.sequential.cache_mode import WindowedCache, needs_windowed_cache

_ABSENT = object()


class _StopError(Exception):
    """Raised inside `generate` to end it."""


def stateful_parts(model: hf.Model) -> list[dict[str, Any]]:
    """Return the attributes and buffers in which `generate` may leave something about its sequence.

    Examples are the offset of multi-axis positions, the frequencies of dynamic RoPE, and a config's choice of kernel.
    The first of the result is the model's own attributes.
    """
    modules = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    configs = {id(module.config): module.config for module in modules}
    modules += dict.fromkeys(module for module, _ in hf.length_dependent_rope(model))
    return [part.__dict__ for part in (*modules, *configs.values())] + [module._buffers for module in modules]


class Generation:
    """One call of `generate`. Its changes to `shared`, the result of `stateful_parts`, are hidden from other calls."""

    def __init__(
        self,
        model: hf.Model,
        shared: Sequence[dict[str, Any]],
        prompt: Sequence[int],
        inputs: Mapping[str, Any],
        max_new_tokens: int,
        threads: int | None,
    ) -> None:
        self._shared = shared
        self._own: list[dict[str, Any]] = [{} for _ in shared]
        # The engine samples and ends the reply, so the model's own defaults for those must not apply.
        self._own[0]["generation_config"] = transformers.GenerationConfig()
        self._has_exchanged = False
        self._tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._logits: queue.SimpleQueue[torch.Tensor | BaseException] = queue.SimpleQueue()
        arguments = (model, prompt, inputs, max_new_tokens, threads)
        self._thread = threading.Thread(target=self._run, args=arguments, name="handrail-generate", daemon=True)

    def start(self) -> torch.Tensor:
        """Read the prompt, and return the logits that follow it."""
        with self._own_state():
            self._thread.start()
            return self._next_logits()

    def feed(self, token: int) -> torch.Tensor:
        """Add a token, and return the logits that follow it."""
        with self._own_state():
            self._tokens.put(token)
            return self._next_logits()

    def close(self) -> None:
        """End the call, which frees its cache."""
        if self._thread.is_alive():
            with self._own_state():
                self._tokens.put(None)
                self._thread.join()

    def _next_logits(self) -> torch.Tensor:
        if isinstance(result := self._logits.get(), torch.Tensor):
            return result
        self._thread.join()
        try:
            raise result
        finally:
            del result  # or the traceback and this frame would keep each other, and the failed pass's tensors, alive

    @torch.inference_mode()
    def _run(
        self, model: hf.Model, prompt: Sequence[int], inputs: Mapping[str, Any], most: int, threads: int | None
    ) -> None:
        try:
            hf.use_threads(threads)
            ids = torch.tensor([prompt])
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **inputs}
            inputs = hf.moved(inputs, hf.devices(model)[0], model.dtype)
            if needs_windowed_cache(model):
                inputs["past_key_values"] = WindowedCache()
            inputs["logits_processor"] = transformers.LogitsProcessorList([self._exchange])
            inputs["stopping_criteria"] = transformers.StoppingCriteriaList([self._is_unheeded])
            with suppress(_StopError):
                model.generate(**inputs, max_new_tokens=most, do_sample=False, use_cache=True)
                raise UnsupportedError("its own generate ignores logits_processor, or ends the reply by itself")
        except BaseException as error:
            self._logits.put(error)

    def _exchange(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Hand over the logits, wait for the engine's token, and return scores that make `generate` pick it."""
        self._has_exchanged = True
        self._logits.put(scores)
        if (token := self._tokens.get()) is None:
            raise _StopError
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced

    def _is_unheeded(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        """Stop a `generate` that has dropped the logits processor, and would write a whole reply of its own."""
        return torch.tensor([not self._has_exchanged], device=input_ids.device)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """Put this call's changes to the model in place during the block, and then take out all that it has changed."""
        before = [dict(place) for place in self._shared]
        for place, own in zip(self._shared, self._own, strict=True):
            place.update(own)
        try:
            yield
        finally:
            for place, own, old in zip(self._shared, self._own, before, strict=True):
                own.clear()
                own.update({name: value for name, value in place.items() if old.get(name, _ABSENT) is not value})
                for name in own.keys() - old.keys():
                    del place[name]
                place.update(old)
