"""SmolLM3: Llama in which some layers have no RoPE. Those layers may have a sliding window."""

from dataclasses import replace
from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from handrail.models import llama
from handrail.models.base import FULL, SLIDING, Flag
from handrail.models.config import Attention
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(llama.ModelArgs):
    known_layer_types: ClassVar[set[str]] = {FULL, SLIDING}

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    tie_word_embeddings: Flag = True
    rope_theta: float = 2_000_000.0
    no_rope_layers: list[bool] | None = None  # despite its name, true for each layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: Flag = False
    sliding_window: int | None = None

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers leaves out some layers")
        return self

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            rope=self.rope(index) if self._has_rope(index) else None,
            sliding_window=self.sliding_window if self.layer_type(index) == SLIDING else None,
        )

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.use_sliding_window and not self._has_rope(index) else FULL

    def unsupported(self) -> str | None:
        if SLIDING in (self.layer_types or ()) and not (self.use_sliding_window and self.sliding_window):
            return "sliding_attention layers while the sliding window is off"
        return super().unsupported()

    def _has_rope(self, index: int) -> bool:
        return self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval != 0


FACTS = Facts(gguf=GGUFFacts(architecture="smollm3", adjacent_rope=True, no_rope_period=4))
