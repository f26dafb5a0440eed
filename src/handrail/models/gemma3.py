"""Gemma 3 with its vision tower. The wrapper does not cap logits, and an image's tokens all see each other.

transformers 4.51.3 lets an image see later images too. Here it sees only itself, as in version 5.
"""

from dataclasses import replace
from typing import Any

from handrail.models import gemma3_text
from handrail.models.base import Flag, WrapperArgs
from handrail.models.config import ModelConfig
from handrail.models.facts import Facts, ImageAttention, ImageFacts


class ModelArgs(WrapperArgs):
    text_args = gemma3_text.ModelArgs

    tie_word_embeddings: Flag = True
    mm_tokens_per_image: int = 256

    def describe(self) -> ModelConfig:
        return replace(_image_attention(self).applied_to(super().describe()), logit_soft_cap=None)


def _image_attention(config: Any) -> ImageAttention:
    return ImageAttention(max_span=config.mm_tokens_per_image)


FACTS = Facts(
    overflows_float16=True,
    images=ImageFacts(
        package="gemma3",
        processor="Gemma3",
        image_processor="Gemma3",
        processor_defaults=lambda config: {"image_seq_length": config.mm_tokens_per_image},
        attention=_image_attention,
    ),
    gguf=gemma3_text.FACTS.gguf,
)
