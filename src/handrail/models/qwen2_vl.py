"""Qwen2-VL."""

from handrail.models.facts import Facts, ImageFacts

FACTS = Facts(
    images=ImageFacts(package="qwen2_vl", processor="Qwen2VL", image_processor="Qwen2VL", multi_axis_positions=True)
)
