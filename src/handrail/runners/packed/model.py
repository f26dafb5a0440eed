"""The stock model, called on packed tokens."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, PretrainedConfig

from handrail.runners import transformers_model as stock
from handrail.runners.packed.attention import CARRIER, NAME, Attention, Carrier, attention_function, current_device
from handrail.runners.packed.batch import Batch
from handrail.runners.packed.linear import few_row_forwards
from handrail.runners.packed.rotary import rope_switch, rotary_table

_IMPLEMENTATION = "_attn_implementation_internal"
_ABSENT = object()


class PackedModel:
    """Outside `engaged` the model is as it was loaded, so stepping down to `sequential` has nothing to undo."""

    def __init__(self, model: stock.Model, context_length: int) -> None:
        AttentionInterface.register(NAME, attention_function)
        self.devices = stock.devices(model)
        self.rope_switch = rope_switch(model, context_length)
        self._model = base = stock.unwrapped(model)
        self._head = base.get_output_embeddings()
        self._takes_cache_position = "cache_position" in stock.arguments(base)
        self._carrier = Carrier()
        held = (getattr(module, "config", None) for module in base.modules())  # a part may have its own copy
        configs = {id(config): config for config in held if isinstance(config, PretrainedConfig)}
        self._swaps: list[tuple[dict[str, Any], str, Any]] = [
            (vars(config), name, value)
            for config in configs.values()
            for name, value in ((_IMPLEMENTATION, NAME), (CARRIER, self._carrier))
        ]
        if table := rotary_table(base, context_length):
            self._swaps.append((table[0]._modules, "rotary_emb", table[1]))
        self._eager_swaps = [(vars(layer), "forward", forward) for layer, forward in few_row_forwards(base)]
        self._constants: dict[str, Any] = {"use_cache": False}
        if importlib.util.find_spec("transformers.masking_utils") is None:
            # Before 4.53, a model builds a dense mask across the batch unless it is handed a 4-D one, and Gemma reads
            # the last position back from the device unless it is told one. Only that mask depends on it.
            self._constants["attention_mask"] = torch.zeros(1, 1, 1, 1, dtype=base.dtype, device=self.devices[0])
            stacks = (child for child in base.modules() if hasattr(child, "layers"))
            if any("last_cache_position" in stock.arguments(stack) for stack in stacks):
                self._constants["last_cache_position"] = 0

    @contextmanager
    def engaged(self, eager: bool = False) -> Iterator[None]:
        swaps = self._swaps + self._eager_swaps if eager else self._swaps
        before = [place.get(name, _ABSENT) for place, name, _ in swaps]
        for place, name, value in swaps:
            place[name] = value
        try:
            with current_device(self.devices[0]):
                yield
        finally:
            for (place, name, _), value in zip(swaps, before, strict=True):
                if value is _ABSENT:
                    place.pop(name, None)
                else:
                    place[name] = value
            self._carrier.attention = None

    def all_logits(self, batch: Batch, attention: Attention) -> torch.Tensor:
        """A row for each token. Call it inside `engaged`."""
        extra = {"cache_position": batch.positions} if self._takes_cache_position else {}
        self._carrier.attention = attention
        output = self._model(input_ids=batch.tokens[None], position_ids=batch.rotary[None], **self._constants, **extra)
        self._carrier.attention = None  # here too, or a compiled step would rebuild it on the way out
        logits: torch.Tensor = output[0][0]
        return logits

    def wanted_logits(self, batch: Batch, attention: Attention, count: int) -> torch.Tensor:
        """Only the first `count` of `batch.wanted` reach the output layer.

        `logits_to_keep` cannot do this: its indices would be on the wrong device when the model is spread over several.
        """
        wanted = batch.wanted[: max(1, count)]  # quantised layers reject an empty input

        def select(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return inputs[0].index_select(-2, wanted.to(inputs[0].device))

        with self.engaged(eager=True), self._head.register_forward_pre_hook(select):
            return self.all_logits(batch, attention)[:count]
