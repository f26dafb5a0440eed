"""Mixed and faulty traffic against a server whose cache is too small for it. Exits with 1 unless the server held up.

usage: python benchmarks/soak.py [MODEL] [--requests 5000] [--rollout-requests 2000] [--callers 64]

With no MODEL it makes a tiny random Llama: what is on trial is the server and the engine, and more steps try them more.
The server is a process of its own, on loopback, so the memory measured is its alone. Meanwhile two versions of an
adapter are swapped, loaded and unloaded, and each answer must be that of the version which its fingerprint names.
The run fails if a request is lost, or if memory grows by 5%. Then the served model itself gets a canary, and is
promoted and rolled back under load, as soak_rollouts.py has it.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from soak_rollouts import soak_rollouts
from soak_traffic import (
    ADMIN_KEY,
    CACHE_TOKENS,
    PASSING,
    PROBE,
    SWAPPED,
    Call,
    adapter_probe,
    fault_in,
    mixed,
    request,
    swap,
)

WARM_UP = 0.2  # the share of the requests that come before memory is first measured
MAX_GROWTH = 0.05
PROBE_EVERY = 25
SWAP_EVERY = 10


@dataclass
class Findings:
    kinds: Counter[str] = field(default_factory=Counter)
    statuses: Counter[int] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    probes: Counter[str] = field(default_factory=Counter)
    adapted: Counter[tuple[str, str]] = field(default_factory=Counter)  # by fingerprint and text
    resident: list[int] = field(default_factory=list)  # the server's resident bytes after each request


def tiny_model(folder: Path) -> str:
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def adapter_versions(model: str, folder: Path) -> list[str]:
    import peft
    from transformers import AutoModelForCausalLM

    for rank, layers in ((4, ["q_proj", "v_proj"]), (8, "all-linear")):
        config = peft.LoraConfig(r=rank, target_modules=layers, init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder / str(rank))
    return sorted(map(str, folder.iterdir()))


@contextmanager
def server(model: str, log: Path, flags: list[str]) -> Iterator[tuple[psutil.Popen, int]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --cache-tokens {CACHE_TOKENS} --no-do-sample".split()
    command = [sys.executable, "-m", "handrail", "serve", model, *options, *flags]
    with log.open("w") as stream, psutil.Popen(command, stdout=stream, stderr=subprocess.STDOUT) as process:
        try:
            deadline = time.monotonic() + 600
            while "Ready. " not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield process, port
        finally:
            process.terminate()


def resident(process: psutil.Process) -> int:
    """Return a process's resident bytes without file-backed pages, whose eviction could hide a leak."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


async def send(port: int, number: int, call: Call, found: Findings) -> None:
    found.kinds[call.kind] += 1
    try:
        async with asyncio.timeout(300):
            reply = await request(port, call, f"soak-{number}")
    except (OSError, EOFError) as error:
        found.faults[f"{call.kind}: {type(error).__name__}"] += 1
        return
    if reply:
        status, body, _ = reply
        found.statuses[status] += 1
        if fault := fault_in(call, status, body):
            found.faults[f"{call.kind}: {fault}"] += 1
        elif call is PROBE:
            found.probes[body] += 1
        elif call.kind in (SWAPPED, PASSING) and status == 200:
            answer = json.loads(body)
            found.adapted[answer["system_fingerprint"], answer["choices"][0]["text"]] += 1


async def metrics(port: int) -> dict[str, float]:
    reply = await request(port, Call("metrics", "/metrics", None), "metrics")
    families = text_string_to_metric_families(reply.body if reply else "")
    return {sample.name: sample.value for family in families for sample in family.samples}


async def soak(
    process: psutil.Popen, port: int, count: int, callers: int, versions: list[str]
) -> tuple[Findings, dict[str, float]]:
    found, chance = Findings(), random.Random(0)
    alone = [PROBE, *(call for path in versions for call in (swap(SWAPPED, path), adapter_probe(SWAPPED)))]
    for number, call in enumerate(alone):
        await send(port, number, call, found)
    swaps = cycle([swap(*each) for path in versions for each in ((PASSING, path), (SWAPPED, path), (PASSING, None))])
    one_swap_at_a_time = asyncio.Lock()
    calls = ((number, PROBE if number % PROBE_EVERY == 0 else mixed(chance)) for number in range(len(alone), count))

    async def caller() -> None:
        for number, call in calls:
            if call is not PROBE and number % SWAP_EVERY == 0:
                async with one_swap_at_a_time:
                    await send(port, number, next(swaps), found)
            else:
                await send(port, number, call, found)
            found.resident.append(resident(process))

    await asyncio.gather(*(caller() for _ in range(callers)))
    for _ in range(100):  # the server may not yet have noticed the last callers who hung up
        figures = await metrics(port)
        if figures["tgi_request_count"] >= count and not figures["tgi_batch_current_size"] + figures["tgi_queue_size"]:
            break
        await asyncio.sleep(0.1)
    # Only a request as large as the whole cache proves that no block has leaked, whatever the metrics say.
    whole = {"prompt": [100] * (CACHE_TOKENS - 2), "max_tokens": 2, "ignore_eos": True}
    await send(port, count, Call("whole cache", "/v1/completions", json.dumps(whole).encode()), found)
    return found, figures


def verdicts(found: Findings, figures: dict[str, float], log: str) -> dict[str, bool]:
    sent = found.kinds.total()
    endings = Counter(re.findall(r"id=soak-(\d+) status=", log))
    once = sum(endings[str(number)] == 1 for number in range(sent))
    failed = len(re.findall(r"status=(?:5\d\d|424)|^Traceback", log, re.MULTILINE))
    start, span = int(len(found.resident) * WARM_UP), max(1, len(found.resident) // 20)
    warm, last = (statistics.median(part) for part in (found.resident[start : start + span], found.resident[-span:]))
    peak = max(found.resident[start:])
    held = figures["tgi_batch_current_max_tokens"]
    preemptions, cached = figures["handrail_preemptions_total"], figures["handrail_cached_tokens_total"]
    computed = figures["tgi_request_input_length_sum"] - cached
    return {
        f"{once:,} of {sent:,} requests ended exactly once in the server's log": once == sent,
        f"{found.faults.total()} wrong replies {dict(found.faults) or ''}": not found.faults,
        f"{failed} server errors or tracebacks; statuses seen: {dict(found.statuses)}": not failed,
        f"{held:.0f} tokens of the cache still held": not held,
        f"{preemptions:,.0f} preemptions": preemptions > 0,
        f"{computed:,.0f} prompt tokens computed and {cached:,.0f} reused, in a cache of {CACHE_TOKENS:,}": (
            computed > 2 * CACHE_TOKENS and cached > 0
        ),
        f"resident memory {warm / 1e6:.1f} MB after warm-up, {last / 1e6:.1f} at the end ({last / warm - 1:+.1%}), "
        f"{peak / 1e6:.1f} at most ({peak / warm - 1:+.1%})": peak / warm - 1 < MAX_GROWTH,
        f"{found.probes.total()} seeded probes gave {len(found.probes)} answer(s)": len(found.probes) == 1,
        f"over {found.kinds['swap']} swaps, two versions of an adapter gave {list(found.adapted.values())} answers": (
            len(found.adapted) == len(dict(found.adapted.keys())) == len({text for _, text in found.adapted}) == 2
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `handrail serve`, as --name=value.")
    parser.add_argument("model", nargs="?")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--rollout-requests", type=int, default=2000)
    parser.add_argument("--callers", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        model = arguments.model or tiny_model(Path(folder, "model"))
        versions = adapter_versions(model, Path(folder, "adapters"))
        with server(model, log, [*flags, f"--admin-key={ADMIN_KEY}", f"--adapter-sources={folder}"]) as (process, port):
            began = time.monotonic()
            found, figures = asyncio.run(soak(process, port, arguments.requests, arguments.callers, versions))
            rollouts = asyncio.run(soak_rollouts(port, versions, arguments.rollout_requests, arguments.callers))
        print(f"{time.monotonic() - began:.0f} s, {figures['handrail_steps_total']:,.0f} steps: {dict(found.kinds)}")
        results = verdicts(found, figures, text := log.read_text()) | rollouts
    for line, passed in results.items():
        print("ok  " if passed else "FAIL", line)
    if (place := text.find("Traceback")) >= 0:
        print(text[place : place + 3000])
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
