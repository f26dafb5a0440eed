"""Gives tokens to a model that keeps its own cache, and finds by trial how that model must be called."""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product, zip_longest
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from handrail.checkpoint.versions import IS_5
from handrail.core.engine_request import EngineRequest
from handrail.core.errors import LoadError
from handrail.core.faults import describe, is_out_of_memory
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.images import ImageEmbedder, ImagePiece, pieces_of, refuse, rope_positions
from handrail.runners.gpu.reference import Reference, distance, plain_logits

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
# Convolution caches (Mamba, RecurrentGemma) go wrong if begun on fewer tokens than their kernel is wide.
SHORTEST_CACHED = 5

SINGLE_STEPS = 3
# Other kinds may treat a prompt unlike the tokens after it, as one does whose window slides over the reply alone.
_CHUNKED_LAYERS = {
    "full_attention", "sliding_attention", "chunked_attention", "linear_attention", "attention", "mamba", "conv",
    "hybrid", "moe", "mlp",
}  # fmt: skip
# Sparse attention keeps the best-scored keys. Many scores tie, and which of those win depends on the chunk's shape.
_KEY_BUDGETS = ("index_topk", "index_topk_blocks", "indexer_budget", "keep_window_size")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CacheMode:
    """A way of calling a model with its cache.

    Models and library versions differ in all of these fields, and what they declare is not reliable. So
    `find_cache_mode` tries the combinations.
    """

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
    """A cache for Gemma 2 and its kin in transformers 4.51, whose sliding layers expect only one window of keys.

    Their own HybridCache takes its full size at once, and drops a key one step early.
    """

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, options: Any = None) -> Any:
        window = (options or {}).get("sliding_window")
        kept = max(window, keys.shape[-2]) if window else 0
        return tuple(part[..., -kept:, :] for part in super().update(keys, values, layer, options))


def needs_windowed_cache(model: hf.Model) -> bool:
    return getattr(hf.text_config(model), "cache_implementation", None) == "hybrid" and _old_caches()


def _cache_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cache among a model's inputs or outputs, as a keyword argument.

    Only the first name that is found is used, as an output may also offer the same cache under an old name.
    """
    return next(({name: values[name]} for name in CACHE_NAMES if values.get(name) is not None), {})


def _old_caches() -> bool:
    return not hasattr(DynamicCache(), "layers")


class IncrementalModel:
    """Runs a transformers model on the new tokens of one sequence, with its cache where the family allows."""

    def __init__(self, model: hf.Model, mode: CacheMode) -> None:
        self.mode = mode
        self.images = ImageEmbedder(model)
        self._model = model
        self._base = hf.unwrapped(model)
        self._arguments = hf.arguments(self._base)
        self._device = hf.devices(model)[0]
        self._switch = hf.longrope_switch(model)
        # RecurrentGemma's cache in transformers 4.51 breaks as soon as its window is full.
        self._sound_below = getattr(hf.text_config(model), "attention_window_size", None) if _old_caches() else None
        self._rotaries = [
            (module, dict(vars(module)), dict(module._buffers))
            for module, kind in hf.length_dependent_rope(model)
            if kind != "longrope"
        ]

    @torch.inference_mode()
    def feed(
        self, state: State, token_ids: Sequence[int], stop: int, rows: int, request: EngineRequest | None = None
    ) -> torch.Tensor:
        """Bring the state up to `token_ids[:stop]`, and return the logits of the last `rows` positions.

        `request` is read only for its images.
        """
        cached = self.mode.cached and SHORTEST_CACHED <= stop < (self._sound_below or stop + 1)
        if not cached or (self._switch is not None and state.length <= self._switch < stop):
            state.cache, state.length = {}, 0
        if cached and not state.length and self.mode.given_cache:
            state.cache = self._empty_cache()
        inputs = self._inputs(state, token_ids, stop, rows) | {"use_cache": cached}
        pieces = pieces_of(request, state.length, stop) if request else []
        inputs |= self._image_inputs(request, pieces, state.length, stop) if request else {}
        try:
            with self.images.embedding(pieces):
                output = (self._base if self.mode.prepared else self._model)(**inputs | {"return_dict": True})
        finally:
            self._reset_rotaries()
        if cached:
            state.cache = _cache_in(output) or _cache_in(inputs)
            state.length = stop
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - rows :]

    def _inputs(self, state: State, token_ids: Sequence[int], stop: int, rows: int) -> dict[str, Any]:
        start, device = state.length, self._device
        positions = torch.arange(start, stop, device=device)
        optional = {"cache_position": positions, "logits_to_keep": max(rows, 1), "num_logits_to_keep": max(rows, 1)}
        inputs = {name: value for name, value in optional.items() if name in self._arguments}
        inputs |= state.cache | {"use_cache": self.mode.cached}
        inputs["attention_mask"] = torch.ones(1, stop, dtype=torch.long, device=device)
        positioned = self.mode.positioned and "position_ids" in self._arguments
        if not self.mode.prepared:
            inputs |= {"position_ids": positions[None]} if positioned else {}
            return inputs | {"input_ids": torch.tensor([token_ids[start:stop]], device=device)}
        if "next_sequence_length" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters:
            inputs |= {"next_sequence_length": stop - start if start else None, "is_first_iteration": not start}
            if positioned:
                inputs["position_ids"] = torch.arange(stop, device=device)[None]
        else:
            inputs["cache_position"] = positions
        ids = torch.tensor([token_ids[:stop]], device=device)
        prepared = dict(self._model.prepare_inputs_for_generation(ids, **inputs))
        return prepared | {name: optional[name] for name in prepared if name.endswith("logits_to_keep")}

    def _image_inputs(
        self, request: EngineRequest, pieces: Sequence[ImagePiece], start: int, stop: int
    ) -> dict[str, Any]:
        inputs = {}
        if request.rope_positions is not None:
            if self.mode.prepared or not self.mode.positioned:
                refuse(request, "sequential", "give its tokens positions on several axes")
            inputs["position_ids"] = torch.tensor(rope_positions(request, start, stop)[:, None], device=self._device)
        if spans := [piece.span for piece in pieces if piece.span.bidirectional]:
            names = self._arguments & {"token_type_ids", "mm_token_type_ids"}
            if self.images.sliding_only is None or not names:
                refuse(request, "sequential", "let its tokens see each other")
            if "flash" in hf.text_config(self._model)._attn_implementation:
                refuse(request, "sequential", "let its tokens see each other with flash attention")
            types = torch.zeros(1, stop, dtype=torch.long, device=self._device)
            for number, span in enumerate(spans, 1):  # in 4.51, all tokens of one type see each other
                types[0, span.start : span.stop] = 1 if IS_5 else number
            inputs[min(names)] = types
        return inputs

    def _empty_cache(self) -> dict[str, Any]:
        name = next((name for name in CACHE_NAMES if name in self._arguments), "past_key_values")
        if needs_windowed_cache(self._model):
            return {name: WindowedCache()}
        by_layer = "config" in inspect.signature(DynamicCache).parameters
        return {name: DynamicCache(config=hf.text_config(self._model)) if by_layer else DynamicCache()}

    def _reset_rotaries(self) -> None:
        """Restore the rotary modules to how they were at the load.

        Dynamic RoPE remembers the longest sequence that it has seen, which may be another request's.
        """
        for module, attributes, buffers in self._rotaries:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(buffers)


def find_cache_mode(model: hf.Model, reference: Reference) -> CacheMode:
    """Return the first mode that gives the reference's logits, or a mode without a cache if none does."""
    for mode in _candidates(model):
        if (rounding := _error(model, mode, reference)) is not None:
            chunked = replace(mode, chunks=True)
            error = _error(model, chunked, reference) if _may_chunk(model) else None
            # In 16 bits the tolerance is wide enough to hide one layer that forgets its state between chunks.
            return chunked if error is not None and error <= 2 * rounding + reference.tolerance / 8 else mode
    if not is_causal(model, reference):
        raise LoadError(
            f"{type(hf.unwrapped(model)).__name__} is not a causal language model as configured: what it predicts "
            "at one position depends on later tokens, as in an encoder or a model that reads its prompt both ways. "
            "transformers' pipeline serves those. If it was trained as a decoder, set is_decoder in config.json."
        )
    return CacheMode(cached=False, positioned=False)


def measure_cache(incremental: IncrementalModel, reference: Reference) -> tuple[int, int]:
    """Return the bytes that the model's cache takes for each token, and for each sequence whatever its length."""
    text = reference.texts[0]
    sizes = []
    for length in (len(text) - 1, len(text)):
        state = State()
        incremental.feed(state, text, length, 0)
        sizes.append(bytes_in(state.cache))
    per_token = max(0, sizes[1] - sizes[0])
    return per_token, max(0, sizes[1] - per_token * len(text))


def _candidates(model: hf.Model) -> Iterator[CacheMode]:
    # Left to itself, such a model makes a cache with no room after the prompt. On CUDA, overrunning it is fatal.
    givens = (True,) if needs_windowed_cache(model) else (False, True)
    for exclusive, prepared, given, positioned in product((False, True), (False, True), givens, (True, False)):
        if positioned or not prepared:
            yield CacheMode(given_cache=given, prepared=prepared, positioned=positioned, exclusive=exclusive)


def _may_chunk(model: hf.Model) -> bool:
    """Return whether chunked prefill is worth trying on the model.

    It is ruled out where it would go wrong only at lengths that the reference's texts do not reach.
    """
    by_length = hf.longrope_switch(model) is not None or any(hf.length_dependent_rope(model))
    config = hf.text_config(model)
    sparse = any(hasattr(config, name) for name in _KEY_BUDGETS)
    unknown = set(getattr(config, "layer_types", None) or ()) - _CHUNKED_LAYERS
    return not (by_length or sparse or unknown or needs_windowed_cache(model))


def _error(model: hf.Model, mode: CacheMode, reference: Reference) -> float | None:
    """Return the mode's distance from the reference's logits, or None if it is too far or the model rejects it."""
    errors = []
    incremental = IncrementalModel(model, mode)
    runs = [_run(incremental, text) for text in reference.texts]
    try:
        # In turns, unless exclusive: a model that keeps state outside its cache then mixes the texts up.
        pieces = [list(run) for run in runs] if mode.exclusive else zip(*zip_longest(*runs), strict=True)
        for index, parts in enumerate(pieces):
            first, *later = (part for part in parts if part is not None)
            errors += [reference.check(index, 0, first), reference.check(index, len(first), torch.cat(later))]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.debug("%s does not suit the model: %s", mode, describe(error))
        return None
    return max(errors)


def _run(incremental: IncrementalModel, text: tuple[int, ...]) -> Iterator[torch.Tensor]:
    """Yield the logits of the text part by part: a prompt, in two chunks if the mode allows, and then single tokens."""
    prompt = max(1, len(text) - SINGLE_STEPS)
    stops = {min(SHORTEST_CACHED, prompt), prompt} if incremental.mode.chunks else {prompt}
    state = State()
    for start, stop in pairwise(sorted({0, *stops, *range(prompt, len(text) + 1)})):
        rows = stop - start
        logits = incremental.feed(state, text, stop, rows)
        if len(logits) != rows:
            raise ValueError(f"{len(logits)} rows of logits came back for {rows} tokens")
        yield logits
    if incremental.mode.prepared and not state.cache:
        raise ValueError("no cache came back")


def is_causal(model: hf.Model, reference: Reference) -> bool:
    """Return whether changing a text's later tokens leaves the logits of its earlier ones as they are."""
    text = reference.texts[0]
    kept = len(text) // 2
    changed = plain_logits(model, text[:kept] + text[:1] * (len(text) - kept))
    return not distance(changed[:kept], reference.logits[0][:kept]) > reference.tolerance


def bytes_in(value: object, seen: set[int] | None = None) -> int:
    """Return the bytes of all the tensors that a value holds, outside modules."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, list | tuple):
        return sum(bytes_in(item, seen) for item in value)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(bytes_in(item, seen) for item in members.values())
