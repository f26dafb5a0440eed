"""Whether the fused runner can serve a checkpoint, and in how much memory. Reads headers only."""

import math
import platform
from typing import Literal

import torch

from handrail.loading.checkpoint import Checkpoint
from handrail.loading.config import stored_quantization
from handrail.loading.versions import rope_of
from handrail.runners.fused.formats import HALVES, format_for
from handrail.runners.fused.rope import ROPE_TYPES
from handrail.runners.fused.shape import Shape

Quantize = Literal["none", "int8", "int4"]

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")


def decline_reason(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if config.model_type not in FAMILIES:
        return f"it has no kernels for {config.model_type} models"
    if platform.machine().lower() not in _MACHINES:
        return f"it has no kernels for {platform.machine()} processors"
    if checkpoint.settings.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return "the repo brings its own model code"
    if stored_quantization(config):
        return "the checkpoint is stored quantised"
    if checkpoint.adapter and not checkpoint.adapter.plain:
        return f"the adapter is not plain LoRA ({checkpoint.adapter.reason})"
    if option := _unknown_option(checkpoint):
        return f"it does not implement {option}"
    return None


def weight_bytes(checkpoint: Checkpoint, quantize: Quantize) -> int:
    """At most: bfloat16 may turn out to fit in 12 bits."""
    weights, total = checkpoint.weights, 0
    for name in weights:
        shape = weights.shape(name)
        if len(shape) != 2:
            total += 4 * math.prod(shape)
            continue
        format = format_for(weights.dtype(name), quantize, vocabulary=name.startswith((EMBEDDINGS, HEAD)))
        total += shape[0] * HALVES * format.steps(shape[1]) * format.step_bytes
    adapters = checkpoint.adapter.lora.values() if checkpoint.adapter else ()
    return total + sum(4 * (lora.a.numel() + lora.b.numel()) for lora in adapters)


def _unknown_option(checkpoint: Checkpoint) -> str | None:
    config, weights = checkpoint.config, checkpoint.weights
    if config.to_dict().get("per_layer_config"):
        return "settings that differ by layer"
    shape, rope = Shape.of(config), rope_of(config)
    partial = rope.get("partial_rotary_factor") or getattr(config, "partial_rotary_factor", None) or 1
    kinds = set(getattr(config, "layer_types", None) or ())
    known_kinds = (
        {"full_attention", "sliding_attention"} if config.model_type.startswith("qwen") else {"full_attention"}
    )
    ranks = [len(lora.a) for lora in checkpoint.adapter.lora.values()] if checkpoint.adapter else []
    options = {
        f"hidden_act {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        f"RoPE of type {rope['rope_type']}": rope["rope_type"] not in ROPE_TYPES,
        "partial_rotary_factor": partial != 1,
        f"layer_types {sorted(kinds - known_kinds)}": bool(kinds - known_kinds),
        "attention that is not causal": getattr(config, "is_causal", True) is False,
        "an odd head size": shape.head_size % 2 == 1,
        "query heads that do not divide among the key heads": shape.heads % shape.kv_heads != 0,
        "a LoRA rank near the layers' own width": 3 * max(ranks, default=0) + 32 > shape.row_stride,
        "integer or 8-bit tensors": any(
            weights.dtype(name) not in (torch.bfloat16, torch.float16, torch.float32, torch.float64) for name in weights
        ),
    }
    return next((option for option, present in options.items() if present), None)
