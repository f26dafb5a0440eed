"""Attention for a model in which only some kinds of layer can use the Triton kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from handrail.core.runner import Work
from handrail.runners.packed.attention import AttentionKernel, RowAttention
from handrail.runners.packed.batch import Batch
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams


class LayerKind(NamedTuple):
    """What the attention layers that get the same kernel have in common."""

    query_heads: int
    heads: int
    key_size: int
    value_size: int
    sliding: bool  # the window's width is left out, as the self-check narrows it

    @classmethod
    def of(cls, layer: AttentionLayer) -> Self:
        return cls(layer.query_heads, layer.heads, layer.key_size, layer.value_size, layer.params.window is not None)

    def __str__(self) -> str:
        return f"the {'sliding' if self.sliding else 'full-attention'} layers with heads of size {self.key_size}"


@dataclass(frozen=True, slots=True)
class MixedKernel:
    """An `AttentionKernel` that gives some kinds of layer to the portable kernel, and the others to a faster one."""

    faster: AttentionKernel
    portable_kinds: frozenset[LayerKind]
    needs_tiles = True

    def takes(self, works: Sequence[Work], device: torch.device) -> list[bool]:
        return TileKernel.takes(works, device)  # all layers share the batch's rows, and the faster kernel takes any

    def __call__(self, batch: Batch) -> RowAttention:
        faster, portable = self.faster(batch), TileKernel(batch)

        def attend(
            query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
        ) -> torch.Tensor:
            kind = LayerKind(query.shape[1], keys.shape[1], keys.shape[2], values.shape[2], params.window is not None)
            return (portable if kind in self.portable_kinds else faster)(query, keys, values, params)

        return attend
