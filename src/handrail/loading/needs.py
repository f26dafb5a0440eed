"""What the planner must know of a model, as plain data."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from handrail.loading.checkpoint import Checkpoint
from handrail.loading.config import stored_quantization
from handrail.loading.versions import per_layer

# Their activations pass float16's largest number.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")


@dataclass(frozen=True, slots=True)
class Needs:
    linear_values: int  # in the layers that bitsandbytes quantises
    other_values: int  # in the rest, which take the type computed in
    cache_values: int  # for each token
    context_length: int
    fixed_bytes: int = 0  # an adapter's, and what was stored quantised
    stored_dtype: str = "bfloat16"
    stored_format: str | None = None  # a quant_method
    stored_bits: int | None = None
    attention: tuple[str, ...] = ("flash_attention_2", "sdpa", "eager")
    fits_float16: bool = True
    fused_bytes: Mapping[str, int] = field(default_factory=dict)  # by `quantize`; empty if `fused` declines
    fused_declines: str | None = None


def needs_of(checkpoint: Checkpoint, fused_bytes: Mapping[str, int], fused_declines: str | None) -> Needs:
    stored = stored_quantization(checkpoint.config)
    linear = other = 0
    fixed = 2 * checkpoint.adapter.weights.nbytes if checkpoint.adapter else 0  # peft widens it to float32
    dtypes: Counter[str] = Counter()
    for tensor in checkpoint.weights.stored.values():
        count = math.prod(tensor.shape)
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
            fixed += tensor.nbytes
            continue
        dtypes[str(tensor.dtype).removeprefix("torch.")] += count
        if len(tensor.shape) == 2 and tensor.shape[0] != checkpoint.vocab_size and not stored:
            linear += count
        else:
            other += count
    text = checkpoint.config.get_text_config()
    return Needs(
        linear_values=linear,
        other_values=other,
        cache_values=_cache_values(text),
        context_length=checkpoint.context_length,
        fixed_bytes=fixed,
        stored_dtype=max(dtypes, key=dtypes.__getitem__, default="bfloat16"),
        stored_format=stored.get("quant_method"),
        stored_bits=4 if stored.get("load_in_4bit") else 8 if stored.get("load_in_8bit") else stored.get("bits"),
        attention=checkpoint.layout.attention,
        fits_float16=text.model_type not in _OVERFLOW_FLOAT16,
        fused_bytes=fused_bytes,
        fused_declines=fused_declines,
    )


def _cache_values(config: Any) -> int:
    """A layer without attention heads has a state that does not grow."""
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = ([value if isinstance(value, int) else 0 for value in per_layer(config, name)] for name in names)
    kinds = chain(getattr(config, "layer_types", None) or (), repeat(""))
    return sum(
        2 * (kv_heads or heads) * (head_dim or hidden // heads)
        for hidden, heads, kv_heads, head_dim, kind in zip(*sizes, kinds, strict=False)
        if heads and kind not in _WITHOUT_KEYS
    )
