"""Whether the fused runner can serve a checkpoint, and in how much memory. It compiles nothing and reads no weights."""

import math
import platform

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.models import ModelConfig, is_described
from handrail.planning.plan import Quantize
from handrail.repo.stored import FLOATS
from handrail.runners.fused.formats import HALVES, format_for
from handrail.runners.fused.memory import row_stride

_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")


def decline_reason(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if not is_described(config.model_type):
        return f"it has no kernels for {config.model_type} models"
    if platform.machine().lower() not in _MACHINES:
        return f"it has no kernels for {platform.machine()} processors"
    if config.own_class(checkpoint.settings.trust_remote_code):
        return "the repo brings its own model code"
    if config.quantization:
        return "the checkpoint is stored quantised"
    if checkpoint.adapter and not checkpoint.adapter.plain:
        return f"the adapter is not plain LoRA or DoRA ({checkpoint.adapter.reason})"
    if checkpoint.model_config is None:
        return "config.json has options that it does not implement, such as experts or settings that differ by layer"
    if option := _missing_option(checkpoint, checkpoint.model_config):
        return f"it does not implement {option}"
    return None


def weight_bytes(checkpoint: Checkpoint, quantize: Quantize) -> int:
    """Estimate the bytes that the packed weights and the adapter take. bfloat16 takes less if it fits in 12 bits."""
    config, weights, total = description_of(checkpoint), checkpoint.weights, 0
    sensitive = sensitive_tensors(config)
    for name in weights:
        shape = weights.shape(name)
        if len(shape) != 2:
            total += 4 * math.prod(shape)
            continue
        format = format_for(weights.dtype(name), quantize, sensitive=name in sensitive)
        total += shape[0] * HALVES * format.slices(shape[1]) * format.slice_bytes
    return total + (checkpoint.adapter.weights.nbytes if checkpoint.adapter else 0)


def description_of(checkpoint: Checkpoint) -> ModelConfig:
    """Return the checkpoint's `ModelConfig`. `decline_reason` declines every checkpoint that has none."""
    if checkpoint.model_config is None:
        raise ValueError(f"{checkpoint.name} has no description in handrail.models")
    return checkpoint.model_config


def sensitive_tensors(config: ModelConfig) -> set[str]:
    """Return the names of the tensors that suffer most from rounding, and so never go below 8 bits."""
    names = {f"{linear.name}.weight" for linear in config.projections if linear.sensitive}
    tables = [config.per_layer_embeddings.table.name] if config.per_layer_embeddings else []
    return {*names, *tables, config.embeddings, config.output}


def activation_stride(config: ModelConfig) -> int:
    """Return the floats from one token's row to the next. All buffers share it, so that one kernel can read any."""
    linears = [linear for linear in config.projections if linear != config.lm_head]
    return row_stride(max(max(linear.in_features, len(linear.outputs)) for linear in linears))


def _missing_option(checkpoint: Checkpoint, config: ModelConfig) -> str | None:
    if config.unsupported:
        return config.unsupported
    if any(attention.rope and attention.rope.dim % 2 for attention in config.attentions):
        return "an odd head size"
    if any(attention.num_heads % attention.num_kv_heads for attention in config.attentions):
        return "query heads that do not divide among the key heads"
    if config.per_layer_embeddings and config.per_layer_embeddings.table.shape[0] < config.vocab_size:
        return "tokens without per-layer embeddings"
    if any(checkpoint.weights.dtype(name) not in FLOATS for name in checkpoint.weights):
        return "integer or 8-bit tensors"
    return None
