"""One model's figures on this machine."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import psutil

from handrail.assembly import load_service
from handrail.bench.bandwidth import device_bandwidth, host_bandwidth
from handrail.bench.workloads import DECODE, DECODE_4, DECODE_16, LONG, PROMPT, UNAIDED, Speed, Workload, time_service
from handrail.core.resources import available_cores
from handrail.service import Service

_WORKLOADS = {"decode": DECODE, "decode_4": DECODE_4, "decode_16": DECODE_16, "long_context": LONG, "prompt": PROMPT}


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    title: str
    value: float | None  # None where the model's limits rule the work out
    unit: str


def measure(model: str, settings: Mapping[str, Any], rounds: int, show: Callable[[Figure], None]) -> dict[str, Any]:
    """Hands each figure to `show` as soon as it is known. Returns what they were measured on."""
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

        threads, device = service.settings.threads or available_cores(), service.plan["device"]
        bandwidth = host_bandwidth(threads) if device == "cpu" else device_bandwidth(device)
        read = service.engine.capabilities.step_bytes or service.plan["weight_bytes"]
        share = speeds["decode"] and 100 * speeds["decode"] * read / bandwidth
        show(Figure("bandwidth", "Memory bandwidth", bandwidth / 1e9, "GB/s"))
        show(Figure("bandwidth_share", "Share of it that decoding reaches", share, "%"))
        return {
            "model": service.name,
            "plan": service.plan["summary"],
            "runner": service.plan["runner"],
            "threads": threads,
        }


def _runs(service: Service, workload: Workload, rounds: int) -> list[Speed]:
    tokens = workload.prompt_tokens + workload.new_tokens
    at_once = min(service.settings.max_batch_size, service.engine.capabilities.max_sequences or workload.sequences)
    if (
        tokens > service.max_input_tokens
        or workload.sequences > at_once
        or workload.sequences * tokens * (2 if workload.sequences > 1 else 1)
        > service.engine.scheduler_stats.cache_tokens
    ):
        return []
    return [
        time_service(service, workload.prompts(service.vocab_size, seed), workload.new_tokens) for seed in range(rounds)
    ]


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
