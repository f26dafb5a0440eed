"""Gemma 3n, which looks up the last ids of its vocabulary in its image and audio embedders in every pass."""

from handrail.models.facts import Facts

FACTS = Facts(overflows_float16=True, reached_by_text=("embed_vision", "embed_audio"))
