"""Gemma 4 12B: Gemma 4 without per-layer embeddings."""

from typing import Literal

from pydantic import PositiveInt

from handrail.models import gemma4_text


class ModelArgs(gemma4_text.ModelArgs):
    max_position_embeddings: PositiveInt = 262_144
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: Literal[0] | None = None
    enable_moe_block: Literal[False] = False
    use_bidirectional_attention: bool | str | None = "vision"
