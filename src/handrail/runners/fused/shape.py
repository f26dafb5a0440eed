"""A model's dimensions and options, as the kernels need them."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Shape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    head_norms: bool  # Qwen3 normalises each head's query and key
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees; None for all

    @classmethod
    def of(cls, config: Any) -> Self:
        heads = config.num_attention_heads
        return cls(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=heads,
            kv_heads=config.num_key_value_heads or heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
            epsilon=config.rms_norm_eps,
            head_norms=config.model_type == "qwen3",
            windows=tuple(_window(config, layer) for layer in range(config.num_hidden_layers)),
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.heads // self.kv_heads

    @property
    def row_stride(self) -> int:
        """Floats from one token's row to the next, in every activation buffer, so that one kernel reads them all.

        An odd number of cache lines, or the rows of a tile would fight over the same cache sets.
        """
        widest = max(self.hidden, self.intermediate, self.heads * self.head_size)
        return -(-widest // 128) * 128 + 16


def _window(config: Any, layer: int) -> int | None:
    window: int | None = getattr(config, "sliding_window", None)
    if config.model_type in ("llama", "mistral"):
        return window if config.model_type == "mistral" else None
    if kinds := getattr(config, "layer_types", None):
        return window if kinds[layer] == "sliding_attention" else None
    return window if config.use_sliding_window and layer >= config.max_window_layers else None
