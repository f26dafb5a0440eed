"""Feeding tokens to a model that keeps its own cache, in whichever way that model expects."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from handrail.runners import transformers_model as stock

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
# Convolution caches (Mamba, RecurrentGemma) go wrong if begun on fewer tokens than their kernel is wide.
SHORTEST_CACHED = 5


@dataclass(frozen=True, slots=True)
class Manner:
    """Models and versions differ in all of these, and what they declare is not reliable. So each is tried."""

    cached: bool = True
    given_cache: bool = False  # starts from an empty DynamicCache, not one that it makes itself
    prepared: bool = False  # its inputs go through its `prepare_inputs_for_generation`
    positioned: bool = True  # is told the positions; RoBERTa and its kin count theirs from an offset
    chunks: bool = False  # takes several tokens at once on top of a cache
    exclusive: bool = False  # keeps state in its modules, so only the last sequence fed can go on


@dataclass(slots=True)
class State:
    """A sequence's cache, as keyword arguments, and how many tokens it holds."""

    cache: dict[str, Any] = field(default_factory=dict)
    length: int = 0


class WindowedCache(DynamicCache):  # type: ignore[misc]
    """For Gemma 2 and its kin in transformers 4.51, whose sliding layers expect to be handed one window of keys.

    Their own HybridCache takes its full size at once, and drops a key one step early.
    """

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, options: Any = None) -> Any:
        window = (options or {}).get("sliding_window")
        kept = max(window, keys.shape[-2]) if window else 0
        return tuple(part[..., -kept:, :] for part in super().update(keys, values, layer, options))


def needs_windowed_cache(model: stock.Model) -> bool:
    return getattr(stock.text_config(model), "cache_implementation", None) == "hybrid" and _old_caches()


def _cache_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Under one name only: an output may answer to an old name too."""
    return next(({name: values[name]} for name in CACHE_NAMES if values.get(name) is not None), {})


def _old_caches() -> bool:
    return not hasattr(DynamicCache(), "layers")


class Feeder:
    def __init__(self, model: stock.Model, manner: Manner) -> None:
        self.manner = manner
        self._model = model
        self._base = stock.unwrapped(model)
        self._arguments = stock.arguments(self._base)
        self._device = stock.devices(model)[0]
        self._switch = stock.longrope_switch(model)
        # RecurrentGemma's cache in transformers 4.51 breaks as soon as its window is full.
        self._sound_below = getattr(stock.text_config(model), "attention_window_size", None) if _old_caches() else None
        self._rotaries = [
            (module, dict(vars(module)), dict(module._buffers))
            for module, kind in stock.length_dependent_rope(model)
            if kind != "longrope"
        ]

    @torch.inference_mode()
    def feed(self, state: State, history: Sequence[int], stop: int, rows: int) -> torch.Tensor:
        """Bring the state up to `history[:stop]`, and return the logits of the last `rows` positions."""
        cached = self.manner.cached and SHORTEST_CACHED <= stop < (self._sound_below or stop + 1)
        if not cached or (self._switch is not None and state.length <= self._switch < stop):
            state.cache, state.length = {}, 0
        if cached and not state.length and self.manner.given_cache:
            state.cache = self._empty_cache()
        inputs = self._inputs(state, history, stop, rows) | {"use_cache": cached}
        try:
            output = (self._base if self.manner.prepared else self._model)(**inputs | {"return_dict": True})
        finally:
            self._reset_rotaries()
        if cached:
            state.cache = _cache_in(output) or _cache_in(inputs)
            state.length = stop
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - rows :]

    def _inputs(self, state: State, history: Sequence[int], stop: int, rows: int) -> dict[str, Any]:
        start, device = state.length, self._device
        positions = torch.arange(start, stop, device=device)
        optional = {"cache_position": positions, "logits_to_keep": max(rows, 1), "num_logits_to_keep": max(rows, 1)}
        inputs = {name: value for name, value in optional.items() if name in self._arguments}
        inputs |= state.cache | {"use_cache": self.manner.cached}
        inputs["attention_mask"] = torch.ones(1, stop, dtype=torch.long, device=device)
        positioned = self.manner.positioned and "position_ids" in self._arguments
        if not self.manner.prepared:
            inputs |= {"position_ids": positions[None]} if positioned else {}
            return inputs | {"input_ids": torch.tensor([history[start:stop]], device=device)}
        if "next_sequence_length" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters:
            inputs |= {"next_sequence_length": stop - start if start else None, "is_first_iteration": not start}
            if positioned:
                inputs["position_ids"] = torch.arange(stop, device=device)[None]
        else:
            inputs["cache_position"] = positions
        ids = torch.tensor([history[:stop]], device=device)
        prepared = dict(self._model.prepare_inputs_for_generation(ids, **inputs))
        return prepared | {name: optional[name] for name in prepared if name.endswith("logits_to_keep")}

    def _empty_cache(self) -> dict[str, Any]:
        name = next((name for name in CACHE_NAMES if name in self._arguments), "past_key_values")
        if needs_windowed_cache(self._model):
            return {name: WindowedCache()}
        by_layer = "config" in inspect.signature(DynamicCache).parameters
        return {name: DynamicCache(config=stock.text_config(self._model)) if by_layer else DynamicCache()}

    def _reset_rotaries(self) -> None:
        """Dynamic RoPE remembers the longest sequence that it has seen, which may be somebody else's."""
        for module, attributes, buffers in self._rotaries:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(buffers)
