"""Gemma 4 12B with its embedders of images and sound."""

from handrail.models import gemma4, gemma4_unified_text
from handrail.models.facts import Facts, ImageAttention, ImageFacts


class ModelArgs(gemma4.ModelArgs):
    text_args = gemma4_unified_text.ModelArgs
    # Every layer sees all of an image, as in transformers' forward pass. Its static cache has Gemma 4's mask instead.
    bidirectional = ImageAttention(max_span=gemma4.MAX_SOFT_TOKENS, window_spares_spans=True)


FACTS = Facts(
    images=ImageFacts(
        package="gemma4_unified",
        processor="Gemma4Unified",
        image_processor="Gemma4Unified",
        attention=lambda config: ModelArgs.image_attention(config.get_text_config()),
        isolate_tower=gemma4.isolate_tower,
        needs_torchvision=True,
    )
)
