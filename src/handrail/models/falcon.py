"""Falcon."""

from handrail.models.facts import Facts

FACTS = Facts(linear_classes=("FalconLinear",))
