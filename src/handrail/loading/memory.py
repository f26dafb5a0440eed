"""The memory budget: what a model needs, and what is left for its KV cache. The plan and the runners share it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import torch

from handrail.core.errors import LoadError
from handrail.core.resources import available_memory
from handrail.core.runner import BLOCK_SIZE
from handrail.core.settings import Settings
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.config import stored_quantization
from handrail.loading.layout import Layout
from handrail.loading.tensor_files import FLOATS
from handrail.loading.versions import per_layer

# Their activations pass float16's largest number.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")
_MIN_KV_TOKENS = 256
_ACTIVATION_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    """What the planner must know of a model, as plain data."""

    linear_values: int  # in the layers that bitsandbytes quantises
    other_values: int  # in the rest, which take the type computed in
    kv_values: int  # for each token
    context_length: int
    fixed_bytes: int = 0  # an adapter's, and what was stored quantised
    stored_dtype: str = "bfloat16"
    stored_format: str | None = None  # a quant_method
    stored_bits: int | None = None
    attention: tuple[str, ...] = ("flash_attention_2", "sdpa", "eager")
    fits_float16: bool = True
    fused_bytes: Mapping[str, int] = field(default_factory=dict)  # by `quantize`; empty if `fused` declines
    fused_declines: str | None = None


def estimate_memory(
    checkpoint: Checkpoint, fused_bytes: Mapping[str, int], fused_declines: str | None
) -> MemoryEstimate:
    stored = stored_quantization(checkpoint.config)
    linear = other = 0
    fixed = 2 * checkpoint.adapter.weights.nbytes if checkpoint.adapter else 0  # peft widens it to float32
    dtypes: Counter[str] = Counter()
    for name, tensor in checkpoint.weights.stored.items():
        count = math.prod(tensor.shape)
        if tensor.dtype not in FLOATS:
            fixed += tensor.nbytes
            continue
        dtypes[tensor.dtype] += count
        if len(tensor.shape) == 2 and not stored and _is_quantizable(name, checkpoint.layout):
            linear += count
        else:
            other += count
    text = checkpoint.config.get_text_config()
    return MemoryEstimate(
        linear_values=linear,
        other_values=other,
        kv_values=checkpoint.model_config.kv_values_per_token if checkpoint.model_config else _kv_values(text),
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


def _is_quantizable(name: str, layout: Layout) -> bool:
    """bitsandbytes takes linear layers but the last. transformers 5 joins experts into tensors that are none."""
    place = layout.place(name) or name
    return place != layout.output and layout.linear_of(place) is not None


def _kv_values(config: Any) -> int:
    """A layer without attention heads has a state that does not grow."""
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = ([value if isinstance(value, int) else 0 for value in per_layer(config, name)] for name in names)
    kinds = chain(getattr(config, "layer_types", None) or (), repeat(""))
    return sum(
        2 * (kv_heads or heads) * (head_dim or hidden // heads)
        for hidden, heads, kv_heads, head_dim, kind in zip(*sizes, kinds, strict=False)
        if heads and kind not in _WITHOUT_KEYS
    )


def working_bytes(device_type: str, free: int) -> int:
    """What neither the weights nor the KV cache may take of the memory that a device had `free` before the load.

    That is a step's activations and, on a GPU, a reserve for kernels, graphs and fragmentation.
    """
    return _ACTIVATION_BYTES + (max(free // 25, 512 << 20) if device_type == "cuda" else 0)


def kv_cache_room(device: torch.device | str, settings: Settings, unloaded: int = 0, activations: int = 0) -> int:
    """Bytes for the KV cache, once any `unloaded` weights are in. `activations` are a step's, where measured."""
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, held = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
    elif device.type == "mps":
        free, held = (
            min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), available_memory()),
            0,
        )
    else:
        free, held = available_memory(), 0
    room = free - unloaded - working_bytes(device.type, free + held) - max(0, activations - _ACTIVATION_BYTES)
    # Host memory is shared with requests and with whatever else runs here, so unasked the cache takes half.
    return room if device.type == "cuda" or settings.cache_tokens else room // 2


def num_kv_blocks(settings: Settings, context_length: int, bytes_per_token: int, room: int) -> int:
    """Blocks that fit in `room` bytes, and no more than a full batch of full contexts could use."""
    fits = room // max(1, bytes_per_token)
    needed = settings.cache_tokens or min(_MIN_KV_TOKENS, context_length)
    if needed > fits:
        fix = "Lower cache_tokens" if settings.cache_tokens else "Set quantize"
        raise LoadError(
            f"A KV cache of {needed:,} tokens needs {needed * bytes_per_token / 1e6:,.0f} MB, and "
            f"{max(0, room) / 1e6:,.0f} MB of memory is left for it. {fix}, or use a machine with more memory."
        ) from MemoryError()  # so that the load steps down to lighter weights
    tokens = settings.cache_tokens or min(fits, context_length * settings.max_batch_size)
    return -(-tokens // BLOCK_SIZE)
