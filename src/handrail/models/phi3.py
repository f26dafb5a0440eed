"""Phi-3, Phi-3.5 and Phi-4: projections that are joined into one layer, and RoPE on all or part of each head."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveInt

from handrail.models.base import BaseModelArgs
from handrail.models.config import MLP, Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(BaseModelArgs):
    partial_rotary: ClassVar[bool] = True

    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None

    def attention(self, index: int) -> Attention:
        # The long models name a window that is wider than their context.
        slides = self.sliding_window and self.sliding_window < self.max_position_embeddings
        return replace(super().attention(index), joined=True, sliding_window=self.sliding_window if slides else None)

    def mlp(self, index: int) -> MLP:
        return replace(super().mlp(index), joined=True)

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        options = super().given_rope(layer_type)
        old_name = options.get("rope_type", options.get("type")) in ("su", "yarn")
        return options | {"rope_type": "longrope"} if old_name else options


FACTS = Facts(gguf=GGUFFacts(architecture="phi3", long_rope=True, whole_heads=True))
