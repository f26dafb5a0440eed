"""A model's output layer on a few rows at a time. The logits of a whole prompt can outweigh the model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from handrail.loading.faults import is_out_of_memory
from handrail.runners import transformers_model as stock
from handrail.runners.probe import Probe, describe
from handrail.runners.sequential.feeder import Feeder, State

log = logging.getLogger(__name__)


class Head:
    def __init__(self, layer: torch.nn.Module, feeder: Feeder, token: int) -> None:
        self._layer, self._feeder, self._token = layer, feeder, token

    @contextmanager
    def last_row_only(self) -> Iterator[list[torch.Tensor]]:
        """A forward pass within it gives one row of logits. The list receives the layer's whole input."""
        inputs: list[torch.Tensor] = []

        def withhold(_: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> torch.Tensor:
            inputs.append(given[0])
            return given[0][:, -1:]

        with self._layer.register_forward_pre_hook(withhold):
            yield inputs

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """`hidden` stands in for the layer's input in a pass of one token, so the model scales or caps it as ever."""
        with self._layer.register_forward_pre_hook(lambda *_: hidden):
            return self._feeder.feed(State(), (self._token,), 1, hidden.shape[1])


def find_head(model: stock.Model, feeder: Feeder, probe: Probe) -> Head | None:
    """None if the model does not give the probe's logits that way."""
    text = probe.texts[0]
    try:
        head = Head(stock.unwrapped(model).get_output_embeddings(), feeder, text[0])
        with head.last_row_only() as inputs:
            last = feeder.feed(State(), text, len(text), len(text))
        [hidden] = inputs
        probe.check(0, 0, torch.cat([head.logits(hidden[:, -len(text) : -1]), last]))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.warning("Scoring a prompt will hold all of its logits at once, on this model: %s", describe(error))
        return None
    return head
