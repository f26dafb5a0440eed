"""Qwen3.5-MoE with its image tower."""

from dataclasses import replace

from handrail.models import qwen3_5_moe_text, qwen3_vl
from handrail.models.base import WrapperArgs


class ModelArgs(WrapperArgs):
    text_args = qwen3_5_moe_text.ModelArgs


FACTS = replace(qwen3_vl.FACTS, gguf=qwen3_5_moe_text.FACTS.gguf)
