"""The memory that one way of loading a model takes: its weights, its steps and its cache."""

from dataclasses import replace

from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.planning.cache_layout import CacheLayout, Capacity
from handrail.planning.hardware import Hardware
from handrail.planning.memory import (
    ACTIVATION_BYTES,
    EXPERT_BITS,
    MemoryEstimate,
    cache_divisor,
)
from handrail.planning.option import LoadOption, Quantize
from handrail.planning.step_memory import GROUPING_CAPABILITIES, StepBytes, StepMode

# An option fits if it leaves room for a cache of this many tokens, unless `cache_tokens` says how many.
CACHE_TOKENS = 2048
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# NF4 with double quantisation: 4 bits, 8 more for each 64 values, and 32 for each 256 of those.
_QUANTIZED_BITS = {"int8": 8.01, "int4": 4.127}
AMPERE = (8, 0)  # the first compute capability with bfloat16


def torch_weight_bytes(estimate: MemoryEstimate, dtype: str, quantize: Quantize) -> int:
    width = DTYPE_BYTES[dtype]
    linear = int(estimate.linear_values * _QUANTIZED_BITS.get(quantize, 8 * width) / 8)
    experts = int(estimate.expert_values * EXPERT_BITS.get(quantize, 8 * width) / 8)
    return linear + experts + estimate.other_values * width + estimate.fixed_bytes


def may_capture(gpus: tuple[int, ...], settings: Settings) -> bool:
    return len(gpus) == 1 and settings.runner != "sequential"


def _gathers(option: LoadOption, hardware: Hardware) -> bool:
    """Return whether `packed` would give prompts to torch's attention, for want of Triton with tensor cores."""
    modern = bool(option.gpus) and all(hardware.gpus[index].capability >= AMPERE for index in option.gpus)
    return not (modern and "triton" in hardware.packages and option.dtype != "float32")


def step_bytes(option: LoadOption, estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> StepBytes:
    if option.device != "cuda" or settings.runner == "sequential":
        return StepBytes(ACTIVATION_BYTES, 0, 0)
    groups = option.dtype == "bfloat16" and hardware.gpus[option.gpus[0]].capability[0] in GROUPING_CAPABILITIES
    mode = StepMode(
        width=DTYPE_BYTES[option.dtype],
        quantized=bool(option.quantize != "none" or option.stored_format),
        graphs=may_capture(option.gpus, settings),
        gathers=_gathers(option, hardware),
        copies_experts=option.quantize == "none" and not groups,
    )
    return estimate.step.step_bytes(settings, estimate.context_length, mode)


def _cache_layout(option: LoadOption, estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> CacheLayout:
    if option.fused:
        return estimate.fused_caches[option.quantize]
    width = DTYPE_BYTES[option.dtype]
    layout, gathered = estimate.cache.widened(width), estimate.step.keys_and_values * width
    if settings.runner == "sequential":
        return layout
    return layout.packed(estimate.context_length, gathered if _gathers(option, hardware) else 0)


def least_cache_bytes(option: LoadOption, estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> int:
    """Return the room that an option needs for its cache, or for its load if that is more.

    Before the cache exists, transformers holds a stack of experts twice as it joins them to be rounded.
    """
    layout = _cache_layout(option, estimate, hardware, settings)
    tokens = settings.cache_tokens or min(CACHE_TOKENS, estimate.context_length)
    loading = 0 if option.fused or option.quantize == "none" else 2 * estimate.largest_stack * DTYPE_BYTES[option.dtype]
    wanted = layout.bytes_of(layout.least_size(tokens, estimate.context_length, settings.max_batch_size))
    return max(
        wanted, cache_divisor(option.device, settings) * layout.fewest_bytes(settings, estimate.context_length), loading
    )


def with_capacity(option: LoadOption, estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> LoadOption:
    """Return the option with what its cache will hold, which is sized as the runner sizes it."""
    is_sequential = settings.runner == "sequential" or (option.device, settings.runner) == ("mps", "auto")
    if option.obstacle or is_sequential or not (estimate.cache.token_bytes or estimate.cache.window_token_bytes):
        return option
    room = option.room_bytes - option.need_bytes + least_cache_bytes(option, estimate, hardware, settings)
    if option.gpus and option.tower_bytes and estimate.generic_images and not settings.cache_tokens:
        room -= (room + estimate.adapter_room + option.step_bytes - ACTIVATION_BYTES) // 4  # see `spare_gpu_memory`
    layout = _cache_layout(option, estimate, hardware, settings)
    try:
        size = layout.size_for(room // cache_divisor(option.device, settings), settings, estimate.context_length)
    except LoadError:
        return replace(option, obstacle="would fit, but leaves too little room for the KV cache")
    return replace(option, capacity=Capacity.of(size, layout.sliding_window, settings.max_batch_size))
