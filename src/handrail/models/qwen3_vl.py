"""Qwen3-VL, whose text part is Qwen3 without a sliding window."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import BaseModel, PositiveInt

from handrail.models import qwen3
from handrail.models.base import FULL, WrapperArgs
from handrail.models.config import ModelConfig
from handrail.models.facts import Facts, ImageFacts


class TextArgs(qwen3.ModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL}
    mrope_section: ClassVar[tuple[int, ...]] = (24, 20, 20)
    mrope_interleaved: ClassVar[bool] = True

    max_position_embeddings: PositiveInt = 128_000
    rope_theta: float = 500_000.0

    def default_layer_type(self, index: int) -> str:
        return FULL


class _Tower(BaseModel):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class ModelArgs(WrapperArgs):
    text_args = TextArgs

    vision_config: dict[str, Any] | None = None

    def describe(self) -> ModelConfig:
        taps = _Tower.model_validate(self.vision_config or {}).deepstack_visual_indexes
        return replace(super().describe(), deepstack_layers=len(taps))


FACTS = Facts(
    images=ImageFacts(package="qwen3_vl", processor="Qwen3VL", image_processor="Qwen2VL", multi_axis_positions=True)
)
