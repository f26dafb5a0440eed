"""The function behind transformers' attention interface. It owns the KV cache; the model runs as if it had none."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from handrail.core.runner import Work
from handrail.runners.packed.batch import Batch, Chunk
from handrail.runners.packed.kernels import attend_chunk
from handrail.runners.packed.kv_cache import AttentionParams, KVCache
from handrail.runners.packed.recurrent.layers import Recurrence

NAME = "handrail"
FORWARD_CONTEXT = "_handrail_forward_context"

RowAttention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionParams], torch.Tensor]
# Takes the query, key and value, a layer's keys and values, and the slots to fill. Returns the query to attend with.
Store = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class AttentionKernel(Protocol):
    """An implementation of paged attention, which serves all of a batch's rows in one call."""

    @property
    def needs_tiles(self) -> bool:
        """Whether the kernel reads `Batch.tiles`, so that its shapes depend on the lengths of the rows' contexts."""

    def takes(self, works: Sequence[Work], device: torch.device) -> list[bool]:
        """Return for each work whether it should go as rows. Any other is a chunk, for torch's own attention."""

    def __call__(self, batch: Batch) -> RowAttention:
        """Return the function that computes attention for this batch's rows, in any layer."""


def plain_store(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    """Write the new keys and values to their slots in the cache, and return the query unchanged."""
    keys.index_put_((slots,), key)
    values.index_put_((slots,), value)
    return query


class Attention(Protocol):
    """The attention of one forward pass, which each of the model's attention layers calls in turn."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, params: AttentionParams, store: Store
    ) -> torch.Tensor:
        """Return the attention's output for the next layer. All tensors are [tokens, heads, size]."""

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        """Look at the mask and the other options that the layer passed, and raise if they cannot be honoured."""


class ForwardContext:
    """The attention and the recurrence that the layers of the running forward pass call.

    It is stored on the model's config, as not every model hands keyword arguments down to its layers.
    """

    attention: Attention | None = None
    recurrence: Recurrence | None = None


def attention_function(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Pass a layer's call of transformers' attention interface on to the running pass's `Attention`."""
    attention: Attention = getattr(module.config, FORWARD_CONTEXT).attention
    attention.inspect(module, attention_mask, options)
    scale, sinks = options.get("scaling"), options.get("s_aux")
    params = AttentionParams(
        query.shape[-1] ** -0.5 if scale is None else scale,
        options.get("sliding_window") or None,
        options.get("softcap"),
        options.get("sinks") if sinks is None else sinks,
    )
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    # An adapter kept in float32 can widen the queries and keys alone.
    output = attention.attend(query.to(value.dtype), key.to(value.dtype), value, params, plain_store)
    return output.contiguous()[None], None


class PagedAttention:
    """Attention over the paged KV cache, for one forward pass.

    Layers are told apart by the order of their calls, so a layer that runs twice has two caches.
    """

    def __init__(self, cache: KVCache, batch: Batch, kernel: AttentionKernel, sliding_only: bool = False) -> None:
        """Prepare a pass. With `sliding_only`, an image's tokens see each other only in the sliding layers."""
        self._sliding_only = sliding_only
        self._cache = cache
        self._kernel = kernel
        self._batch, self._home = batch, batch.tokens.device
        self._placed: dict[tuple[torch.device, bool, bool], tuple[Batch, RowAttention]] = {}
        self._pasts: dict[tuple[torch.device, int, int], torch.Tensor] = {}
        self._layer = 0

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        """Do nothing: `self_check.Survey` refused any unknown mask or option when the model was loaded."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, params: AttentionParams, store: Store
    ) -> torch.Tensor:
        layer = self._cache.layers[self._layer]
        keys, values = self._cache.keys[self._layer], self._cache.values[self._layer]
        self._layer += 1
        causal = self._sliding_only and params.window is None
        if (view := (keys.device, layer.slides, causal)) not in self._placed:
            batch = self._batch.windowed() if layer.slides else self._batch
            batch = batch if keys.device == self._home else batch.on(keys.device)
            batch = batch.causal() if causal else batch
            self._placed[view] = batch, self._kernel(batch)
        batch, attend_rows = self._placed[view]
        if layer.source is None:
            query = store(query, key, value, keys, values, batch.slots)
        if not batch.chunks and keys.device == self._home:
            return attend_rows(query, keys, values, params)
        parts = []
        if rows := batch.chunks[0].first if batch.chunks else len(query):
            with current_device(keys.device):
                parts.append(attend_rows(query[:rows], keys, values, params))
        for chunk in batch.chunks:
            seen = self._past(batch, chunk, params.window, keys, values)
            own, unseen = slice(chunk.first, chunk.first + chunk.size), chunk.start + chunk.size - len(seen[0])
            last_visible = batch.last_visible[own] - unseen if batch.bidirectional else None
            parts.append(attend_chunk(query[own], *seen, params, last_visible))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _past(
        self, batch: Batch, chunk: Chunk, window: int | None, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cached keys and values that a chunk sees. They are copied unless its blocks are adjacent."""
        first, stop = max(0, chunk.start - window + 1) if window else 0, chunk.start + chunk.size
        if chunk.slot is not None:
            return keys[chunk.slot + first : chunk.slot + stop], values[chunk.slot + first : chunk.slot + stop]
        name = (keys.device, chunk.table, first)
        if name not in self._pasts:
            self._pasts[name] = batch.slots_at(chunk.table, torch.arange(first, stop, device=keys.device))
        return keys.index_select(0, self._pasts[name]), values.index_select(0, self._pasts[name])


def current_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `device` is the thread's current CUDA device.

    Triton and CUDA graphs launch on the current device, whichever one holds their tensors.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
