"""The memory budget: what a model needs, and what is left for its KV cache. The plan and the runners share it."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import Layout, Shape
from handrail.checkpoint.quantized import suits_integer_kernels
from handrail.core.resources import available_memory
from handrail.core.settings import Settings
from handrail.models import ModelConfig, facts_of
from handrail.models.config import GatedDeltaNet
from handrail.planning.cache_layout import CacheLayout
from handrail.planning.devices import gpu_memory
from handrail.planning.step_memory import StepShape
from handrail.repo.stored import FLOATS

_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")
# The modules that hold a mixture's experts. Granite's and JetMoE's may be named input_linear and output_linear.
_EXPERT = re.compile(r"\.(experts|input_linear|output_linear)\.")
# The parameters in which transformers' common interface for experts stacks their matrices.
STACKED_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
# NF4 has a 16-bit scale for each 64 weights of stacked experts.
EXPERT_BITS = {"int8": 8.03, "int4": 4.25}
ACTIVATION_BYTES = 256 << 20  # for a step, except on a GPU with `packed`: see `step_memory`
TOWER_WORKING_BYTES = 768 << 20  # for one image's pixels and activations


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    """The sizes and other facts of a model that the planner needs, as plain data."""

    linear_values: int  # the number of weights in the linear layers that `quantize` rounds
    other_values: int  # the number of other weights, which are held in the type that the model computes in
    cache: CacheLayout  # as if a key or a value took one byte
    context_length: int
    fixed_bytes: int = 0  # the bytes of an adapter, and of the tensors that were stored quantised
    stored_dtype: str = "bfloat16"
    stored_format: str | None = None  # config.json's quant_method, if the weights were stored quantised
    stored_bits: int | None = None
    stored_integers: bool = False  # `fused` can multiply the stored codes as integers, if `quantize` asks for that
    attention: tuple[str, ...] = ("flash_attention_2", "sdpa", "eager")
    fits_float16: bool = True
    rewrites_base: bool = False  # the adapter changes the base's weights as it loads
    fused_bytes: Mapping[str, int] = field(default_factory=dict)  # for each `quantize`; empty if `fused` declines
    fused_caches: Mapping[str, CacheLayout] = field(default_factory=dict)  # likewise, in real bytes
    fused_declines: str | None = None
    tower_values: int = 0
    tower_fixed_bytes: int = 0  # the bytes of the tower's tensors that were stored quantised
    adapter_room: int = 0  # the bytes to keep free for named adapters
    unrounded_experts: bool = False  # the model has experts that only `fused` can round
    expert_values: int = 0  # the number of weights in the stacked experts that `quantize` rounds
    largest_stack: int = 0  # the most of those in one parameter
    draft: "MemoryEstimate | None" = None  # the draft model's estimate, unless the model drafts for itself
    step: StepShape = field(default_factory=StepShape)
    generic_images: bool = False  # requests with images keep caches of their own, beside the runner's


def estimate_memory(
    checkpoint: Checkpoint, fused_bytes: Mapping[str, int], fused_declines: str | None
) -> MemoryEstimate:
    """Count a checkpoint's weights and cache for the planner, and add what `fused` needs or why it declines."""
    config, stored = checkpoint.config, checkpoint.config.quantization
    bits, linear, other = _stored_bits(stored), 0, 0
    fixed = 2 * checkpoint.adapter.weights.nbytes if checkpoint.adapter else 0  # peft widens it to float32
    dtypes: Counter[str] = Counter()
    layout, facts = checkpoint.layout, facts_of(config.text_model_type)
    roundable = () if stored or facts.own_experts else stacked_experts(layout.shapes)
    stacks = Counter(dict.fromkeys(roundable, 0))  # each one's weights
    routers = routers_of(stacks, layout.shapes)
    for name, tensor in checkpoint.weights.stored.items():
        count = math.prod(tensor.shape)
        unpacked = name.endswith(".weight_packed") or (name.endswith(".weight") and tensor.dtype == "int8")
        if unpacked and stored.get("quant_method") == "compressed-tensors":
            other += 8 * tensor.nbytes // (bits or 8)
            continue
        if tensor.dtype not in FLOATS:
            fixed += tensor.nbytes
            continue
        dtypes[tensor.dtype] += count
        if (place := layout.place(name) or name) in stacks:
            stacks[place] += count
        elif len(tensor.shape) == 2 and not stored and _is_quantizable(name, layout) and place not in routers:
            linear += count
        else:
            other += count
    tower = checkpoint.tower.stored.values() if checkpoint.tower else ()
    return MemoryEstimate(
        linear_values=linear,
        other_values=other,
        cache=_described_cache(checkpoint.model_config) if checkpoint.model_config else _cache_values(config),
        context_length=checkpoint.context_length,
        fixed_bytes=fixed,
        stored_dtype=max(dtypes, key=dtypes.__getitem__, default="bfloat16"),
        stored_format=stored.get("quant_method"),
        stored_bits=bits,
        stored_integers=suits_integer_kernels(stored, checkpoint.weights.stored),
        attention=checkpoint.layout.attention,
        fits_float16=not facts.overflows_float16,
        rewrites_base=bool(checkpoint.adapter and checkpoint.adapter.config.changes_base),
        fused_bytes=fused_bytes,
        fused_declines=fused_declines,
        adapter_room=checkpoint.adapter_room,
        unrounded_experts=not stored and _has_unrounded_experts(layout, stacks),
        expert_values=stacks.total(),
        largest_stack=max(stacks.values(), default=0),
        tower_values=sum(math.prod(tensor.shape) for tensor in tower if tensor.dtype in FLOATS),
        tower_fixed_bytes=sum(tensor.nbytes for tensor in tower if tensor.dtype not in FLOATS),
        step=StepShape.of(config, checkpoint.settings.trust_remote_code),
        generic_images=checkpoint.generic_images,
    )


def _stored_bits(stored: Mapping[str, Any]) -> int | None:
    if groups := stored.get("config_groups"):  # compressed-tensors
        return min((group["weights"]["num_bits"] for group in groups.values() if _has_weights(group)), default=None)
    return 4 if stored.get("load_in_4bit") else 8 if stored.get("load_in_8bit") else stored.get("bits")


def _has_weights(group: Any) -> bool:
    return isinstance(group, dict) and "num_bits" in (group.get("weights") or ())


def _is_quantizable(name: str, layout: Layout) -> bool:
    """Return whether `quantize` rounds a tensor. It rounds the weights of every linear layer but the output."""
    place = layout.place(name) or name
    return place != layout.output and layout.linear_of(place) is not None


def stacked_experts(shapes: Mapping[str, Shape]) -> frozenset[str]:
    """Return the parameters that are named and shaped as in transformers 5's common interface for experts.

    These are the experts that the torch runners round. The load refuses a family that only looks the part.
    """
    endings = tuple(f".experts.{leaf}" for leaf in STACKED_MATRICES if versions.IS_5)
    return frozenset(name for name, shape in shapes.items() if len(shape) == 3 and name.endswith(endings))


def routers_of(stacks: Iterable[str], names: Iterable[str]) -> frozenset[str]:
    """Return the modules or tensors among `names` that belong to the router beside some of the stacked experts."""
    blocks = {name.rpartition(".experts.")[0] for name in stacks}
    routers = tuple(f"{block}.{leaf}." for block in blocks for leaf in ("router", "gate"))
    return frozenset(name for name in names if f"{name}.".startswith(routers))


def _has_unrounded_experts(layout: Layout, stacks: Collection[str]) -> bool:
    """Return whether some experts are neither linear layers nor among `stacks`, so that torch cannot round them.

    JetMoE and DBRX stack theirs in ways of their own, as do GraniteMoE and Llama 4 under transformers 4.
    """
    rounded = tuple({name[: name.rindex(".") + 1] for name in stacks})  # modules, which may hold biases and norms too
    matrices = (name for name, shape in layout.shapes.items() if len(shape) > 1 and _EXPERT.search(name))
    return any(not name.startswith(rounded) and not _is_quantizable(name, layout) for name in matrices)


def _described_cache(model: ModelConfig) -> CacheLayout:
    """Return the cache layout of a model that `models` describes, counting one byte for each key or value."""
    sliding = model.window_values_per_token
    deltas = (layer.attention for layer in model.layers if isinstance(layer.attention, GatedDeltaNet))
    matrices = sum(each.num_value_heads * each.key_dim * each.value_dim for each in deltas)
    layout = CacheLayout(model.kv_values_per_token - sliding, sliding, model.sliding_window, 4 * matrices)
    return replace(layout, convolution_values=model.state_values - matrices)


def _cache_values(config: CheckpointConfig) -> CacheLayout:
    """Return the cache layout of a model that `models` does not describe, counting one byte for each key or value."""
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = ([value if isinstance(value, int) else 0 for value in config.per_layer(name)] for name in names)
    kinds = list(config.text_option("layer_types") or ())
    values: Counter[bool] = Counter()  # by whether the layer slides
    layers = list(zip(*sizes, chain(kinds, repeat("")), strict=False))
    shared = config.text_option("num_kv_shared_layers") or 0
    for hidden, heads, kv_heads, head_dim, kind in layers[: len(layers) - shared]:
        if heads and kind not in _WITHOUT_KEYS:
            values[kind == "sliding_attention"] += 2 * (kv_heads or heads) * (head_dim or hidden // heads)
    matrices, convolutions = (sum(_state_values(config, kind)[part] for kind in kinds) for part in (0, 1))
    window = max(filter(None, config.per_layer("sliding_window")), default=0) if values[True] else 0
    return CacheLayout(values[False], values[True], window, 4 * matrices, convolution_values=convolutions)


def _state_values(config: CheckpointConfig, layer_type: str) -> tuple[int, int]:
    """Return how many values a layer keeps for a sequence: in a delta rule's matrices, and for a convolution."""
    size = config.text_option
    if layer_type == "conv" and size("conv_L_cache"):
        return 0, size("hidden_size") * (size("conv_L_cache") - 1)
    if layer_type == "linear_attention" and size("linear_num_value_heads"):
        keys = size("linear_num_key_heads") * size("linear_key_head_dim")
        values = size("linear_num_value_heads") * size("linear_value_head_dim")
        return size("linear_key_head_dim") * values, (2 * keys + values) * (size("linear_conv_kernel_dim") - 1)
    return 0, 0


def working_bytes(device_type: str, free: int, step: int = ACTIVATION_BYTES) -> int:
    """Return the bytes to keep clear of weights and KV cache, on a device that had `free` bytes before the load.

    They are the `step`'s and, on a GPU, a reserve for kernels and fragmentation.
    """
    return step + (max(free // 25, 512 << 20) if device_type == "cuda" else 0)


def kv_cache_room(device: str, settings: Settings, unloaded: int = 0, step: int = ACTIVATION_BYTES) -> int:
    """Return the bytes that will be left for the KV cache after `unloaded` more bytes of weights are loaded."""
    kind = device.partition(":")[0]
    free, held = (available_memory(), 0) if kind == "cpu" else gpu_memory(device)
    return (free - unloaded - working_bytes(kind, free + held, step)) // cache_divisor(kind, settings)


def cache_divisor(device_type: str, settings: Settings) -> int:
    """Return 1 if the KV cache takes all the memory that is left, and 2 if it takes half.

    Host memory is shared with requests and with whatever else runs here, so by default the cache takes half of that.
    """
    return 1 if device_type == "cuda" or settings.cache_tokens else 2
