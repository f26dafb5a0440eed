"""A pure function from a model's needs, a machine and the settings to a plan."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from handrail.core.errors import LoadError, SettingsError
from handrail.core.settings import Settings
from handrail.loading.hardware import PACKAGES, Hardware
from handrail.loading.needs import Needs
from handrail.loading.plan import Plan, Quantize, Rung

# A rung fits if it leaves room for a cache of this many tokens, unless `cache_tokens` says how many.
CACHE_TOKENS = 2048
_ACTIVATIONS = 256 << 20
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# NF4 with double quantisation: 4 bits, 8 more for each 64 values, and 32 for each 256 of those.
_QUANTIZED_BITS = {"int8": 8.01, "int4": 4.127}
_LEAST_CAPABILITY = {"int8": (7, 5), "int4": (6, 0)}
_ALL: tuple[Quantize, ...] = ("none", "int8", "int4")
_ADD = "Add the line `{}` to requirements.txt, or install it with pip"


def make_plan(needs: Needs, hardware: Hardware, settings: Settings) -> Plan:
    """Raises LoadError if no rung can be taken."""
    _refuse_conflicts(needs, hardware, settings)
    on_gpu = bool(hardware.gpus) and settings.device in ("auto", "cuda") and settings.runner != "fused"
    ladder = list(_gpu_rungs(needs, hardware, settings)) if on_gpu else []
    if settings.device == "mps":
        dtype = _half(needs, has_bfloat16=True) if settings.dtype == "auto" else settings.dtype
        ladder.append(_stock(needs, hardware, settings, "mps", (), dtype, _choices(needs, settings)[0]))
    elif settings.device != "cuda":
        slow = ("runs on the CPU, which is many times slower than the GPU",) if on_gpu else ()
        ladder += [replace(rung, costs=(*slow, *rung.costs)) for rung in _cpu_rungs(needs, hardware, settings)]
    plan = Plan(tuple(_judged(rung, hardware, settings) for rung in ladder), tuple(_notes(ladder, needs, hardware)))
    if not plan.rungs:
        raise _nothing_fits(plan, hardware)
    return plan


def _refuse_conflicts(needs: Needs, hardware: Hardware, settings: Settings) -> None:
    if settings.runner == "fused":
        if settings.device not in ("auto", "cpu") or settings.dtype not in ("auto", "float32"):
            raise SettingsError("The runner fused computes in float32 on the CPU. Unset runner, or device and dtype.")
        if needs.fused_declines:
            raise LoadError(f"The runner fused declines this model: {needs.fused_declines.rstrip('.')}. Unset runner.")
    if (settings.device == "cuda" and not hardware.gpus) or (settings.device == "mps" and not hardware.mps_memory):
        raise SettingsError(
            f"device is {settings.device}, but torch finds no such GPU. Unset device, or check the driver and that "
            "torch is not a CPU-only build."
        )
    if needs.stored_format and settings.quantize not in ("auto", "none", f"int{needs.stored_bits}"):
        raise SettingsError(
            f"quantize is {settings.quantize}, but the checkpoint is already quantised ({needs.stored_format}) and "
            "keeps its format. Unset quantize."
        )
    module, line = PACKAGES.get(needs.stored_format or "", (None, None))
    if module and module not in hardware.packages:
        raise LoadError(f"The checkpoint is stored in the {needs.stored_format} format. {_ADD.format(line)}.")


def _choices(needs: Needs, settings: Settings) -> tuple[Quantize, ...]:
    if needs.stored_format:
        return ("none",)
    return _ALL if settings.quantize == "auto" else (settings.quantize,)


def _half(needs: Needs, has_bfloat16: bool) -> str:
    if needs.fits_float16 and (needs.stored_dtype == "float16" or not has_bfloat16):
        return "float16"  # bfloat16 would round away three bits of each float16 weight
    return "bfloat16" if has_bfloat16 else "float32"


def _gpu_rungs(needs: Needs, hardware: Hardware, settings: Settings) -> Iterator[Rung]:
    indexes = range(len(hardware.gpus))
    roomiest = (max(indexes, key=lambda index: hardware.gpus[index].free),)
    usable = tuple(index for index in indexes if hardware.gpus[index].free > 2 * reserve(hardware.gpus[index].free))
    for quantize in _choices(needs, settings):
        for gpus in (roomiest, usable) if len(usable) > 1 else (roomiest,):
            modern = all(hardware.gpus[index].capability >= (8, 0) for index in gpus)
            dtype = _half(needs, has_bfloat16=modern) if settings.dtype == "auto" else settings.dtype
            rung = _stock(needs, hardware, settings, "cuda", gpus, dtype, quantize)
            if modern and dtype != "float32" and "flash_attn" in hardware.packages:
                rung = replace(rung, attention=needs.attention[0])
            yield rung


def _cpu_rungs(needs: Needs, hardware: Hardware, settings: Settings) -> Iterator[Rung]:
    choices = _choices(needs, settings)
    if needs.fused_bytes and settings.runner in ("auto", "fused") and settings.dtype in ("auto", "float32"):
        for quantize in choices:
            rung = _stock(needs, hardware, settings, "cpu", (), "float32", quantize)
            weights = needs.fused_bytes[quantize]
            need = rung.need_bytes - rung.weight_bytes + weights
            yield replace(rung, fused=True, attention=None, weight_bytes=weights, need_bytes=need)
    elif settings.dtype != "auto":
        yield from (_stock(needs, hardware, settings, "cpu", (), settings.dtype, quantize) for quantize in choices)
    else:
        yield _stock(needs, hardware, settings, "cpu", (), "float32", choices[0])
        for quantize in choices:
            rung = _stock(needs, hardware, settings, "cpu", (), "bfloat16", quantize)
            yield replace(rung, costs=("computes in bfloat16, which can change answers", *rung.costs))


def reserve(free: int) -> int:
    """What a GPU keeps for kernels, graphs and fragmentation."""
    return max(free // 25, 512 << 20)


def _stock(
    needs: Needs,
    hardware: Hardware,
    settings: Settings,
    device: Literal["cpu", "cuda", "mps"],
    gpus: tuple[int, ...],
    dtype: str,
    quantize: Quantize,
) -> Rung:
    width = _BYTES[dtype]
    linear = int(needs.linear_values * _QUANTIZED_BITS.get(quantize, 8 * width) / 8)
    weights = linear + needs.other_values * width + needs.fixed_bytes
    cache = needs.cache_values * width * (settings.cache_tokens or min(CACHE_TOKENS, needs.context_length))
    frees = [hardware.gpus[index].free for index in gpus]
    work = sum(reserve(free) + _ACTIVATIONS for free in frees) or _ACTIVATIONS
    room = sum(frees) if gpus else hardware.mps_memory if device == "mps" else hardware.host_memory
    unasked = quantize != "none" and settings.quantize == "auto"
    costs = (f"rounds the weights to {quantize[3:]} bits, which changes answers",) if unasked else ()
    attention = "sdpa" if "sdpa" in needs.attention else "eager"
    need = weights + cache + work
    return Rung(False, device, gpus, dtype, quantize, needs.stored_format, attention, weights, need, room, costs)


def _judged(rung: Rung, hardware: Hardware, settings: Settings) -> Rung:
    obstacle = None
    bitsandbytes = not rung.fused and (rung.quantize != "none" or rung.stored_format == "bitsandbytes")
    least = _LEAST_CAPABILITY.get(rung.quantize, (0, 0))
    if rung.need_bytes > rung.room_bytes:
        obstacle = rung.memory
    elif bitsandbytes and rung.device != "cuda" and not hardware.bitsandbytes_on_cpu:
        obstacle = "would fit, but without a GPU bitsandbytes needs transformers 5"
    elif bitsandbytes and any(hardware.gpus[index].capability < least for index in rung.gpus):
        obstacle = f"would fit, but needs compute capability {least[0]}.{least[1]}"
    elif bitsandbytes and "bitsandbytes" not in hardware.packages:
        obstacle = f"would fit, but bitsandbytes is not installed. {_ADD.format('bitsandbytes')}"
    elif rung.costs and not settings.fallback:
        obstacle = "would fit, but fallback is false"
    return replace(rung, obstacle=obstacle)


def _notes(ladder: list[Rung], needs: Needs, hardware: Hardware) -> Iterator[str]:
    best = ladder[0]
    if best.device == "cpu" and needs.fused_declines:
        yield f"The runner fused declines this model: {needs.fused_declines.rstrip('.')}."
    if best.device == "cuda" and best.attention != "flash_attention_2":
        if any(hardware.gpus[index].capability < (8, 0) for index in best.gpus):
            cause = "it needs compute capability 8.0"
        elif "flash_attn" not in hardware.packages:
            cause = "flash-attn is not installed"
        else:
            cause = "it does not take float32" if best.dtype == "float32" else "this family does not support it"
        yield f"Attention is {best.attention}, not flash attention: {cause}."
    if best.device != "cpu" and needs.stored_dtype != best.dtype != "float32" and not needs.stored_format:
        yield f"The weights are stored in {needs.stored_dtype} and converted to {best.dtype}."


def _nothing_fits(plan: Plan, hardware: Hardware) -> LoadError:
    lines = "".join(f"\n  {rung}: {rung.obstacle}." for rung in plan.ladder)
    short = any(rung.need_bytes > rung.room_bytes for rung in plan.ladder)
    fix = "\nUse a machine with more memory, or loosen device, dtype, quantize or cache_tokens." if short else ""
    return LoadError(f"No way to load the model is open on this machine ({hardware}):{lines}{fix}")
