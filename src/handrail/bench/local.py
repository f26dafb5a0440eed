"""The measurements of a model on this machine, for `handrail bench` and the comparisons in benchmarks/."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import Any

import psutil

from handrail.bench.workloads import (
    DECODE,
    DECODE_4,
    DECODE_16,
    DECODE_128,
    GPU_WORKLOADS,
    GREEDY,
    LONG,
    PROMPT,
    SPECULATION_WORKLOADS,
    Prompts,
    Speed,
    Workload,
    reply_limit,
    run_workload,
    speculation_figures,
    speed_of,
    wait_until_idle,
)
from handrail.bench.workloads import Figure as Figure  # what `measure` passes to its caller
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core import faults
from handrail.core.errors import HandrailError
from handrail.core.prompt import Text, TokenIds
from handrail.core.request import Request
from handrail.core.resources import available_cores
from handrail.core.sampling import SamplingParams
from handrail.opening.checkpoint import open_checkpoint
from handrail.planning.devices import gpu_reader
from handrail.planning.plan import Plan
from handrail.service.assembly import plan_for, start
from handrail.service.bug_report import bug_report
from handrail.service.local import LocalService

_WORKLOADS = (DECODE, DECODE_4, DECODE_16, LONG, PROMPT)
_PROSE_TOKENS = 96
_TOPICS = ("how rivers shape cities", "why bread rises", "the uses of a lighthouse")

# These two are for measuring memory bandwidth.
_SIZE = 1 << 30  # bytes to read, which is several times any processor's caches
_TRIES = 5

# With these settings a timing measures the kernels, and not luck with drafts or the prefix cache.
UNAIDED = {"speculation": False, "prefix_cache": False, "fixed": ()}


class _ServiceSystem:
    """A service, as the workloads time it."""

    def __init__(self, service: LocalService) -> None:
        self._service, self.vocab_size = service, service.info.vocab_size
        self.time = partial(time_service, service)

    def fits(self, workload: Workload) -> bool:
        service = self._service
        return workload.fits(service.engine, service.settings.max_batch_size, service.info.max_input_tokens)


def measure(model: str, settings: Mapping[str, Any], rounds: int, show: Callable[[Figure], None]) -> dict[str, Any]:
    """Run the benchmarks, and pass each figure to `show` as soon as it is known. A GPU gets more of them.

    Return what they were measured on: the model's name, the plan, the runner and the number of threads. Under "report"
    is all of it as text for a bug report.
    """
    figures: list[Figure] = []

    def keep(figure: Figure) -> None:
        figures.append(figure)
        show(figure)

    arguments = UNAIDED | dict(settings)
    checkpoint, options = _planned(model, arguments)
    with closing(start(checkpoint, options)) as service:
        keep(Figure("start_up", "Start-up", time.time() - psutil.Process().create_time(), "s"))
        plan, threads = service.info.plan, service.settings.threads or _default_threads(service.info.plan)
        about = {"model": service.info.name, "plan": plan["summary"], "runner": plan["runner"], "threads": threads}
        for figure in _unaided_figures(service, rounds, threads):
            keep(figure)
        compares = _is_gpu(plan["device"]) and service.engine.capabilities.paged and not service.settings.speculation
        texts = SPECULATION_WORKLOADS if compares else ()
        plain = {workload: run_workload(_ServiceSystem(service), workload, rounds)[0] for workload in texts}
        prose = _prose_speed(service, rounds) if service.settings.draft_model and service.engine.healthy else None
    if plain or prose:
        del service
        faults.free_memory()
        for figure in _drafted_figures(model, arguments | {"speculation": True}, rounds, plain, prose):
            keep(figure)
    return about | {"report": bug_report("handrail bench", checkpoint.config.model_type, plan, map(str, figures))}


def _is_gpu(device: str) -> bool:
    return device == "cuda"


def _planned(model: str, arguments: Mapping[str, Any]) -> tuple[Checkpoint, Plan]:
    """Open and plan the model. On a GPU, the largest workload sets `max_batch_size` unless a setting does."""
    checkpoint = open_checkpoint(model, arguments)
    plan = plan_for(checkpoint)
    if _is_gpu(plan.usable[0].device) and "max_batch_size" not in checkpoint.settings.model_fields_set:
        return _planned(model, {**arguments, "max_batch_size": DECODE_128.sequences})
    return checkpoint, plan


def _default_threads(plan: Mapping[str, Any]) -> int:
    if plan["runner"] != "fused":
        return available_cores()
    from handrail.runners.fused.kernels.forward import default_threads  # a GPU's run must not need llvmlite

    return default_threads(available_cores(), plan["weight_bytes"])


def _unaided_figures(service: LocalService, rounds: int, threads: int) -> Iterator[Figure]:
    device, decode = service.info.plan["device"], None
    for workload in (*_WORKLOADS, *(GPU_WORKLOADS if _is_gpu(device) else ())):
        is_slow = workload is LONG and not _is_gpu(device)
        figure, runs = run_workload(_ServiceSystem(service), workload, 1 if is_slow else rounds)
        if workload is DECODE:
            first = 1000 * statistics.median(run.first_token for run in runs) if runs else None
            decode = figure.value
            yield Figure("first_token", "First token of a 16-token prompt", first, "ms", figure.error)
        yield figure
    yield Figure("peak_memory", "Peak host memory", _peak_memory() / 1e9, "GB")

    try:
        bandwidth = host_bandwidth(threads) if device == "cpu" else device_bandwidth(device)
    except RuntimeError as error:  # the GPU is full, or a kernel has faulted
        yield Figure("bandwidth", "Memory bandwidth", None, "GB/s", faults.describe(error))
        return
    read = service.engine.capabilities.step_bytes or service.info.plan["weight_bytes"]
    yield Figure("bandwidth", "Memory bandwidth", bandwidth / 1e9, "GB/s")
    yield Figure(
        "bandwidth_share", "Share of it that decoding reaches", decode and 100 * decode * read / bandwidth, "%"
    )


def _drafted_figures(
    model: str, arguments: Mapping[str, Any], rounds: int, plain: Mapping[Workload, Figure], prose: float | None
) -> Iterator[Figure]:
    """Load the model again to speculate, and compare its speeds with the `plain` ones and with that of `prose`."""
    try:
        with closing(start(*_planned(model, arguments))) as service:
            if prose:
                speed, stats = _prose_speed(service, rounds), service.engine.stats
                yield Figure("prose", "Writing prose", prose, "tokens/s")
                yield Figure("prose_drafted", "The same with the draft model", speed, "tokens/s")
                yield Figure("draft_gain", "Gain", 100 * (speed / prose - 1), "%")
                accepted = 100 * stats.accepted_tokens / max(1, stats.drafted_tokens)
                yield Figure("draft_acceptance", "Drafted tokens accepted", accepted, "%")
            for workload, figure in plain.items():
                yield from speculation_figures(_ServiceSystem(service), service.engine, workload, rounds, figure)
    except HandrailError as error:
        yield Figure("speculation", "Speculation", None, "tokens/s", faults.describe(error))


def _prose_speed(service: LocalService, rounds: int) -> float:
    """Return the median tokens a second in writing essays, not counting the first token.

    It uses real text and the model's own sampling settings, because a draft model's gain depends on both.
    """
    speeds = []
    for seed, topic in zip(range(rounds), cycle(_TOPICS)):
        params = SamplingParams(max_new_tokens=_PROSE_TOKENS, ignore_eos=True, stop=(), seed=seed)
        [reply] = service.generate([Request(Text(f"Write an essay on {topic}."), params)])
        speeds.append((len(reply.tokens) - 1) / max(1e-9, reply.timing.finished - reply.timing.first_token))
    return statistics.median(speeds)


def time_service(service: LocalService, prompts: Prompts, new_tokens: int, params: SamplingParams = GREEDY) -> Speed:
    """Time generation through the whole service, including scheduling, sampling and detokenising."""
    params = params.replace(max_new_tokens=reply_limit(prompts, new_tokens, service.info.context_length))
    prepared = service.prepare([Request(TokenIds(tuple(ids)), params, stream=True) for ids in prompts])
    began, outputs = time.perf_counter(), service.outputs(prepared)

    def tokens() -> Iterator[tuple[int, float]]:
        for output in outputs:
            yield output.index, time.perf_counter()
            if output.finished:
                return

    try:
        return speed_of(began, tokens(), len(prompts), new_tokens)
    finally:
        outputs.close()
        wait_until_idle(service.engine)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_bandwidth(threads: int) -> float:
    """Return the best measured memory bandwidth in bytes a second.

    That limits decoding, which reads every weight for each token.
    """
    from handrail.bench.host_reader import host_reader  # a GPU's run must not need llvmlite

    with ThreadPoolExecutor(threads) as pool:
        read, size = host_reader(pool, threads, _SIZE)
        return size / _quickest(read)


def device_bandwidth(device: str) -> float:
    """Return a GPU's memory bandwidth in bytes a second, measured with torch's sum.

    The buffer is small, because the model and its cache have taken most of the memory.
    """
    size, passes = _SIZE // 4, 20
    return size * passes / _quickest(gpu_reader(device, size, passes))


def _quickest(action: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_TRIES):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
