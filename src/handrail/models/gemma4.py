"""Gemma 4 with its image and audio towers. The wrapper reads their placeholder tokens as padding."""

from dataclasses import replace
from typing import ClassVar

from handrail.models import gemma4_text
from handrail.models.base import Flag, WrapperArgs
from handrail.models.config import Attention, ModelConfig

_MAX_SOFT_TOKENS = 1120  # the most that its processor can be set to give an image


class ModelArgs(WrapperArgs):
    text_args: ClassVar[type[gemma4_text.ModelArgs]] = gemma4_text.ModelArgs

    tie_word_embeddings: Flag = True
    image_token_id: int | None = 258_880
    video_token_id: int | None = 258_884
    audio_token_id: int | None = 258_881

    def describe(self) -> ModelConfig:
        padding = self.text_config.get("pad_token_id") or 0
        tokens = (self.image_token_id, self.video_token_id, self.audio_token_id)
        read_as = tuple((token, padding) for token in tokens if token is not None)
        described = replace(super().describe(), read_as=read_as)
        if self.text_args.model_validate(self.text_config).use_bidirectional_attention != "vision":
            return described
        return replace(described.with_attentions(self.both_ways), max_span=_MAX_SOFT_TOKENS)

    def both_ways(self, attention: Attention) -> Attention:
        """In the larger models, the sliding layers read an image both ways."""
        return replace(attention, bidirectional=bool(attention.sliding_window))
