"""LLaVA, and the models that keep its wrapper, such as Pixtral."""

from dataclasses import replace
from typing import Literal

from handrail.models import llama, mistral, qwen2, qwen3
from handrail.models.base import BaseModelArgs, WrapperArgs
from handrail.models.config import ModelConfig


class ModelArgs(WrapperArgs):
    # Of the tower. transformers checks them.
    vision_feature_select_strategy: Literal["default", "full"] = "default"
    image_seq_length: int = 576

    def text(self) -> BaseModelArgs:
        return self.text_of(
            llama=llama.ModelArgs, mistral=mistral.ModelArgs, qwen2=qwen2.ModelArgs, qwen3=qwen3.ModelArgs
        )

    def describe(self) -> ModelConfig:
        described = self.text().describe()
        return replace(described, tie_word_embeddings=self.tie_word_embeddings or described.tie_word_embeddings)
