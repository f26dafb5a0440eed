"""Whether the fused runner can serve a checkpoint, and in how much memory. It compiles nothing and reads no weights."""

import math
import platform

from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.expert_lora import as_plain_lora
from handrail.checkpoint.quantized import UnknownFormatError
from handrail.models import ModelConfig, is_described
from handrail.models.config import Linear
from handrail.planning.cache_layout import KvDtype
from handrail.planning.option import Quantize
from handrail.runners.fused.formats import HALVES
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import row_stride
from handrail.runners.fused.sources import Sources, Unread, format_of

_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")
_MAX_BATCHED_TOKENS = 288
_ROUTED_BUFFERS = 4


def decline_reason(checkpoint: Checkpoint) -> str | None:
    config, model = checkpoint.config, checkpoint.model_config
    if not is_described(config.model_type):
        return f"it has no kernels for {config.model_type} models"
    if platform.machine().lower() not in _MACHINES:
        return f"it has no kernels for {platform.machine()} processors"
    if config.own_class(checkpoint.settings.trust_remote_code):
        return "the repo brings its own model code"
    if model is None:
        return "config.json has options that it does not implement, such as settings that differ by layer"
    adapters = (checkpoint.adapter, *(named.adapter for named in checkpoint.adapters.values()))
    if reason := next(filter(None, (adapter and why_not_applied(adapter, model) for adapter in adapters)), None):
        return reason
    if option := _missing_option(checkpoint, model):
        return f"it does not implement {option}"
    return None


def why_not_applied(adapter: Adapter, config: ModelConfig) -> str | None:
    """Return why the kernels cannot apply an adapter, or None if they can."""
    if as_plain_lora(adapter, config):
        return None
    return f"the adapter is not plain LoRA or DoRA ({adapter.reason or 'it has DoRA on experts or routers'})"


def weight_bytes(checkpoint: Checkpoint, quantize: Quantize) -> int:
    """Estimate the bytes that the packed weights, the adapter and any experts' buffers take.

    bfloat16 takes less if it fits in 12 bits.
    """
    config = description_of(checkpoint)
    sources = Sources(checkpoint, config)

    def packed(weight: Unread, linear: Linear | None = None) -> int:
        format, (outputs, inputs) = format_of(weight, quantize, linear), weight.shape
        return outputs * HALVES * format.slices(inputs) * format.slice_bytes

    tables = [config.embeddings, *([config.per_layer_embeddings.table.name] if config.per_layer_embeddings else [])]
    linears = [each for each in config.projections if each != config.lm_head or not sources.ties_output]
    total = sum(packed(sources.table(name)) for name in tables)
    total += sum(packed(sources.matrix(linear), linear) * linear.num_matrices for linear in linears)
    total += sum(4 * math.prod(shape) for shape in config.tensor_shapes().values() if len(shape) == 1)
    if config.mixtures:
        total += _ROUTED_BUFFERS * max_batched_tokens(checkpoint) * config.top_k * activation_stride(config) * 4
    return total + (checkpoint.adapter.weights.nbytes if checkpoint.adapter else 0)


def kv_dtype(checkpoint: Checkpoint, quantize: Quantize, target: Target | None = None) -> KvDtype:
    """Return the type of the KV cache: the one that is set, or else the one that suits weights of this precision.

    Keys with a bias, as in Qwen2, get no 8 bits unasked. A trained bias can be hundreds of times the rest of the key,
    which would then be lost in rounding.
    """
    dtype = checkpoint.settings.kv_cache_dtype
    if dtype == "auto":
        has_bias = any(each.qkv_bias for each in description_of(checkpoint).attentions)
        dtype = "float32" if quantize == "none" else "int8" if quantize == "int4" and not has_bias else "float16"
    return "float32" if dtype == "float16" and not (target or Target.host()).reads_float16 else dtype


def max_batched_tokens(checkpoint: Checkpoint) -> int:
    return max(_MAX_BATCHED_TOKENS, description_of(checkpoint).max_span if checkpoint.settings.images else 0)


def description_of(checkpoint: Checkpoint) -> ModelConfig:
    """Return the checkpoint's `ModelConfig`. `decline_reason` declines every checkpoint that has none."""
    if checkpoint.model_config is None:
        raise ValueError(f"{checkpoint.name} has no description in handrail.models")
    return checkpoint.model_config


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
    if checkpoint.config.quantization and not Target.host().reads_float16:
        return "stored formats on a processor without the F16C instructions"
    try:
        Sources(checkpoint, config).check()
    except UnknownFormatError as error:
        return str(error)
    return None
