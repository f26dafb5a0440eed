"""The measurements of a model on this machine, for `handrail bench` and the comparisons in benchmarks/."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import psutil

from handrail.core.errors import EngineError
from handrail.core.prompt import Text, TokenIds
from handrail.core.request import Request
from handrail.core.resources import available_cores, available_memory
from handrail.core.sampling import SamplingParams
from handrail.planning.devices import gpu_reader
from handrail.runners.fused.jit import Code, F32Ptr, Int, Variable, compile_kernel
from handrail.runners.fused.kernels.forward import default_threads
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import reserve
from handrail.service.assembly import load_service
from handrail.service.local import LocalService

_PROSE_TOKENS = 96
_TOPICS = ("how rivers shape cities", "why bread rises", "the uses of a lighthouse")

# These three are for measuring memory bandwidth.
_SIZE = 1 << 30  # bytes to read, which is several times any processor's caches
_STREAMS = 4
_TRIES = 5


@dataclass(frozen=True, slots=True)
class Workload:
    title: str
    sequences: int
    prompt_tokens: int
    new_tokens: int

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Return prompts of random tokens, which no cache has seen. Speed does not depend on their meaning."""
        rng = random.Random(f"{self.title} {seed}")
        return [
            rng.choices(range(vocab_size // 10, vocab_size // 2), k=self.prompt_tokens) for _ in range(self.sequences)
        ]

    def tokens_a_second(self, timing: "Speed") -> float:
        return timing.decoded_a_second if self.new_tokens > 1 else self.prompt_tokens / timing.first_token


@dataclass(frozen=True, slots=True)
class Speed:
    first_token: float  # seconds until every sequence has its first token
    decoded_a_second: float  # tokens a second over all sequences, while all of them decode


DECODE = Workload("Decoding, 1 sequence", 1, 16, 33)
DECODE_4 = Workload("Decoding, 4 sequences", 4, 16, 17)
DECODE_16 = Workload("Decoding, 16 sequences", 16, 16, 17)
LONG = Workload("Decoding after 2,000 tokens", 1, 2000, 33)
PROMPT = Workload("Reading a 256-token prompt", 1, 256, 1)
_WORKLOADS = {"decode": DECODE, "decode_4": DECODE_4, "decode_16": DECODE_16, "long_context": LONG, "prompt": PROMPT}

# With these settings a timing measures the kernels, and not luck with drafts or the prefix cache.
UNAIDED = {"speculation": False, "prefix_cache": False, "fixed": ()}


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    title: str
    value: float | None  # None if the workload exceeds the model's limits
    unit: str


def measure(model: str, settings: Mapping[str, Any], rounds: int, show: Callable[[Figure], None]) -> dict[str, Any]:
    """Run the benchmarks, and pass each figure to `show` as soon as it is known.

    Return what they were measured on: the model's name, the plan, the runner and the number of threads.
    """
    with closing(load_service(model, UNAIDED | dict(settings))) as service:
        show(Figure("start_up", "Start-up", time.time() - psutil.Process().create_time(), "s"))
        speeds = {}
        for name, workload in _WORKLOADS.items():
            runs = _runs(service, workload, 1 if workload is LONG else rounds)
            speeds[name] = statistics.median(map(workload.tokens_a_second, runs)) if runs else None
            if workload is DECODE:
                first = 1000 * statistics.median(run.first_token for run in runs) if runs else None
                show(Figure("first_token", "First token of a 16-token prompt", first, "ms"))
            show(Figure(name, workload.title, speeds[name], "tokens/s"))
        show(Figure("peak_memory", "Peak host memory", _peak_memory() / 1e9, "GB"))

        cores, device = available_cores(), service.info.plan["device"]
        default = (
            default_threads(cores, service.info.plan["weight_bytes"])
            if service.info.plan["runner"] == "fused"
            else cores
        )
        threads = service.settings.threads or default
        bandwidth = host_bandwidth(threads) if device == "cpu" else device_bandwidth(device)
        read = service.engine.capabilities.step_bytes or service.info.plan["weight_bytes"]
        share = speeds["decode"] and 100 * speeds["decode"] * read / bandwidth
        show(Figure("bandwidth", "Memory bandwidth", bandwidth / 1e9, "GB/s"))
        show(Figure("bandwidth_share", "Share of it that decoding reaches", share, "%"))
        about = {
            "model": service.info.name,
            "plan": service.info.plan["summary"],
            "runner": service.info.plan["runner"],
        }
        plain = _prose_speed(service, rounds) if service.settings.draft_model else None
    if plain:
        del service
        _measure_draft_model(model, settings, rounds, plain, show)
    return about | {"threads": threads}


def _measure_draft_model(
    model: str, settings: Mapping[str, Any], rounds: int, plain: float, show: Callable[[Figure], None]
) -> None:
    with closing(load_service(model, UNAIDED | dict(settings) | {"speculation": True})) as service:
        speed, stats = _prose_speed(service, rounds), service.engine.stats
        show(Figure("prose", "Writing prose", plain, "tokens/s"))
        show(Figure("prose_drafted", "The same with the draft model", speed, "tokens/s"))
        show(Figure("draft_gain", "Gain", 100 * (speed / plain - 1), "%"))
        accepted = 100 * stats.accepted_tokens / max(1, stats.drafted_tokens)
        show(Figure("draft_acceptance", "Drafted tokens accepted", accepted, "%"))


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


def _runs(service: LocalService, workload: Workload, rounds: int) -> list[Speed]:
    tokens = workload.prompt_tokens + workload.new_tokens
    at_once = min(service.settings.max_batch_size, service.engine.capabilities.max_sequences or workload.sequences)
    if (
        tokens > service.info.max_input_tokens
        or workload.sequences > at_once
        or workload.sequences * tokens * (2 if workload.sequences > 1 else 1)
        > service.engine.scheduler_stats.cache_tokens
    ):
        return []
    return [
        time_service(service, workload.prompts(service.info.vocab_size, seed), workload.new_tokens)
        for seed in range(rounds)
    ]


def time_service(service: LocalService, prompts: Sequence[Sequence[int]], new_tokens: int) -> Speed:
    """Time greedy generation through the whole service, including scheduling, sampling and detokenising."""
    # A sequence that starts early must still be decoding when the last one starts.
    most = new_tokens if len(prompts) == 1 else new_tokens + len(prompts) * len(prompts[0])
    parameters = SamplingParams(max_new_tokens=most, do_sample=False, ignore_eos=True, stop=())
    prepared = service.prepare([Request(TokenIds(tuple(ids)), parameters, stream=True) for ids in prompts])
    wanted = (new_tokens - 1) * len(prompts)
    started: set[int] = set()
    began = first = time.perf_counter()
    decoded = 0
    for event in (events := service.outputs(prepared)):
        if len(started) < len(prompts):
            started.add(event.index)
            first = time.perf_counter()
        else:
            decoded += 1
        if len(started) == len(prompts) and decoded == wanted:
            speed = Speed(first - began, decoded / (time.perf_counter() - first) if decoded else 0.0)
            events.close()
            while service.engine.scheduler_stats.running:  # a step in flight would slow whatever is timed next
                time.sleep(0.005)
            return speed
        if event.finished:
            break
    events.close()
    raise EngineError(f"{len(prompts)} sequences did not run together. Raise max_batch_size or cache_tokens.")


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_bandwidth(threads: int) -> float:
    """Return the best measured memory bandwidth in bytes a second.

    That limits decoding, which reads every weight for each token. Each thread reads several prefetched streams, because
    a plain sum falls well short of the limit.
    """
    share = min(_SIZE, available_memory() // 2) // threads // (_STREAMS * 4096) * _STREAMS * 4096
    memory, sums = reserve(share * threads).view(np.float32).reshape(threads, -1), np.zeros((threads, 16), np.float32)
    memory[:] = 1
    read = compile_kernel(Target.host(), _read)

    def read_share(thread: int) -> None:
        read(start=memory[thread], length=share // _STREAMS // 4, result=sums[thread])

    with ThreadPoolExecutor(threads) as pool:
        return share * threads / _quickest(lambda: list(pool.map(read_share, range(threads))))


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


def _read(code: Code, *, start: F32Ptr, length: Int, result: F32Ptr) -> None:
    totals = [Variable(code.floats(0, 16)) for _ in range(_STREAMS)]
    for offset in code.range(0, length, 16):
        for stream, total in enumerate(totals):
            line = start + (length * stream + offset)
            code.prefetch(line + 256, level=1)
            total.set(total.get() + line.load(16))
    result[0] = sum((total.get() for total in totals[1:]), totals[0].get())
