"""Whether the fused runner can serve a checkpoint, and in how much memory. It compiles nothing and reads no weights."""

import math
import platform

from handrail.loading.checkpoint import Checkpoint
from handrail.loading.config import stored_quantization
from handrail.loading.plan import Quantize
from handrail.loading.tensor_files import FLOATS
from handrail.models import MODEL_TYPES, ModelConfig
from handrail.models.config import Linear
from handrail.runners.fused.formats import HALVES, format_for
from handrail.runners.fused.memory import row_stride

_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")


def decline_reason(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if config.model_type not in MODEL_TYPES:
        return f"it has no kernels for {config.model_type} models"
    if platform.machine().lower() not in _MACHINES:
        return f"it has no kernels for {platform.machine()} processors"
    if checkpoint.settings.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return "the repo brings its own model code"
    if stored_quantization(config):
        return "the checkpoint is stored quantised"
    if checkpoint.adapter and not checkpoint.adapter.plain:
        return f"the adapter is not plain LoRA ({checkpoint.adapter.reason})"
    if config.to_dict().get("per_layer_config"):
        return "it does not implement settings that differ by layer"
    if checkpoint.model_config is None:
        return "it cannot follow the values in config.json"
    if option := _missing_option(checkpoint, checkpoint.model_config):
        return f"it does not implement {option}"
    return None


def weight_bytes(checkpoint: Checkpoint, quantize: Quantize) -> int:
    """At most: bfloat16 may turn out to fit in 12 bits."""
    config, weights, total = description_of(checkpoint), checkpoint.weights, 0
    for name in weights:
        shape = weights.shape(name)
        if len(shape) != 2:
            total += 4 * math.prod(shape)
            continue
        format = format_for(weights.dtype(name), quantize, vocabulary=name in (config.embeddings, config.output))
        total += shape[0] * HALVES * format.slices(shape[1]) * format.slice_bytes
    adapters = checkpoint.adapter.lora.values() if checkpoint.adapter else ()
    return total + sum(4 * (lora.a.size + lora.b.size) for lora in adapters)


def description_of(checkpoint: Checkpoint) -> ModelConfig:
    """Of a checkpoint that is not declined."""
    if checkpoint.model_config is None:
        raise ValueError(f"{checkpoint.name} has no description in handrail.models")
    return checkpoint.model_config


def activation_stride(config: ModelConfig) -> int:
    """Floats from one token's row to the next. It is the same in every buffer, so that one kernel reads them all."""
    linears = [module for layer in config.layers for module in layer.modules() if isinstance(module, Linear)]
    return row_stride(max(max(linear.in_features, linear.out_features) for linear in linears))


def _missing_option(checkpoint: Checkpoint, config: ModelConfig) -> str | None:
    if config.unsupported:
        return config.unsupported
    if any(layer.attention.head_dim % 2 for layer in config.layers):
        return "an odd head size"
    if any(layer.attention.num_heads % layer.attention.num_kv_heads for layer in config.layers):
        return "query heads that do not divide among the key heads"
    ranks = [len(lora.a) for lora in checkpoint.adapter.lora.values()] if checkpoint.adapter else []
    if 3 * max(ranks, default=0) + 32 > activation_stride(config):  # queries, keys and values share one buffer of ranks
        return "a LoRA rank near the layers' own width"
    if any(checkpoint.weights.dtype(name) not in FLOATS for name in checkpoint.weights):
        return "integer or 8-bit tensors"
    return None
