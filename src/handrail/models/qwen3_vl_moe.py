"""Qwen3-VL with a mixture of experts, which takes images as Qwen3-VL does."""

from handrail.models import qwen3_vl

FACTS = qwen3_vl.FACTS
