"""The `packed` runner, put together from the fastest parts that pass the self-check."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from handrail.core.errors import ClosedError
from handrail.core.request import Request
from handrail.core.runner import BLOCK_SIZE, Runner, RunnerCapabilities, RunnerOutput, Work
from handrail.core.settings import Settings
from handrail.loading.cache_layout import CacheLayout
from handrail.loading.faults import describe
from handrail.loading.memory import kv_cache_room
from handrail.runners import transformers_model as hf
from handrail.runners.packed.attention import Kernel
from handrail.runners.packed.fusion import fuse
from handrail.runners.packed.graphs import Capture, EagerRunner, Forward, GraphCapture, GraphRunner, peak_memory
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.self_check import (
    CHECK_BLOCKS,
    Logits,
    check,
    check_kernel,
    check_past_windows,
    check_windows,
    require_plain_attention,
    survey_layers,
)
from handrail.runners.reference import Reference
from handrail.runners.sampling.device import sample_on_device, sampler_bytes
from handrail.runners.sampling.host import sample_on_host

Sampler = Callable[[Sequence[Work], torch.Tensor], list[RunnerOutput]]

_CPU_BATCHED_TOKENS, _CUDA_BATCHED_TOKENS = 512, 2048
# On a CPU, 16 rows cost what 4 do. On a GPU, reading the weights should take longer than multiplying 16 rows by them.
_SPECULATIVE_BUDGET = 16

logger = logging.getLogger(__name__)


class PackedRunner:
    def __init__(
        self,
        capabilities: RunnerCapabilities,
        eager: EagerRunner,
        graphs: GraphRunner | None,
        sampler: Sampler,
        threads: int | None,
    ) -> None:
        self.capabilities = capabilities
        self.sampler = sampler
        self.eager: EagerRunner | None = eager
        self.graphs = graphs
        self._threads = threads

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        hf.use_threads(self._threads)
        try:
            return self.sampler(works, self.logits(works))
        except torch.OutOfMemoryError:
            pass
        except Exception:
            hf.require_working(self.eager.model.devices if self.eager else ())
            raise
        raise hf.recover_from_out_of_memory()

    def release(self, sequence: int) -> None:
        """All that a sequence has is in the engine's blocks."""

    def close(self) -> None:
        self.eager = self.graphs = None
        hf.free_device_memory()

    def logits(self, works: Sequence[Work]) -> torch.Tensor:
        """Safe to repeat: a step writes only what it would write again."""
        if self.eager is None:
            raise ClosedError("The runner is closed.")
        self.eager.cache.copy_blocks([work.copy for work in works if work.copy])
        for work in works:
            if work.start == self.eager.model.rope_switch == len(work.token_ids) - 1:
                self._reread(self.eager, work)
        if self.graphs and (graph := self.graphs.graph_for(works)):
            return self.graphs.logits(works, graph)
        return self.eager.logits(works)

    def _reread(self, eager: EagerRunner, work: Work) -> None:
        """The sequence has just outgrown LongRoPE's short frequencies, with which its cache was made."""
        for start in range(0, work.start, self.capabilities.max_batched_tokens):
            stop = min(start + self.capabilities.max_batched_tokens, work.start)
            eager.logits([replace(work, start=start, stop=stop, score=False)])


def build_packed_runner(
    model: hf.Model,
    settings: Settings,
    context_length: int,
    reference: Reference,
    capture: Capture | None = None,
    cache_of: Runner | None = None,
) -> PackedRunner:
    """Raises if no form of it serves the model. `capture` stands in for CUDA graphs where there are none."""
    require_plain_attention(model)
    packed = PackedModel(model, context_length)
    layers = survey_layers(model, packed, context_length)
    check_windows(layers)

    def checks(logits: Logits) -> None:
        check(reference, logits)
        check_past_windows(model, layers, context_length, reference, logits)

    trial = _best_kernel(packed, layers, checks)
    kernel, whole = trial.kernel, _on_one_device(model, packed)
    if whole:
        fuse(model, trial, reference, context_length, runs_triton(packed.devices[0]))
    else:
        logger.info("No fused layers, CUDA graphs or torch.compile: the model is spread over several devices.")
    on_cuda = packed.devices[0].type == "cuda"
    max_batched_tokens = _CUDA_BATCHED_TOKENS if on_cuda else _CPU_BATCHED_TOKENS
    taken = (
        _step_memory(packed, layers, kernel, reference, min(max_batched_tokens, context_length), settings)
        if on_cuda
        else {}
    )
    if isinstance(cache_of, PackedRunner) and cache_of.eager:
        blocks, cache = cache_of.capabilities.num_blocks, cache_of.eager.cache
    else:
        blocks = _blocks_that_fit(layers, settings, context_length, taken)
        cache = KVCache(layers, max(blocks, CHECK_BLOCKS))
    eager = EagerRunner(packed, cache, kernel)
    capabilities = RunnerCapabilities(
        name="packed",
        num_blocks=blocks,
        max_batched_tokens=max_batched_tokens,
        paged=packed.rope_switch is None,  # with LongRoPE, a prefix's keys depend on the length of what follows
        speculative_budget=_SPECULATIVE_BUDGET,
        cache_reserved=on_cuda,
    )
    largest = max(settings.max_batch_size, capabilities.speculative_budget if settings.speculation else 1)
    graphs = _best_graphs(eager, reference, context_length, largest, settings.compile, capture) if whole else None
    threads = hf.threads_for(model, settings)
    return PackedRunner(capabilities, eager, graphs, sample_on_device if on_cuda else sample_on_host, threads)


def _best_kernel(
    packed: PackedModel, layers: Sequence[AttentionLayer], checks: Callable[[Logits], None]
) -> EagerRunner:
    """With a cache that is just large enough for the self-check."""
    cache = KVCache(layers, CHECK_BLOCKS)
    if all(runs_triton(layer.device) for layer in layers):
        try:
            from handrail.runners.packed.triton_kernel import TritonKernel

            eager = EagerRunner(packed, cache, TritonKernel.on(layers[0].device, layers[0].dtype))
            check_kernel(eager.kernel, layers)
            checks(eager.logits)
            return eager
        except Exception as error:
            logger.warning("Using the portable attention kernel, as the Triton one is unusable: %s", describe(error))
    eager = EagerRunner(packed, cache, TileKernel)
    checks(lambda works: eager.logits(works, [work.size == 1 for work in works]))
    return eager


def _on_one_device(model: hf.Model, packed: PackedModel) -> bool:
    return len(packed.devices) == 1 and not any(parameter.is_meta for parameter in model.parameters())


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _step_memory(
    packed: PackedModel,
    layers: Sequence[AttentionLayer],
    kernel: Kernel,
    reference: Reference,
    tokens: int,
    settings: Settings,
) -> dict[torch.device, int]:
    """What to keep free on each device, from a trial of the largest step."""
    text, blocks = reference.texts[0][:1] * tokens, range(-(-tokens // BLOCK_SIZE))
    eager = EagerRunner(packed, KVCache(layers, len(blocks)), kernel)
    peaks = peak_memory(
        packed.devices, partial(eager.logits, [Work(0, Request.from_token_ids(text), text, 0, tokens, blocks)])
    )
    taken = {device: 2 * peak for device, peak in peaks.items()}  # graphs have a pool of their own
    taken[packed.devices[0]] += sampler_bytes(settings.max_batch_size, reference.logits[0].shape[-1])
    return taken


def _blocks_that_fit(
    layers: Sequence[AttentionLayer], settings: Settings, context_length: int, taken: dict[torch.device, int]
) -> int:
    per_token = Counter[torch.device]()
    for layer in layers:
        per_token[layer.device] += layer.bytes_per_token
    gathered = 2 * max(layer.bytes_per_token for layer in layers)  # attention may copy and widen one layer's context
    return min(
        CacheLayout(size + gathered)
        .size_for(kv_cache_room(device, settings, activations=taken.get(device, 0)), settings, context_length)
        .num_blocks
        for device, size in per_token.items()
    )


def _best_graphs(
    eager: EagerRunner,
    reference: Reference,
    context_length: int,
    largest: int,
    compile: bool,
    capture: Capture | None,
) -> GraphRunner | None:
    capturable = capture is not None or eager.model.devices[0].type == "cuda"
    if not capturable and not compile:
        return None
    attempts = {}  # by name, whether it compiles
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
    for graph in graphs.captured:  # each on other inputs than it was captured with
        check(reference, partial(graphs.logits, graph=graph), graph.size)
    return graphs


def _warmed(step: Forward) -> Forward:
    step()
    return step
