"""What the planner must know of a model, as plain data."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from handrail.loading.checkpoint import Checkpoint
from handrail.loading.config import stored_quantization
from handrail.loading.layout import is_tabled, model_class

# Their activations pass float16's largest number.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")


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
        attention=_attention(checkpoint),
        fits_float16=text.model_type not in _OVERFLOW_FLOAT16,
        fused_bytes=fused_bytes,
        fused_declines=fused_declines,
    )


def _cache_values(config: Any) -> int:
    """Zero for a family without attention heads, whose state does not grow."""

    def number(name: str) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else 0

    heads = number("num_attention_heads")
    head = number("head_dim") or (number("hidden_size") // heads if heads else 0)
    return 2 * number("num_hidden_layers") * (number("num_key_value_heads") or heads) * head


def _attention(checkpoint: Checkpoint) -> tuple[str, ...]:
    config, trusted = checkpoint.config, checkpoint.settings.trust_remote_code
    if is_tabled(config, trusted):
        return ("flash_attention_2", "sdpa", "eager")
    kind = model_class(config, trusted)
    flash = getattr(kind, "_supports_flash_attn", False) or getattr(kind, "_supports_flash_attn_2", False)
    # SDPA would silently leave out the cap on the scores.
    sdpa = kind._supports_sdpa and not getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return (*(["flash_attention_2"] if flash else []), *(["sdpa"] if sdpa else []), "eager")
