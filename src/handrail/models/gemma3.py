"""Gemma 3 with its image tower. The wrapper does not cap the logits, and every layer reads an image both ways."""

from dataclasses import replace

from handrail.models import gemma3_text
from handrail.models.base import Flag, WrapperArgs
from handrail.models.config import ModelConfig


class ModelArgs(WrapperArgs):
    text_args = gemma3_text.ModelArgs

    tie_word_embeddings: Flag = True
    mm_tokens_per_image: int = 256

    def describe(self) -> ModelConfig:
        described = super().describe().with_attentions(lambda attention: replace(attention, bidirectional=True))
        return replace(described, logit_soft_cap=None, max_span=self.mm_tokens_per_image)
