"""Ministral: Mistral in which `layer_types` says which layers slide."""

from dataclasses import replace
from typing import ClassVar

from handrail.models import mistral
from handrail.models.base import FULL, SLIDING
from handrail.models.config import Attention
from handrail.models.facts import Facts


class ModelArgs(mistral.ModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, SLIDING}

    def default_layer_type(self, index: int) -> str:
        return FULL if self.sliding_window is None else SLIDING

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self.layer_type(index) == SLIDING else None
        return replace(super().attention(index), sliding_window=window)


FACTS = Facts(gguf=mistral.FACTS.gguf)
