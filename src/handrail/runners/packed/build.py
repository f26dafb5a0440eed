"""Put a `packed` runner together from the fastest parts that pass the self-check."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch

from handrail.core.request import Request
from handrail.core.resources import available_cores
from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities, Work
from handrail.core.settings import Settings
from handrail.runners import transformers_model as stock
from handrail.runners.cache_size import num_blocks
from handrail.runners.packed.attention import Kernel
from handrail.runners.packed.cache import Cache, Layer
from handrail.runners.packed.check import CHECK_BLOCKS, check, check_kernel
from handrail.runners.packed.cuda import GraphCapture, peak_memory
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.runner import PackedRunner
from handrail.runners.packed.steps import Capture, EagerSteps, FixedSteps, Step
from handrail.runners.packed.survey import require_plain_attention, survey_layers
from handrail.runners.packed.tiles import TileKernel
from handrail.runners.probe import Probe, describe
from handrail.runners.sampling.device import sample_on_device, sampler_bytes
from handrail.runners.sampling.host import sample_on_host

log = logging.getLogger(__name__)

_CPU_STEP_TOKENS, _CUDA_STEP_TOKENS = 512, 2048
# On a CPU, 16 rows cost what 4 do. On a GPU, reading the weights should take longer than multiplying 16 rows by them.
_SPECULATIVE_BUDGET = 16


def packed_runner(
    model: stock.Model, settings: Settings, context_length: int, probe: Probe, capture: Capture | None = None
) -> PackedRunner:
    """Raises if no form of it serves the model. `capture` stands in for CUDA graphs where there are none."""
    require_plain_attention(model)
    packed = PackedModel(model, context_length)
    layers = survey_layers(model, packed, context_length)
    kernel = _best_kernel(packed, layers, probe)
    on_cuda = packed.devices[0].type == "cuda"
    max_batched_tokens = _CUDA_STEP_TOKENS if on_cuda else _CPU_STEP_TOKENS
    taken = (
        _step_memory(packed, layers, kernel, probe, min(max_batched_tokens, context_length), settings)
        if on_cuda
        else {}
    )
    blocks = _blocks_that_fit(layers, settings, context_length, taken)
    eager = EagerSteps(packed, Cache(layers, max(blocks, CHECK_BLOCKS)), kernel)
    capabilities = RunnerCapabilities(
        name="packed",
        num_blocks=blocks,
        max_batched_tokens=max_batched_tokens,
        paged=packed.rope_switch is None,  # with LongRoPE, a prefix's keys depend on the length of what follows
        speculative_budget=_SPECULATIVE_BUDGET,
        cache_reserved=on_cuda,
    )
    largest = max(settings.max_batch_size, capabilities.speculative_budget if settings.speculation else 1)
    fixed = _best_fixed_steps(model, eager, probe, context_length, largest, settings.compile, capture)
    threads = None if on_cuda else settings.threads or available_cores()
    return PackedRunner(capabilities, eager, fixed, sample_on_device if on_cuda else sample_on_host, threads)


def _best_kernel(packed: PackedModel, layers: Sequence[Layer], probe: Probe) -> Kernel:
    cache = Cache(layers, CHECK_BLOCKS)

    def checked(kernel: Kernel) -> Kernel:
        eager = EagerSteps(packed, cache, kernel)
        check(probe, lambda works: eager.logits(works, [work.size == 1 for work in works]))
        return kernel

    checked(TileKernel)
    if all(layer.device.type == "cuda" for layer in layers):
        try:
            from handrail.runners.packed.triton_kernel import TritonKernel

            check_kernel(TritonKernel, layers)
            return checked(TritonKernel)
        except Exception as error:
            log.warning("Using the portable attention kernel, as the Triton one is unusable: %s", describe(error))
    return TileKernel


def _step_memory(
    packed: PackedModel, layers: Sequence[Layer], kernel: Kernel, probe: Probe, tokens: int, settings: Settings
) -> dict[torch.device, int]:
    """What to keep free on each device, from a trial of the largest step."""
    text, blocks = probe.texts[0][:1] * tokens, range(-(-tokens // BLOCK_SIZE))
    eager = EagerSteps(packed, Cache(layers, len(blocks)), kernel)
    peaks = peak_memory(
        packed.devices, partial(eager.logits, [Work(0, Request.from_token_ids(text), text, 0, tokens, blocks)])
    )
    taken = {device: 2 * peak for device, peak in peaks.items()}  # graphs have a pool of their own
    taken[packed.devices[0]] += sampler_bytes(settings.max_batch_size, probe.logits[0].shape[-1])
    return taken


def _blocks_that_fit(
    layers: Sequence[Layer], settings: Settings, context_length: int, taken: dict[torch.device, int]
) -> int:
    per_token = Counter[torch.device]()
    for layer in layers:
        per_token[layer.device] += layer.bytes_per_token
    gathered = max(layer.bytes_per_token for layer in layers)  # attention may copy one layer's history
    return min(
        num_blocks(settings, context_length, size + gathered, stock.cache_room(device) - taken.get(device, 0))
        for device, size in per_token.items()
    )


def _best_fixed_steps(
    model: stock.Model,
    eager: EagerSteps,
    probe: Probe,
    context_length: int,
    largest: int,
    compile: bool,
    capture: Capture | None,
) -> FixedSteps | None:
    graphs = capture is not None or eager.model.devices[0].type == "cuda"
    if not graphs and not compile:
        return None
    if len(eager.model.devices) > 1 or any(parameter.is_meta for parameter in model.parameters()):
        log.info("No CUDA graphs and no torch.compile: the model is spread over several devices.")
        return None
    for compiled in [True] * compile + [False] * graphs:
        name = " with ".join(["CUDA graphs"] * graphs + ["torch.compile"] * compiled)
        try:
            fixed = _checked_steps(eager, probe, context_length, largest, compiled, capture)
        except Exception as error:
            log.warning("Stepping down from %s: %s", name, describe(error))
        else:
            log.info("Steps of up to %d tokens use %s.", fixed.shapes[-1].size, name)
            return fixed
        stock.free_device_memory()
    return None


def _checked_steps(
    eager: EagerSteps, probe: Probe, context_length: int, largest: int, compiled: bool, capture: Capture | None
) -> FixedSteps:
    home = eager.model.devices[0]
    capture = capture or (GraphCapture(home) if home.type == "cuda" else _warmed)
    # Each shape may need a compilation of its own, more of them than torch allows one function by default.
    with torch._dynamo.config.patch(cache_size_limit=128) if compiled else nullcontext():
        fixed = FixedSteps(eager, context_length, largest, capture, compiled)
    for shape in fixed.shapes:  # each on other inputs than it was captured with
        check(probe, partial(fixed.logits, shape=shape), shape.size)
    return fixed


def _warmed(step: Step) -> Step:
    step()
    return step
