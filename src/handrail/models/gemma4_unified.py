"""Gemma 4 12B with its embedders of images and sound."""

from handrail.models import gemma4, gemma4_unified_text


class ModelArgs(gemma4.ModelArgs):
    text_args = gemma4_unified_text.ModelArgs
