"""Gemma 4 12B with its embedders of images and sound."""

from dataclasses import replace

from handrail.models import gemma4, gemma4_unified_text
from handrail.models.config import Attention


class ModelArgs(gemma4.ModelArgs):
    text_args = gemma4_unified_text.ModelArgs

    def both_ways(self, attention: Attention) -> Attention:
        """Every layer sees all of an image, as in transformers' forward pass. Its static cache has Gemma 4's mask."""
        return replace(attention, bidirectional=True, window_spares_spans=True)
