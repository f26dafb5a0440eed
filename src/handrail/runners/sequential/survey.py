"""Finding, by trial against a plain forward pass, the best way to feed a model, and what its cache weighs."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product, zip_longest

import torch

from handrail.core.errors import LoadError
from handrail.loading.faults import is_out_of_memory
from handrail.runners import transformers_model as stock
from handrail.runners.probe import Probe, describe, distance, plain_logits
from handrail.runners.sequential.feeder import SHORTEST_CACHED, Feeder, Manner, State, needs_windowed_cache

log = logging.getLogger(__name__)

SINGLE_STEPS = 3
# Other kinds may treat a prompt unlike the tokens after it, as one does whose window slides over the reply alone.
_CHUNKED_LAYERS = {
    "full_attention", "sliding_attention", "chunked_attention", "linear_attention", "attention", "mamba", "conv",
    "hybrid", "moe", "mlp",
}  # fmt: skip
# Sparse attention keeps the best-scored keys. Many scores tie, and which of those win depends on the chunk's shape.
_KEY_BUDGETS = ("index_topk", "index_topk_blocks", "indexer_budget", "keep_window_size")


def find_manner(model: stock.Model, probe: Probe) -> Manner:
    for manner in _candidates(model):
        if (rounding := _error(model, manner, probe)) is not None:
            chunked = replace(manner, chunks=True)
            error = _error(model, chunked, probe) if _may_chunk(model) else None
            # In 16 bits the tolerance is wide enough to hide one layer that forgets its state between chunks.
            return chunked if error is not None and error <= 2 * rounding + probe.tolerance / 8 else manner
    _require_causal(model, probe)
    return Manner(cached=False, positioned=False)


def weigh(feeder: Feeder, probe: Probe) -> tuple[int, int]:
    """The cache's bytes for each token, and its bytes for each sequence whatever the length."""
    text = probe.texts[0]
    sizes = []
    for length in (len(text) - 1, len(text)):
        state = State()
        feeder.feed(state, text, length, 0)
        sizes.append(_bytes_in(state.cache, set()))
    per_token = max(0, sizes[1] - sizes[0])
    return per_token, max(0, sizes[1] - per_token * len(text))


def _candidates(model: stock.Model) -> Iterator[Manner]:
    if stock.adapter_reads_history(model):
        return
    # Left to itself, such a model makes a cache with no room after the prompt. On CUDA, overrunning it is fatal.
    givens = (True,) if needs_windowed_cache(model) else (False, True)
    for exclusive, prepared, given, positioned in product((False, True), (False, True), givens, (True, False)):
        if positioned or not prepared:
            yield Manner(given_cache=given, prepared=prepared, positioned=positioned, exclusive=exclusive)


def _may_chunk(model: stock.Model) -> bool:
    """In these cases chunks go wrong only at lengths that the probe does not reach."""
    by_length = stock.longrope_switch(model) is not None or any(stock.length_dependent_rope(model))
    config = stock.text_config(model)
    sparse = any(hasattr(config, name) for name in _KEY_BUDGETS)
    unknown = set(getattr(config, "layer_types", None) or ()) - _CHUNKED_LAYERS
    return not (by_length or sparse or unknown or needs_windowed_cache(model))


def _error(model: stock.Model, manner: Manner, probe: Probe) -> float | None:
    """How far this manner is from a plain forward pass. None if too far, or if the model rejects it."""
    errors = []
    feeder = Feeder(model, manner)
    runs = [_run(feeder, text) for text in probe.texts]
    try:
        # In turns, unless exclusive: a model that keeps state outside its cache then mixes the texts up.
        pieces = [list(run) for run in runs] if manner.exclusive else zip(*zip_longest(*runs), strict=True)
        for index, parts in enumerate(pieces):
            first, *later = (part for part in parts if part is not None)
            errors += [probe.check(index, 0, first), probe.check(index, len(first), torch.cat(later))]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("%s does not suit the model: %s", manner, describe(error))
        return None
    return max(errors)


def _run(feeder: Feeder, text: tuple[int, ...]) -> Iterator[torch.Tensor]:
    prompt = max(1, len(text) - SINGLE_STEPS)
    stops = {min(SHORTEST_CACHED, prompt), prompt} if feeder.manner.chunks else {prompt}
    state = State()
    for start, stop in pairwise(sorted({0, *stops, *range(prompt, len(text) + 1)})):
        rows = stop - start
        logits = feeder.feed(state, text, stop, rows)
        if len(logits) != rows:
            raise ValueError(f"{len(logits)} rows of logits came back for {rows} tokens")
        yield logits
    if feeder.manner.prepared and not state.cache:
        raise ValueError("no cache came back")


def _require_causal(model: stock.Model, probe: Probe) -> None:
    text = probe.texts[0]
    kept = len(text) // 2
    changed = plain_logits(model, text[:kept] + text[:1] * (len(text) - kept))
    if distance(changed[:kept], probe.logits[0][:kept]) > probe.tolerance:
        raise LoadError(
            f"{type(stock.unwrapped(model)).__name__} is not a causal language model as configured: what it predicts "
            "at one position depends on later tokens, as in an encoder or a model that reads its prompt both ways. "
            "transformers' pipeline serves those. If it was trained as a decoder, set is_decoder in config.json."
        )


def _bytes_in(value: object, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, list | tuple):
        return sum(_bytes_in(item, seen) for item in value)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(item, seen) for item in members.values())
