"""Llama 4's text model."""

from handrail.models.facts import Facts

FACTS = Facts(own_experts=True)
