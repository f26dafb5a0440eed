"""Qwen2.5-VL, whose text part is Qwen2."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveInt, model_validator

from handrail.models import qwen2
from handrail.models.base import WrapperArgs
from handrail.models.config import ModelConfig
from handrail.models.facts import Facts, ImageFacts


class TextArgs(qwen2.ModelArgs):
    mrope_section: ClassVar[tuple[int, ...]] = (16, 24, 24)

    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000.0
    max_window_layers: int | None = 80

    def head_size(self, index: int) -> int:
        return self.hidden_size // self.num_attention_heads  # transformers ignores head_dim in this family


class ModelArgs(WrapperArgs):
    text_args = TextArgs

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Move the text model's values into `text_config`. The publisher's files have them at the top level."""
        return values if values.get("text_config") else {**values, "text_config": values}

    def describe(self) -> ModelConfig:
        described = self.text().describe()
        return replace(described, tie_word_embeddings=self.tie_word_embeddings or described.tie_word_embeddings)


FACTS = Facts(
    images=ImageFacts(
        package="qwen2_5_vl", processor="Qwen2_5_VL", image_processor="Qwen2VL", multi_axis_positions=True
    )
)
