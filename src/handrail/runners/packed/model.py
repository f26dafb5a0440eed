"""Calls a transformers model on the packed tokens of many sequences, and swaps the few modules that need it."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, PretrainedConfig

from handrail.core.parts import Part
from handrail.runners import UnsupportedError
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.images import ImageEmbedder
from handrail.runners.gpu.transformers_model import Forwards, Swap, forward_swaps, swapped
from handrail.runners.packed import experts
from handrail.runners.packed.adapters import AdapterMapping, Adapters
from handrail.runners.packed.attention import (
    FORWARD_CONTEXT,
    NAME,
    Attention,
    ForwardContext,
    attention_function,
    current_device,
)
from handrail.runners.packed.batch import Batch
from handrail.runners.packed.recurrent.layers import Recurrence, packed_forward, recurrent_layers
from handrail.runners.packed.recurrent.state import StateSurvey

_IMPLEMENTATION = "_attn_implementation_internal"
_FEW_ROWS = range(6, 65)


class PackedModel:
    """A transformers model, with the swaps that make it run a packed batch.

    Outside `engaged` the model is as it was loaded, so stepping down to `sequential` has nothing to undo.
    """

    def __init__(self, model: hf.Model, context_length: int) -> None:
        AttentionInterface.register(NAME, attention_function)
        self.devices = hf.devices(model)
        self.rope_switch = rope_switch(model, context_length)
        self.adapters, self.images = Adapters(model), ImageEmbedder(model)
        self._model = base = hf.unwrapped(model)
        self._head = base.get_output_embeddings()
        self._takes_cache_position = "cache_position" in hf.arguments(base)
        self._context = ForwardContext()
        held = (getattr(module, "config", None) for module in base.modules())  # a part may have its own copy
        configs = {id(config): config for config in held if isinstance(config, PretrainedConfig)}
        self._swaps: list[Swap] = [
            (vars(config), name, value)
            for config in configs.values()
            for name, value in ((_IMPLEMENTATION, NAME), (FORWARD_CONTEXT, self._context))
        ]
        if table := rotary_table(base, context_length):
            self._swaps.append((table[0]._modules, "rotary_emb", table[1]))
        self._swaps += forward_swaps({it: packed_forward(it, self._recurrence) for it in recurrent_layers(base)})
        self.expert_bytes = experts.copied_bytes(base)  # for each token of a graph
        self.experts_wait = experts.lack_their_kernel(base)
        self._swaps += experts.grouping(configs.values())
        self._graph_swaps = experts.copying(configs.values()) if self.expert_bytes else []
        self._eager_swaps = forward_swaps(dict(few_row_forwards(base)))
        self.fused: Forwards = {}
        self.parts: dict[str, Part] = {}  # by name, the form that each part got
        self._constants: dict[str, Any] = {"use_cache": False}
        if importlib.util.find_spec("transformers.masking_utils") is None:
            # Before 4.53, a model builds a dense mask across the batch unless it is handed a 4-D one, and Gemma reads
            # the last position back from the device unless it is told one. Only that mask depends on it.
            self._constants["attention_mask"] = torch.zeros(1, 1, 1, 1, dtype=base.dtype, device=self.devices[0])
            stacks = (child for child in base.modules() if hasattr(child, "layers"))
            if any("last_cache_position" in hf.arguments(stack) for stack in stacks):
                self._constants["last_cache_position"] = 0

    def record(self, part: Part) -> None:
        self.parts[part.name] = part

    @contextmanager
    def engaged(self, eager: bool = False, fused: bool = True, mapping: AdapterMapping | None = None) -> Iterator[None]:
        """Apply the swaps for the duration of the block.

        `eager` is for a step outside a graph, `fused` includes the fused layers, and `mapping` gives each row's
        adapter.
        """
        swaps = self._swaps + (self._eager_swaps if eager else self._graph_swaps)
        swaps += forward_swaps(self.fused) if fused else []
        swaps += mapping.swaps if mapping else []
        self.adapters.mapping = mapping
        try:
            with swapped(swaps), current_device(self.devices[0]):
                yield
        finally:
            self._context.attention = self._context.recurrence = self.adapters.mapping = None

    def all_logits(self, batch: Batch, attention: Attention, recurrence: Recurrence | None = None) -> torch.Tensor:
        """Run the model, and return a row of logits for each token. Call this inside `engaged`.

        Without `recurrence`, a model with recurrent layers gives the right shapes but not the right values.
        """
        extra = {"cache_position": batch.positions} if self._takes_cache_position else {}
        self._context.attention, self._context.recurrence = attention, recurrence or StateSurvey()
        positions = batch.rotary.unsqueeze(-2)
        output = self._model(input_ids=batch.tokens[None], position_ids=positions, **self._constants, **extra)
        self._context.attention = self._context.recurrence = None  # or a compiled step would rebuild them at its end
        logits: torch.Tensor = output[0][0]
        return logits

    def wanted_logits(
        self,
        batch: Batch,
        attention: Attention,
        count: int,
        recurrence: Recurrence | None = None,
        mappings: tuple[AdapterMapping, AdapterMapping] | None = None,
    ) -> torch.Tensor:
        """Run the model, and return logits only for the first `count` tokens of `batch.wanted`.

        Only those tokens reach the output layer, so `mappings` has one adapter mapping for the decoder and a second for
        that layer.
        """
        wanted = batch.wanted[: max(1, count)]  # quantised layers reject an empty input
        mapping, output_mapping = mappings or (None, None)
        with self.engaged(eager=True, mapping=mapping), self.selecting(wanted, output_mapping):
            return self.all_logits(batch, attention, recurrence)[:count]

    def selecting(self, wanted: torch.Tensor, mapping: AdapterMapping | None = None) -> AbstractContextManager[Any]:
        """Return a context in which only the `wanted` tokens reach the output layer, with the adapters of `mapping`.

        transformers' `logits_to_keep` cannot do this: its indices would be on the wrong device when the model is spread
        over several.
        """

        def select(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            self.adapters.mapping = mapping
            return inputs[0].index_select(-2, wanted.to(inputs[0].device))

        hook: AbstractContextManager[Any] = self._head.register_forward_pre_hook(select)
        return hook

    def _recurrence(self) -> Recurrence:
        assert self._context.recurrence is not None
        return self._context.recurrence


class RotaryTable(torch.nn.Module):
    """A table of what the model's rotary module returns for each position, which takes that module's place.

    With LongRoPE the first `switch` rows serve sequences of up to that length. Position p of a longer sequence is in
    row `switch + p`. The table also avoids the module's test of the sequence's length, which would stall a CUDA graph.
    """

    def __init__(self, rotary: torch.nn.Module, like: torch.Tensor, context_length: int, switch: int | None) -> None:
        super().__init__()
        lengths = [context_length] if switch is None else [switch, context_length]
        tables = [rotary(like, torch.arange(length, device=like.device)[None]) for length in lengths]
        self._parts = [torch.cat(parts, dim=1)[0].to(like.device) for parts in zip(*tables, strict=True)]

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(part[position_ids.to(part.device)] for part in self._parts)


def rope_switch(model: hf.Model, context_length: int) -> int | None:
    """Return the length at which LongRoPE changes its frequencies, or None if no sequence can pass it."""
    switch = hf.longrope_switch(model)
    return switch if switch is not None and switch < context_length else None


@torch.no_grad()
def rotary_table(model: hf.Model, context_length: int) -> tuple[torch.nn.Module, RotaryTable] | None:
    """Return the module whose `rotary_emb` depends on the sequence's length, and a table to replace that.

    Return None if the model's RoPE does not depend on the length.
    """
    found = list(hf.length_dependent_rope(model))
    switch = rope_switch(model, context_length)
    if not found and switch is None:
        return None
    holders = [module for module in model.modules() if found and getattr(module, "rotary_emb", None) is found[0][0]]
    if len(found) != 1 or len(holders) != 1 or hf.arguments(found[0][0]) != {"x", "position_ids"}:
        raise UnsupportedError("its rotary embedding depends on the sequence's length in an unknown way")
    rotary, kind = found[0]
    if kind != "longrope" and context_length > hf.text_config(model).max_position_embeddings:
        raise UnsupportedError(
            'its dynamic RoPE changes at every step past max_position_embeddings (runner = "packed" stops there)'
        )
    like = torch.empty(1, dtype=model.dtype, device=hf.devices(model)[0])
    return holders[0], RotaryTable(rotary, like, context_length, switch)


def few_row_forwards(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, Callable[..., torch.Tensor]]]:
    """Yield each float32 `Linear` on the CPU, with a forward pass that is faster for a few rows.

    Subclasses and layers under accelerate's hooks are left out, as they have forward passes of their own.
    """
    for module in model.modules():
        if type(module) is not torch.nn.Linear or "forward" in vars(module):
            continue
        if module.weight.device.type == "cpu" and module.weight.dtype == torch.float32:
            yield module, partial(_forward, module)


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.numel() // inputs.shape[-1] not in _FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    # MKL is up to half as fast again with the large matrix on the left.
    outputs = (layer.weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
