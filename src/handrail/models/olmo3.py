"""OLMo 3: OLMo 2 with a sliding window in three layers of four. RoPE is scaled only in the full layers."""

from dataclasses import replace
from typing import Any, ClassVar

from handrail.models import olmo2
from handrail.models.base import FULL, SLIDING
from handrail.models.config import Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts

_THETA = 500_000.0


class ModelArgs(olmo2.ModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, SLIDING}

    rope_theta: float = _THETA
    sliding_window: int | None = 4096

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self.layer_type(index) == SLIDING else None
        return replace(super().attention(index), sliding_window=window)

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % 4 else FULL

    def given_rope(self, layer_type: str) -> dict[str, Any]:
        return self.given_rope_by_layer_type(layer_type, _THETA)


FACTS = Facts(gguf=GGUFFacts(architecture="olmo2", sliding_period=4, never_tied=True, whole_heads=True))
