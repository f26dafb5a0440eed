"""Pixtral's vision tower, which Mistral 3 and some models in LLaVA's wrapper have."""

from handrail.models.facts import Facts

FACTS = Facts(masks_patch_pairs=True)
