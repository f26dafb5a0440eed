"""Gemma 3n's text model."""

from handrail.models.facts import Facts

FACTS = Facts(overflows_float16=True)
