"""GLM-4."""

from handrail.models.facts import Facts

FACTS = Facts(overflows_float16=True)
