"""Lists the ways to load a model on a machine, best first, from its memory estimate and the settings alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from handrail.checkpoint.draft import draft_settings
from handrail.core.errors import LoadError, SettingsError
from handrail.core.settings import Settings
from handrail.planning.devices import Gpu
from handrail.planning.footprint import (
    AMPERE,
    DTYPE_BYTES,
    least_cache_bytes,
    may_capture,
    step_bytes,
    torch_weight_bytes,
    with_capacity,
)
from handrail.planning.hardware import PACKAGES, Hardware
from handrail.planning.memory import (
    TOWER_WORKING_BYTES,
    MemoryEstimate,
    working_bytes,
)
from handrail.planning.option import LoadOption, Quantize

_NF4_CAPABILITY, _TRITON_CAPABILITY = (6, 0), (7, 0)
_ALL: tuple[Quantize, ...] = ("none", "int8", "int4")
_UNROUNDED_EXPERTS = "this model is a mixture, and its experts, which hold most of its weights, cannot be rounded"
_ADD = "Add the line `{}` to requirements.txt, or install it with pip"


@dataclass(frozen=True, slots=True)
class Plan:
    """The ways to load a model on one machine, best first."""

    options: tuple[LoadOption, ...]  # all that the settings allow, with or without an obstacle
    notes: tuple[str, ...]
    estimate: MemoryEstimate
    hardware: Hardware

    @property
    def usable(self) -> tuple[LoadOption, ...]:
        return tuple(option for option in self.options if not option.obstacle)

    def without_float16(self, settings: Settings) -> "Plan":
        """Return the plan for a model that has proved to overflow float16. Raise LoadError if nothing else fits."""
        try:
            return make_plan(replace(self.estimate, fits_float16=False), self.hardware, settings)
        except LoadError as error:
            raise LoadError(
                f"The model's logits are not numbers in float16, so it needs a wider type. {error}"
            ) from error


def make_plan(estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> Plan:
    """List the ways to load a model, best first. Raise LoadError if none of them can be used."""
    _refuse_conflicts(estimate, hardware, settings)
    wants_gpu = _wants_gpu(settings)
    options = list(_gpu_options(estimate, hardware, settings)) if wants_gpu and hardware.gpus else []
    if settings.device == "mps":
        dtype = _half(estimate, has_bfloat16=True) if settings.dtype == "auto" else settings.dtype
        options.append(_option(estimate, hardware, settings, "mps", (), dtype, _choices(estimate, settings)[0]))
    elif settings.device != "cuda":
        slow = _costs_of_the_cpu(hardware) if wants_gpu else ()
        options += [
            replace(option, costs=(*slow, *option.costs)) for option in _cpu_options(estimate, hardware, settings)
        ]
    options = [replace(option, need_bytes=option.need_bytes + estimate.adapter_room) for option in options]
    if settings.draft_model and settings.speculation:
        options = [each for option in options for each in _draft_options(option, estimate, hardware, settings)]
    if estimate.tower_values:
        options = list(_tower_options(options, estimate))
    judged = (with_capacity(_judged(option, hardware, settings), estimate, hardware, settings) for option in options)
    plan = Plan(tuple(judged), tuple(_notes(options, estimate, hardware)), estimate, hardware)
    if not plan.usable:
        raise _nothing_fits(plan, estimate, hardware)
    if settings.kv_cache_dtype != "auto" and not plan.usable[0].fused:
        cause = f"which declines this model: {estimate.fused_declines}" if estimate.fused_declines else "on a CPU"
        raise LoadError(
            f"kv_cache_dtype is only for the runner fused, {cause}. Another runner would serve, so unset it."
        )
    return plan


def _wants_gpu(settings: Settings) -> bool:
    return settings.device in ("auto", "cuda") and settings.runner != "fused"


def _offers_fused(estimate: MemoryEstimate, settings: Settings) -> bool:
    """Return whether the plan has options on the CPU, and `fused` runs them."""
    allowed = settings.runner in ("auto", "fused") and settings.dtype in ("auto", "float32")
    return bool(estimate.fused_bytes) and allowed and settings.device in ("auto", "cpu")


def _costs_of_the_cpu(hardware: Hardware) -> tuple[str, ...]:
    if hardware.cuda_is_broken:
        return (
            "runs on the CPU, as torch cannot use this machine's NVIDIA GPU (update the driver, install a CUDA build "
            "of torch that the driver supports, or set device to cpu)",
        )
    return ("runs on the CPU, which is many times slower than the GPU",) if hardware.gpus else ()


def _refuse_conflicts(estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> None:
    """Raise an error if the settings ask for something that this model or this machine cannot do."""
    if settings.runner == "fused":
        if settings.device not in ("auto", "cpu") or settings.dtype not in ("auto", "float32"):
            raise SettingsError("The runner fused computes in float32 on the CPU. Unset runner, or device and dtype.")
        if estimate.fused_declines:
            raise LoadError(
                f"The runner fused declines this model: {estimate.fused_declines.rstrip('.')}. Unset runner."
            )
    if (settings.device == "cuda" and not hardware.gpus) or (settings.device == "mps" and not hardware.mps_memory):
        raise SettingsError(
            f"device is {settings.device}, but torch finds no such GPU. Unset device, or check the driver and that "
            "torch is not a CPU-only build."
        )
    if estimate.stored_format and settings.quantize not in ("auto", "none", f"int{estimate.stored_bits}"):
        raise SettingsError(
            f"quantize is {settings.quantize}, but the checkpoint is already quantised ({estimate.stored_format}) and "
            "keeps its format. Unset quantize."
        )
    fused = _offers_fused(estimate, settings)
    # `fused` needs no package, but a missing one is no reason to leave a GPU idle.
    only_fused = fused and not (hardware.gpus and _wants_gpu(settings))
    needed = {} if only_fused else PACKAGES.get(estimate.stored_format or "", {})
    if fixes := [f"{_ADD.format(line)}." for module, line in needed.items() if module not in hardware.packages]:
        raise LoadError(f"The checkpoint is stored in the {estimate.stored_format} format. {' '.join(fixes)}")
    if settings.draft_model == "self" and (settings.quantize == "int4" or estimate.stored_format):
        raise SettingsError(
            'draft_model is "self", which is a 4-bit copy, and the model is quantised already. Name a smaller model.'
        )
    if estimate.unrounded_experts and not fused and settings.quantize not in ("auto", "none"):
        raise SettingsError(
            f"quantize is {settings.quantize}, but {_UNROUNDED_EXPERTS}. Unset quantize, or serve a checkpoint that "
            "is stored quantised."
        )
    if estimate.unrounded_experts and not fused and settings.draft_model == "self":
        raise SettingsError(
            f'draft_model is "self", which is a 4-bit copy, but {_UNROUNDED_EXPERTS}. Name a smaller model.'
        )


def _choices(estimate: MemoryEstimate, settings: Settings, fused: bool = False) -> tuple[Quantize, ...]:
    """Return the values of `quantize` to try, the most exact first."""
    if fused and estimate.stored_integers and settings.quantize != "auto":
        return (settings.quantize,)
    if estimate.stored_format or (estimate.unrounded_experts and not fused and settings.quantize == "auto"):
        return ("none",)
    return _ALL if settings.quantize == "auto" else (settings.quantize,)


def _half(estimate: MemoryEstimate, has_bfloat16: bool) -> str:
    """Return the 16-bit type to compute in, or float32 if the device has none that suits the model."""
    if estimate.fits_float16 and (estimate.stored_dtype == "float16" or not has_bfloat16):
        return "float16"  # bfloat16 would round away three bits of each float16 weight
    return "bfloat16" if has_bfloat16 else "float32"


def _gpu_options(estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> Iterator[LoadOption]:
    indexes = range(len(hardware.gpus))
    roomiest = (max(indexes, key=lambda index: hardware.gpus[index].free),)
    usable = tuple(index for index in indexes if _has_room(hardware.gpus[index]))
    choices = _choices(estimate, settings)
    has_triton = "triton" in hardware.packages and hardware.gpus[roomiest[0]].capability >= _TRITON_CAPABILITY
    if choices == _ALL and (not has_triton or estimate.rewrites_base):
        choices = ("none", "int4", "int8")  # without our Triton kernel, 8 bits are several times slower than 4
    stored_llm_int8 = estimate.stored_format == "bitsandbytes" and estimate.stored_bits == 8
    for quantize in choices:
        for gpus in (roomiest, usable) if len(usable) > 1 else (roomiest,):
            modern = all(hardware.gpus[index].capability >= AMPERE for index in gpus)
            dtype = _half(estimate, has_bfloat16=modern) if settings.dtype == "auto" else settings.dtype
            option = _option(estimate, hardware, settings, "cuda", gpus, dtype, quantize)
            if modern and dtype != "float32" and "flash_attn" in hardware.packages:
                option = replace(option, attention=estimate.attention[0])
            in_8_bits = quantize == "int8" or stored_llm_int8
            if in_8_bits and estimate.rewrites_base:  # peft can rewrite LLM.int8's layers, but not `Int8Linear`
                yield option
            else:
                yield replace(option, weight_only_int8=in_8_bits, graphs=may_capture(gpus, settings))


def _has_room(gpu: Gpu) -> bool:
    return gpu.free > 2 * working_bytes("cuda", gpu.free)


def _cpu_options(estimate: MemoryEstimate, hardware: Hardware, settings: Settings) -> Iterator[LoadOption]:
    fused = _offers_fused(estimate, settings)
    choices = _choices(estimate, settings, fused)
    if fused:
        for quantize in choices:
            yield _option(estimate, hardware, settings, "cpu", (), "float32", quantize, fused=True)
    elif settings.dtype != "auto":
        yield from (_option(estimate, hardware, settings, "cpu", (), settings.dtype, quantize) for quantize in choices)
    else:
        yield _option(estimate, hardware, settings, "cpu", (), "float32", choices[0])
        for quantize in choices:
            option = _option(estimate, hardware, settings, "cpu", (), "bfloat16", quantize)
            yield replace(option, costs=("computes in bfloat16, which can change answers", *option.costs))


def _option(
    estimate: MemoryEstimate,
    hardware: Hardware,
    settings: Settings,
    device: Literal["cpu", "cuda", "mps"],
    gpus: tuple[int, ...],
    dtype: str,
    quantize: Quantize,
    fused: bool = False,
) -> LoadOption:
    """Return the option with this device, type and quantisation, which loads through transformers unless `fused`."""
    weights = estimate.fused_bytes[quantize] if fused else torch_weight_bytes(estimate, dtype, quantize)
    frees = [hardware.gpus[index].free for index in gpus]
    room = sum(frees) if gpus else hardware.mps_memory if device == "mps" else hardware.host_memory
    unasked = quantize != "none" and settings.quantize == "auto"
    costs = (_rounding_cost(quantize),) if unasked else ()
    attention = None if fused else "sdpa" if "sdpa" in estimate.attention else "eager"
    unrounded = estimate.unrounded_experts and quantize != "none" and not fused
    obstacle = f"cannot be loaded, as {_UNROUNDED_EXPERTS}" if unrounded else None
    option = LoadOption(
        fused, device, gpus, dtype, quantize, estimate.stored_format, attention, weights, 0, room, costs, obstacle
    )
    step = step_bytes(option, estimate, hardware, settings).total
    work = sum(working_bytes(device, free, step) for free in frees or [0])
    return replace(
        option,
        need_bytes=weights + least_cache_bytes(option, estimate, hardware, settings) + work,
        step_bytes=step,
        kv_cache_dtype=estimate.fused_caches[quantize].fused_dtype if fused else None,
    )


def _rounding_cost(quantize: Quantize) -> str:
    return f"rounds the weights to {quantize.removeprefix('int')} bits, which changes answers"


def _draft_options(
    option: LoadOption, estimate: MemoryEstimate, hardware: Hardware, settings: Settings
) -> Iterator[LoadOption]:
    """Yield an option with the draft model, and then without it.

    Both come before any option with lighter weights, because those change answers and a missing draft costs only speed.
    """
    own = estimate.draft or estimate
    fused = option.fused and bool(own.fused_bytes)
    quantize: Quantize = "int4" if own is estimate else "int8" if fused and not own.stored_format else "none"
    if own is not estimate or option.quantize != "int4":
        draft = _option(own, hardware, settings, option.device, option.gpus, option.dtype, quantize, fused)
        tokens = min(own.context_length, estimate.context_length)
        own_settings = draft_settings(settings, tokens)
        need = draft.weight_bytes
        if own is not estimate:  # otherwise it shares the cache, and `step_bytes` has its graphs
            need += least_cache_bytes(draft, own, hardware, own_settings)
            need += step_bytes(draft, own, hardware, own_settings).graphs
        draft = replace(draft, need_bytes=need, costs=())
        yield replace(option, draft=_judged(draft, hardware, settings), need_bytes=option.need_bytes + draft.need_bytes)
    yield replace(option, costs=(*option.costs, "leaves out draft_model"))


def _tower_options(options: list[LoadOption], estimate: MemoryEstimate) -> Iterator[LoadOption]:
    """Yield each option with and without the vision tower. On each device, all that keep the tower come first."""
    for _, group in groupby(options, lambda option: option.device):
        for option in (alike := list(group)):
            tower = estimate.tower_values * DTYPE_BYTES[option.dtype] + estimate.tower_fixed_bytes
            yield replace(option, tower_bytes=tower, need_bytes=option.need_bytes + tower + TOWER_WORKING_BYTES)
        yield from (replace(option, tower_bytes=0) for option in alike)


def _judged(option: LoadOption, hardware: Hardware, settings: Settings) -> LoadOption:
    """Return the option with its `obstacle` set to the reason that it cannot be used, if there is one."""
    if option.obstacle:
        return option
    obstacle = None
    bitsandbytes = option.needs_bitsandbytes
    if option.need_bytes > option.room_bytes:
        obstacle = option.memory
    elif option.draft and option.draft.obstacle:
        obstacle = f"its draft model {option.draft.obstacle}"
    elif bitsandbytes and option.device != "cuda" and not hardware.bitsandbytes_on_cpu:
        obstacle = "would fit, but without a GPU bitsandbytes needs transformers 5"
    elif option.quantize == "int4" and any(hardware.gpus[index].capability < _NF4_CAPABILITY for index in option.gpus):
        obstacle = "would fit, but needs compute capability {}.{}".format(*_NF4_CAPABILITY)
    elif bitsandbytes and "bitsandbytes" not in hardware.packages:
        obstacle = f"would fit, but bitsandbytes is not installed. {_ADD.format('bitsandbytes')}"
    elif option.costs and settings.fallback is False:
        obstacle = f"would fit, but fallback is false and it {', and '.join(option.costs)}"
    elif _rounding_cost("int4") in option.costs and not settings.fallback:
        obstacle = f"would fit, but it {_rounding_cost('int4')}. Set fallback = true to allow that"
    return replace(option, obstacle=obstacle)


def _notes(options: list[LoadOption], estimate: MemoryEstimate, hardware: Hardware) -> Iterator[str]:
    best = options[0]
    if best.device == "cpu" and estimate.fused_declines:
        yield f"The runner fused declines this model: {estimate.fused_declines.rstrip('.')}."
    if best.device == "cuda" and best.attention != "flash_attention_2":
        if any(hardware.gpus[index].capability < AMPERE for index in best.gpus):
            cause = "it needs compute capability 8.0"
        elif "flash_attn" not in hardware.packages:
            cause = "flash-attn is not installed"
        else:
            cause = "it does not take float32" if best.dtype == "float32" else "this family does not support it"
        yield f"Attention is {best.attention}, not flash attention: {cause}. That slows only the runner sequential."
    if estimate.stored_format == "compressed-tensors" and not best.fused:
        yield f"transformers unpacks compressed-tensors' integers to {best.dtype}, so they save no memory or time."
    if best.fused and estimate.stored_integers and best.quantize == "none":
        yield (
            f'With quantize = "int{estimate.stored_bits}", these weights run on the integer kernels, which are faster. '
            "Those round the activations and the embeddings to 8 bits."
        )
    if best.device != "cpu" and estimate.stored_dtype != best.dtype != "float32" and not estimate.stored_format:
        yield f"The weights are stored in {estimate.stored_dtype} and converted to {best.dtype}."


def _nothing_fits(plan: Plan, estimate: MemoryEstimate, hardware: Hardware) -> LoadError:
    lines = "".join(f"\n  {option}: {option.obstacle}." for option in plan.options)
    if all(option.need_bytes <= option.room_bytes for option in plan.options):
        fix = ""
    elif estimate.unrounded_experts and not any(option.fused for option in plan.options):
        fix = (
            "\nUse a machine with more memory, or a checkpoint that is stored quantised. The setting quantize cannot "
            f"help, as {_UNROUNDED_EXPERTS}."
        )
    else:
        fix = "\nUse a machine with more memory, or loosen device, dtype, quantize or cache_tokens."
    return LoadError(f"No way to load the model is open on this machine ({hardware}):{lines}{fix}")
