"""LLaVA, and the models that keep its wrapper, such as Pixtral."""

from dataclasses import replace
from typing import Any, Literal

from handrail.models import llama, mistral, qwen2, qwen3
from handrail.models.base import BaseModelArgs, WrapperArgs
from handrail.models.config import ModelConfig
from handrail.models.facts import Facts, ImageFacts


class ModelArgs(WrapperArgs):
    # Options of the vision tower. They are listed here only because transformers checks their types.
    vision_feature_select_strategy: Literal["default", "full"] = "default"
    image_seq_length: int = 576

    def text(self) -> BaseModelArgs:
        return self.text_of(
            llama=llama.ModelArgs, mistral=mistral.ModelArgs, qwen2=qwen2.ModelArgs, qwen3=qwen3.ModelArgs
        )

    def describe(self) -> ModelConfig:
        described = self.text().describe()
        return replace(described, tie_word_embeddings=self.tie_word_embeddings or described.tie_word_embeddings)


def processor_defaults(config: Any) -> dict[str, Any]:
    tower = config.vision_config
    return {
        "patch_size": tower.patch_size,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "num_additional_image_tokens": int(tower.model_type == "clip_vision_model"),  # CLIP's class token
    }


FACTS = Facts(
    images=ImageFacts(package="llava", processor="Llava", image_processor="CLIP", processor_defaults=processor_defaults)
)
