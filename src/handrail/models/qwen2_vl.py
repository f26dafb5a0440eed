"""Qwen2-VL. Under transformers 4.51.3 it runs on `sequential` in place of `packed`, and so does Qwen2.5-VL."""

from handrail.models.facts import Facts, ImageFacts

FACTS = Facts(
    images=ImageFacts(package="qwen2_vl", processor="Qwen2VL", image_processor="Qwen2VL", multi_axis_positions=True)
)
