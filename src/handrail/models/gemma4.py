"""Gemma 4 with its image and audio towers. The wrapper reads their placeholder tokens as padding."""

from dataclasses import replace

from handrail.models import gemma4_text
from handrail.models.base import Flag, WrapperArgs
from handrail.models.config import ModelConfig


class ModelArgs(WrapperArgs):
    text_args = gemma4_text.ModelArgs

    tie_word_embeddings: Flag = True
    image_token_id: int | None = 258_880
    video_token_id: int | None = 258_884
    audio_token_id: int | None = 258_881

    def describe(self) -> ModelConfig:
        padding = self.text_config.get("pad_token_id") or 0
        tokens = (self.image_token_id, self.video_token_id, self.audio_token_id)
        read_as = tuple((token, padding) for token in tokens if token is not None)
        return replace(super().describe(), read_as=read_as)
