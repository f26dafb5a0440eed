"""Gemma 3 with its image tower. The wrapper does not cap the logits."""

from dataclasses import replace

from handrail.models import gemma3_text
from handrail.models.base import Flag, WrapperArgs
from handrail.models.config import ModelConfig


class ModelArgs(WrapperArgs):
    text_args = gemma3_text.ModelArgs

    tie_word_embeddings: Flag = True

    def describe(self) -> ModelConfig:
        return replace(super().describe(), logit_soft_cap=None)
