"""Gemma 4 with its image and audio towers. The wrapper reads their placeholder tokens as padding."""

from dataclasses import replace
from typing import Any, ClassVar

from handrail.models import gemma4_text
from handrail.models.base import Flag, WrapperArgs
from handrail.models.config import ModelConfig
from handrail.models.facts import Facts, ImageAttention, ImageFacts

MAX_SOFT_TOKENS = 1120  # the most tokens that Gemma 4's processor can be set to give an image


class ModelArgs(WrapperArgs):
    text_args: ClassVar[type[gemma4_text.ModelArgs]] = gemma4_text.ModelArgs
    bidirectional: ClassVar[ImageAttention] = ImageAttention(max_span=MAX_SOFT_TOKENS, sliding_only=True)

    tie_word_embeddings: Flag = True
    image_token_id: int | None = 258_880
    video_token_id: int | None = 258_884
    audio_token_id: int | None = 258_881

    def describe(self) -> ModelConfig:
        padding = self.text_config.get("pad_token_id") or 0
        tokens = (self.image_token_id, self.video_token_id, self.audio_token_id)
        read_as = tuple((token, padding) for token in tokens if token is not None)
        described = replace(super().describe(), read_as=read_as)
        attention = self.image_attention(self.text())
        return attention.applied_to(described) if attention else described

    @classmethod
    def image_attention(cls, text_config: Any) -> ImageAttention | None:
        """Return how an image's tokens see each other, or None if they are causal, as in the smaller models."""
        return cls.bidirectional if text_config.use_bidirectional_attention == "vision" else None


def isolate_tower(config: Any) -> None:
    """Leave out the audio tower, and the per-layer inputs for which the wrapper would ask the text model."""
    config.audio_config, config.text_config.hidden_size_per_layer_input = None, 0


FACTS = Facts(
    images=ImageFacts(
        package="gemma4",
        processor="Gemma4",
        image_processor="Gemma4",
        attention=lambda config: ModelArgs.image_attention(config.get_text_config()),
        isolate_tower=isolate_tower,
        imports_torchvision=True,
    )
)
