"""Puts the `packed` runner together from the fastest parts that pass the self-check."""

import logging

from handrail.core.parts import Part
from handrail.core.runner import Runner, RunnerCapabilities
from handrail.core.settings import Settings
from handrail.planning.cache_layout import CacheSize
from handrail.planning.step_memory import STEP_TOKENS
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed import kernel_choice
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.fusion import fuse
from handrail.runners.packed.graph_choice import GraphChoice
from handrail.runners.packed.graphs import Capture
from handrail.runners.packed.kv_cache import KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import StateCache
from handrail.runners.packed.runner import PackedRunner
from handrail.runners.packed.self_check import (
    CHECK_BLOCKS,
    CHECK_STATES,
    Logits,
    check,
    check_past_windows,
    check_windows,
    require_plain_attention,
    survey_layers,
)
from handrail.runners.packed.sizing import size_that_fits, step_memory, widest_window
from handrail.runners.packed.timing import StepTimer, Timer, cheap_rows, timer_on
from handrail.runners.sampling.device import sample_on_device, sample_on_host

_CPU_BATCHED_TOKENS = 512
_SPECULATIVE_BUDGET = 16  # on a CPU, 16 rows cost what 4 do; on a GPU this is the most, and the times decide

logger = logging.getLogger(__name__)


def build_packed_runner(
    model: hf.Model,
    settings: Settings,
    context_length: int,
    reference: Reference,
    capture: Capture | None = None,
    cache_of: Runner | None = None,
    timer: Timer | None = None,
) -> PackedRunner:
    """Build the runner from the fastest parts that pass their checks. Raise if even the plainest parts fail.

    With `cache_of`, the new runner uses that runner's KV cache. On a machine without CUDA, `capture` stands in for the
    capture of graphs, and `timer` for a card's times.
    """
    require_plain_attention(model)
    packed = PackedModel(model, context_length)
    layers, recurrent = survey_layers(model, packed, context_length)
    check_windows(layers)
    step_kernel = kernel_choice.best_step_kernel(packed, recurrent)

    def new_cache(size: CacheSize) -> KVCache:
        """Allocate a cache of the given size, or of the size that the self-check needs if that is larger."""
        states = StateCache(recurrent.layers, max(size.num_states, CHECK_STATES), step_kernel)
        blocks, window_blocks = max(size.num_blocks, CHECK_BLOCKS), max(size.num_window_blocks, CHECK_BLOCKS)
        return KVCache(layers, blocks, window_blocks, states if recurrent.layers else None)

    def checks(logits: Logits) -> None:
        check(reference, logits)
        check_past_windows(model, layers, context_length, reference, logits)

    trial = kernel_choice.best_kernel(packed, new_cache(CacheSize(0)), checks)
    kernel, whole = trial.kernel, _on_one_device(model, packed)
    if not whole:
        logger.info("No fused layers, CUDA graphs or torch.compile: the model is spread over several devices.")
        packed.record(Part("graphs, fused layers and overlap", "none", "the model is spread over several devices"))
    with_triton = whole and kernel_choice.runs_triton(packed.devices[0])
    fuse(model, trial, reference, context_length, with_triton)
    expects_adapters = bool(settings.adapters or settings.max_adapter_bytes)
    if with_lora_kernel := with_triton and (expects_adapters or packed.adapters.own is not None):
        kernel_choice.use_lora_kernel(trial, reference)
    on_cuda = packed.devices[0].type == "cuda"
    max_batched_tokens = max(STEP_TOKENS if on_cuda else _CPU_BATCHED_TOKENS, packed.images.longest_span)
    taken = step_memory(trial, new_cache, model, context_length, settings) if on_cuda else {}
    del trial  # with its cache
    if isinstance(cache_of, PackedRunner) and cache_of.eager:
        theirs, cache = cache_of.capabilities, cache_of.eager.cache
        size = CacheSize(theirs.num_blocks, theirs.num_window_blocks, theirs.num_states)
    else:
        size = size_that_fits(layers, recurrent.layers, settings, context_length, taken)
        cache = new_cache(size)
    eager = EagerRunner(packed, cache, kernel)
    timer = timer or (timer_on(packed.devices[0]) if on_cuda else None)
    timed = timer and StepTimer(eager, reference, context_length, max_batched_tokens, timer)
    largest = max(settings.max_batch_size, _SPECULATIVE_BUDGET if settings.speculation else 1)
    choice = GraphChoice(eager, reference, context_length, largest, capture)
    graphs = choice.best(settings.compile, timed.longest_prefill if timed else 0) if whole else None
    named = choice.for_named_adapters(graphs) if graphs and expects_adapters and packed.adapters.kernel else None
    step_seconds = timed.step_seconds(graphs) if timed else ()
    queued = on_cuda or capture is not None
    capabilities = RunnerCapabilities(
        name="packed",
        num_blocks=size.num_blocks,
        max_batched_tokens=max_batched_tokens,
        speculative_budget=cheap_rows(step_seconds, _SPECULATIVE_BUDGET) if timed else _SPECULATIVE_BUDGET,
        step_seconds=step_seconds,
        overlaps=queued and whole,
        cache_reserved=on_cuda,
        num_window_blocks=size.num_window_blocks,
        sliding_window=widest_window(layers),
        num_states=size.num_states,
        rope_switch=packed.rope_switch,
        parts=tuple(kernel_choice.parts(model, eager)),
    )
    sampler, threads = sample_on_device if queued else sample_on_host, hf.threads_for(model, settings)
    untried = with_triton and not with_lora_kernel
    return PackedRunner(capabilities, eager, graphs, named, choice.capture, sampler, threads, untried)


def _on_one_device(model: hf.Model, packed: PackedModel) -> bool:
    return len(packed.devices) == 1 and not any(parameter.is_meta for parameter in model.parameters())
