"""Qwen3-VL, whose text part is Qwen3 without a sliding window."""

from typing import ClassVar

from pydantic import PositiveInt

from handrail.models import qwen3
from handrail.models.base import FULL, WrapperArgs


class TextArgs(qwen3.ModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL}

    max_position_embeddings: PositiveInt = 128_000
    rope_theta: float = 500_000.0

    def default_layer_type(self, index: int) -> str:
        return FULL


class ModelArgs(WrapperArgs):
    text_args = TextArgs
