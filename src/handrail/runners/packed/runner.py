"""The `packed` runner, put together from the fastest parts that pass the self-check."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from handrail.checkpoint.adapter import Adapter
from handrail.core.errors import ClosedError
from handrail.core.faults import describe
from handrail.core.runner import Runner, RunnerCapabilities, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.planning.cache_layout import CacheSize
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed import kernel_choice
from handrail.runners.packed.adapters import TabledWeights
from handrail.runners.packed.fusion import fuse
from handrail.runners.packed.graphs import Capture, EagerRunner, Forward, GraphCapture, GraphRunner
from handrail.runners.packed.kv_cache import KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import StateCache
from handrail.runners.packed.self_check import (
    CHECK_BLOCKS,
    CHECK_STATES,
    Logits,
    check,
    check_past_windows,
    check_windows,
    logits_of_texts,
    random_factors,
    require_plain_attention,
    survey_layers,
)
from handrail.runners.packed.sizing import size_that_fits, step_memory, widest_window
from handrail.runners.sampling.device import sample_on_device, sample_on_host

Sampler = Callable[[Sequence[Work], torch.Tensor], list[RunnerOutput]]

_CPU_BATCHED_TOKENS, _CUDA_BATCHED_TOKENS = 512, 2048
# On a CPU, 16 rows cost what 4 do. On a GPU, reading the weights should take longer than multiplying 16 rows by them.
_SPECULATIVE_BUDGET = 16
_TRIAL_STRENGTH = 0.03  # of the random adapter that checks the graphs; a trained adapter is about as strong

logger = logging.getLogger(__name__)


class PackedRunner:
    """The runner that packs all of a step's tokens into one forward pass, in a CUDA graph if one fits the step."""

    def __init__(
        self,
        capabilities: RunnerCapabilities,
        eager: EagerRunner,
        graphs: GraphRunner | None,
        adapter_graphs: GraphRunner | None,
        sampler: Sampler,
        threads: int | None,
        lora_kernel_untried: bool,
    ) -> None:
        self.capabilities = capabilities
        self.sampler = sampler
        self.eager: EagerRunner | None = eager
        self.graphs = graphs
        self.adapter_graphs = adapter_graphs  # for steps with a named adapter
        self._threads = threads
        self._lora_kernel_untried = lora_kernel_untried

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        hf.use_threads(self._threads)
        sampler = sample_on_host if any(work.request.task == "classify" for work in works) else self.sampler
        try:
            return sampler(works, self.logits(works))
        except torch.OutOfMemoryError:
            pass
        except Exception:
            hf.require_working(self.eager.model.devices if self.eager else ())
            raise
        raise hf.recover_from_out_of_memory()

    def load_adapter(self, adapter: Adapter) -> TabledWeights:
        if (eager := self.eager) is None:
            raise ClosedError("The runner is closed.")
        weights = eager.model.adapters.load(adapter)
        if self._lora_kernel_untried:
            self._lora_kernel_untried = False
            kernel_choice.use_lora_kernel(eager)
        if self.graphs and not self.adapter_graphs and eager.model.adapters.kernel:
            logger.warning(
                "Steps with this adapter run without CUDA graphs, which is slower. Set adapters or max_adapter_bytes "
                "at the start to have them captured."
            )
        return weights

    def release(self, sequence: int) -> None:
        """Do nothing, as a sequence's state lies wholly in blocks and slots that the engine manages."""

    def close(self) -> None:
        self.eager = self.graphs = self.adapter_graphs = None
        hf.free_device_memory()

    def logits(self, works: Sequence[Work]) -> torch.Tensor:
        """Run the model on a step's works, and return `logit_rows` rows of logits for each, in order.

        A step is safe to repeat, as it would write the same values to the same places in the cache.
        """
        if self.eager is None:
            raise ClosedError("The runner is closed.")
        self.eager.cache.copy_blocks(works)
        if len(passes := self.eager.model.adapters.passes(works)) < 2:
            return self._forward(self.eager, works)
        rows: dict[int, torch.Tensor] = {}
        for places in passes:
            logits = self._forward(self.eager, [works[place] for place in places])
            rows.update(zip(places, torch.split(logits, [works[place].logit_rows for place in places]), strict=True))
        return torch.cat([rows[place] for place in range(len(works))])

    def _forward(self, eager: EagerRunner, works: Sequence[Work]) -> torch.Tensor:
        graphs = self.adapter_graphs if any(work.request.adapter for work in works) else self.graphs
        if graphs and (graph := graphs.graph_for(works)):
            return graphs.logits(works, graph)
        return eager.logits(works)


def build_packed_runner(
    model: hf.Model,
    settings: Settings,
    context_length: int,
    reference: Reference,
    capture: Capture | None = None,
    cache_of: Runner | None = None,
) -> PackedRunner:
    """Build the runner from the fastest parts that pass their checks. Raise if even the plainest parts fail.

    `capture` stands in for the capture of CUDA graphs on a machine without them. With `cache_of`, the new runner uses
    that runner's KV cache.
    """
    require_plain_attention(model)
    packed = PackedModel(model, context_length)
    layers, recurrent = survey_layers(model, packed, context_length)
    check_windows(layers)
    step_kernel = kernel_choice.best_step_kernel(recurrent)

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
    with_triton = whole and kernel_choice.runs_triton(packed.devices[0])
    fuse(model, trial, reference, context_length, with_triton)
    expects_adapters = bool(settings.adapters or settings.max_adapter_bytes)
    if with_lora_kernel := with_triton and (expects_adapters or packed.adapters.own is not None):
        kernel_choice.use_lora_kernel(trial, reference)
    on_cuda = packed.devices[0].type == "cuda"
    max_batched_tokens = max(_CUDA_BATCHED_TOKENS if on_cuda else _CPU_BATCHED_TOKENS, packed.images.longest_span)
    taken = (
        step_memory(trial, new_cache, reference, min(max_batched_tokens, context_length), settings) if on_cuda else {}
    )
    del trial  # with its cache
    if isinstance(cache_of, PackedRunner) and cache_of.eager:
        theirs, cache = cache_of.capabilities, cache_of.eager.cache
        size = CacheSize(theirs.num_blocks, theirs.num_window_blocks, theirs.num_states)
    else:
        size = size_that_fits(layers, recurrent.layers, settings, context_length, taken)
        cache = new_cache(size)
    eager = EagerRunner(packed, cache, kernel)
    capabilities = RunnerCapabilities(
        name="packed",
        num_blocks=size.num_blocks,
        max_batched_tokens=max_batched_tokens,
        speculative_budget=_SPECULATIVE_BUDGET,
        cache_reserved=on_cuda,
        num_window_blocks=size.num_window_blocks,
        sliding_window=widest_window(layers),
        num_states=size.num_states,
        rope_switch=packed.rope_switch,
    )
    largest = max(settings.max_batch_size, capabilities.speculative_budget if settings.speculation else 1)
    graphs = _best_graphs(eager, reference, context_length, largest, settings.compile, capture) if whole else None
    adapter_graphs = None
    if graphs and expects_adapters and packed.adapters.kernel:
        adapter_graphs = _adapter_graphs(eager, reference, context_length, largest, graphs.capture)
    sampler, threads = sample_on_device if on_cuda else sample_on_host, hf.threads_for(model, settings)
    untried = with_triton and not with_lora_kernel
    return PackedRunner(capabilities, eager, graphs, adapter_graphs, sampler, threads, untried)


def _on_one_device(model: hf.Model, packed: PackedModel) -> bool:
    return len(packed.devices) == 1 and not any(parameter.is_meta for parameter in model.parameters())


def _best_graphs(
    eager: EagerRunner,
    reference: Reference,
    context_length: int,
    largest: int,
    compile: bool,
    capture: Capture | None,
) -> GraphRunner | None:
    """Return the fastest graphs that pass the self-check, compiled ones first, or None if there are none."""
    capturable = capture is not None or eager.model.devices[0].type == "cuda"
    if not capturable and not compile:
        return None
    attempts = {}  # each attempt's name in the log, and whether it uses torch.compile
    if compile:
        attempts["CUDA graphs with torch.compile" if capturable else "torch.compile"] = True
    if capturable:
        attempts["CUDA graphs"] = False
    for name, compiled in attempts.items():
        try:
            graphs = _checked_graphs(eager, reference, context_length, largest, compiled, capture)
        except Exception as error:
            logger.warning("Stepping down from %s: %s", name, describe(error))
        else:
            logger.info("Steps of up to %d tokens use %s.", graphs.captured[-1].size, name)
            return graphs
        hf.free_device_memory()
    return None


def _checked_graphs(
    eager: EagerRunner, reference: Reference, context_length: int, largest: int, compiled: bool, capture: Capture | None
) -> GraphRunner:
    home = eager.model.devices[0]
    capture = capture or (GraphCapture(home) if home.type == "cuda" else _warmed)
    # Each shape may need a compilation of its own, more of them than torch allows one function by default.
    with torch._dynamo.config.patch(cache_size_limit=128) if compiled else nullcontext():
        graphs = GraphRunner(eager, context_length, largest, capture, compiled)
    _check_graphs(graphs, eager, reference)
    return graphs


def _adapter_graphs(
    eager: EagerRunner, reference: Reference, context_length: int, largest: int, capture: Capture
) -> GraphRunner | None:
    """Capture the graphs for steps with named adapters, or return None if they fail their check.

    They are compared with plain torch, using a random adapter that did not exist when they were captured.
    """
    adapters = eager.model.adapters
    try:
        graphs = GraphRunner(eager, context_length, largest, capture, named=True)
        trial = {name: random_factors(adapters.layers[name], 2, _TRIAL_STRENGTH) for name in adapters.served}
        with hf.swapped([(vars(adapters), "own", adapters.tabled(trial))]):
            with hf.swapped([(vars(adapters), "kernel", None)]):
                expected = logits_of_texts(reference, eager.logits)
            _check_graphs(graphs, eager, replace(reference, logits=expected))
    except Exception as error:
        hf.require_working(eager.model.devices)
        logger.warning("Stepping down from CUDA graphs for named adapters: %s", describe(error))
        return None
    return graphs


def _check_graphs(graphs: GraphRunner, eager: EagerRunner, reference: Reference) -> None:
    for graph in graphs.captured:  # each on other inputs than it was captured with
        most = min(graph.size, len(reference.texts) * (eager.builder.longest_steps or graph.size))
        check(reference, partial(graphs.logits, graph=graph), most)


def _warmed(step: Forward) -> Forward:
    """Run the step once, so that it is compiled, and return it. This stands in for a graph's capture on a CPU."""
    step()
    return step
