"""The function behind transformers' attention interface. It owns the KV cache; the model runs as if it had none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from handrail.runners.packed.batch import Batch, Span
from handrail.runners.packed.cache import Cache, Scoring
from handrail.runners.packed.spans import attend_span

NAME = "handrail"
CARRIER = "_handrail_carrier"

RowAttention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Scoring], torch.Tensor]
Kernel = Callable[[Batch], RowAttention]


class Attention(Protocol):
    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """Called by each layer in turn. Tensors are [tokens, heads, size]."""

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        """Sees the rest of what the layer passed."""


class Carrier:
    """Holds the pass's `Attention`. It rides on the config, as not every model hands keywords down to its layers."""

    attention: Attention | None = None


def attention_function(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    attention: Attention = getattr(module.config, CARRIER).attention
    attention.inspect(module, attention_mask, options)
    scale, sinks = options.get("scaling"), options.get("s_aux")
    scoring = Scoring(
        query.shape[-1] ** -0.5 if scale is None else scale,
        options.get("sliding_window") or None,
        options.get("softcap"),
        options.get("sinks") if sinks is None else sinks,
    )
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    # An adapter kept in float32 can widen the queries and keys alone.
    output = attention.attend(query.to(value.dtype), key.to(value.dtype), value, scoring)
    return output.contiguous()[None], None


class PagedAttention:
    """One forward pass. Layers are told apart by the order of their calls, so one that runs twice has two caches."""

    def __init__(self, cache: Cache, batch: Batch, kernel: Kernel) -> None:
        self._cache = cache
        self._kernel = kernel
        self._home = batch.tokens.device
        self._placed = {self._home: (batch, kernel(batch))}
        self._histories: dict[tuple[torch.device, int, int], torch.Tensor] = {}
        self._layer = 0

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        """The survey has seen to it."""

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        keys, values = self._cache.keys[self._layer], self._cache.values[self._layer]
        self._layer += 1
        if keys.device not in self._placed:
            moved = self._placed[self._home][0].on(keys.device)
            self._placed[keys.device] = moved, self._kernel(moved)
        batch, attend_rows = self._placed[keys.device]
        keys.index_put_((batch.slots,), key)
        values.index_put_((batch.slots,), value)
        if not batch.spans and keys.device == self._home:
            return attend_rows(query, keys, values, scoring)
        parts = []
        if rows := batch.spans[0].first if batch.spans else len(query):
            with current_device(keys.device):
                parts.append(attend_rows(query[:rows], keys, values, scoring))
        for span in batch.spans:
            own = slice(span.first, span.first + span.size)
            seen = self._history(batch, span, scoring.window, keys, values) if span.start else (key[own], value[own])
            parts.append(attend_span(query[own], *seen, scoring))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _history(
        self, batch: Batch, span: Span, window: int | None, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first, stop = max(0, span.start - window + 1) if window else 0, span.start + span.size
        if span.slot is not None:
            return keys[span.slot + first : span.slot + stop], values[span.slot + first : span.slot + stop]
        name = (keys.device, span.first, first)
        if name not in self._histories:
            self._histories[name] = batch.slots_at(span.table, torch.arange(first, stop, device=keys.device))
        return keys.index_select(0, self._histories[name]), values.index_select(0, self._histories[name])


def current_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton and CUDA graphs launch on the thread's current device, whichever one holds their tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
