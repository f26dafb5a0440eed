"""Runs a transformers model whose matrices are never loaded: the caller computes each one's product as it is reached.

A model of any depth therefore needs only the memory of one matrix and of the batch's activations.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor

from handrail.checkpoint.layout import Layout
from handrail.checkpoint.merge import MergedWeights
from handrail.hf.architecture import class_and_config
from handrail.hf.model import quietly
from handrail.repo.stored import as_float32


def uses_eager_attention(layout: Layout) -> bool:
    return "sdpa" not in layout.attention


class LayerwiseModel:
    """The text decoder of a described model, in float32, without its output layer."""

    def __init__(self, weights: MergedWeights, layout: Layout, device: torch.device) -> None:
        kind, config = class_and_config(weights.config, trusted=False)
        with init_empty_weights(include_buffers=False), quietly():
            self._model = kind._from_config(
                config, attn_implementation="eager" if uses_eager_attention(layout) else "sdpa"
            ).eval()
        self._weights, self._device = weights, device
        self._decoder_name = layout.embeddings.rsplit(".", 2)[0]
        self.towers: tuple[str, ...] = getattr(self._model, "towers", ())

    def replace(self, forwards: Mapping[str, Callable[..., Tensor]]) -> None:
        """Give the named modules these forward functions, and load the small tensors of all others."""
        decoder = self._model.get_submodule(self._decoder_name)
        for name, module in decoder.named_modules(prefix=self._decoder_name):
            if name in forwards:
                module.forward = forwards[name]
            elif isinstance(module, torch.nn.Embedding):
                table: Any = module
                table.forward = partial(self._embed, f"{name}.weight", table, table.forward)
            else:
                for leaf, _ in list(module.named_parameters(recurse=False)):
                    setattr(module, leaf, torch.nn.Parameter(self.read(f"{name}.{leaf}"), requires_grad=False))
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                if f"{name}.{leaf}" in self._weights:
                    buffer = self.read(f"{name}.{leaf}")
                setattr(module, leaf, buffer.to(self._device, torch.float32 if buffer.is_floating_point() else None))

    def watch(self, names: Collection[str], see: Callable[[Tensor], None]) -> None:
        """Call `see` with the input of each of the named modules, before the module runs."""
        for name in names:
            self._model.get_submodule(name).register_forward_pre_hook(lambda _, inputs: see(inputs[0]))

    def read(self, name: str) -> Tensor:
        return torch.from_numpy(self._weights.read(name)).to(self._device)

    def run(self, ids: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
        """Return the last hidden states. `visible` is [sequence, query, key], or None for causal attention."""
        mask = None if visible is None else torch.where(visible[:, None], 0.0, torch.finfo(torch.float32).min)
        decoder = self._model.get_submodule(self._decoder_name)
        hidden: Tensor = decoder(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False)[0]
        return hidden

    def _embed(self, name: str, module: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """Run a table of embeddings, of which only the rows that `ids` names are read."""
        [stored] = self._weights.stored(name).values()
        used, places = torch.unique(ids, return_inverse=True)
        table = stored.read() if stored.load else None  # such a file has no way to read a single row
        rows = [stored.read(range(row, row + 1)) if table is None else table[row : row + 1] for row in used.tolist()]
        weight = torch.from_numpy(as_float32(np.concatenate(rows))).to(self._device)
        module.weight, module.padding_idx = torch.nn.Parameter(weight, requires_grad=False), None
        return forward(places)
