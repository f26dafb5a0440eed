"""The highest rate that Handrail and llama-server each hold at one latency limit, as `handrail bench URL` finds it.

    python -m benchmarks.serving --llama-cpp PATH/build/bin [--bits 16 4] [--scratch FOLDER]

Build llama.cpp for this CPU, with the targets llama-server and llama-quantize. The script refuses a build that lacks
this CPU's vector instructions, as conda-forge's does. It needs the package gguf, to export the model.

Both servers get the same weights, cores, prompts and arrivals, and run one at a time. Each prompt is another passage of
Python's manual after a short shared instruction, and every reply is greedy and has the same number of tokens. Handrail
has its default settings. llama-server has 16 slots, and takes the fastest of a few settings in a short trial.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from handrail.client.address import Address
from handrail.client.server import Server
from handrail.core.errors import BatchError
from handrail.core.resources import available_cores

HANDRAIL = [sys.executable, "-m", "handrail"]
PRECISIONS = {16: ("none", "F16"), 8: ("int8", "Q8_0"), 4: ("int4", "Q4_0")}
SLOTS, SLOT_TOKENS, TRIAL_REQUESTS, ROWS = 16, 512, 4, 1500
# Which attention is faster on a CPU depends on the work. The copy of idle prompts in RAM only costs, as none repeats.
LLAMA_SETTINGS = [["--flash-attn", mode, "--cache-ram", "0"] for mode in ("on", "off")]


def chats(words):
    text = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))
    starts = random.Random(0).sample(range(len(text) - words), 2 * ROWS)
    passages = list(dict.fromkeys(" ".join(text[start : start + words]) for start in starts))[:ROWS]
    system = {"role": "system", "content": "Summarise the passage."}
    return [{"messages": [system, {"role": "user", "content": passage}]} for passage in passages]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return done if done.returncode == 0 or done.stdout.startswith("{") else sys.exit(done.stderr[-2000:])


def gguf_file(options, kind):
    """Return the model's GGUF file of this kind, which is written to the scratch folder unless it is there."""
    folder = options.scratch / options.model.replace("/", "--")
    if not (whole := folder / "model.gguf").exists():
        run(*HANDRAIL, "export", options.model, "--format", "gguf", "--dtype", "float16", "--out", folder)
    if not (file := whole if kind == "F16" else folder / f"{kind}.gguf").exists():
        run(options.llama_cpp / "llama-quantize", whole, file, kind)
    return file


def check_build(options):
    """Exit unless llama.cpp uses the widest vectors that this CPU has. A generic build is several times slower."""
    features = np._core._multiarray_umath.__cpu_features__
    wanted = next((name for name, has in (("AVX512", "AVX512F"), ("AVX2", "AVX2")) if features.get(has)), None)
    with started(options, llama_server(options, "F16", ["--log-verbosity", "4"])) as (_, log):
        if wanted and f"{wanted} = 1" not in log.read_text(errors="replace"):
            sys.exit(
                f"{options.llama_cpp} was built without {wanted}, which would be unfair. Build it on this machine."
            )


def llama_server(options, kind, settings):
    sizes = ["--parallel", SLOTS, "--ctx-size", SLOTS * SLOT_TOKENS, "--threads", options.threads, "--threads-http", 64]
    return [options.llama_cpp / "llama-server", "--model", gguf_file(options, kind), *sizes, *settings]


@contextmanager
def started(options, command):
    """Run a server on loopback, and yield its URL and its log once it answers."""
    with socket.create_server(("127.0.0.1", options.port)) as free:  # which fails if something else has the port
        port = free.getsockname()[1]
    url, log, deadline = f"http://127.0.0.1:{port}", options.scratch / "server.log", time.monotonic() + 120
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not answers(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(log.read_text(errors="replace")[-2000:])
                time.sleep(0.2)
            yield url, log
        finally:
            process.kill()


def answers(url):
    try:
        with closing(Server(Address.parse(url))) as server:
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            return not server.send(server.prepare(body), time.perf_counter() + 60).error
    except BatchError:
        return False


def trial_seconds(options, command, bodies):
    """Return how long a server takes over a few requests at once."""
    with started(options, command) as (url, _), closing(Server(Address.parse(url))) as server:
        began = time.perf_counter()
        with ThreadPoolExecutor(len(bodies)) as threads:
            replies = list(threads.map(lambda body: server.send(server.prepare(body), began + 120), bodies))
    return sys.exit(str(error)) if (error := replies[0].error) else max(each.ended for each in replies) - began


def highest_rate(options, name, command, data, extra):
    flags = ["--max-latency", options.max_latency, "--duration", options.duration, "--extra-body", json.dumps(extra)]
    with started(options, command) as (url, _):
        results = json.loads(run(*HANDRAIL, "bench", url, "--data", data, "--json", *flags).stdout)
    for each in sorted(results["runs"], key=lambda each: each["rate"]):
        tokens = each["tokens_per_second"] * each["seconds"] / max(1, each["answered"])
        p95 = each["total"]["p95"] if each["total"] else float("nan")
        notes = [*(each["problems"] or ["holds"]), *(["the client fell behind"] if each["client_fell_behind"] else ())]
        print(
            f"  {name} at {each['rate']:g}: {each['sent']} sent, {each['repeated']} repeated, {tokens:.1f} tokens, "
            f"{each['cached_share'] or 0:.0%} cached, p95 {p95:.2f} s: {'; '.join(notes)}",
            flush=True,
        )
    return results["highest_rate"]


def compare(options):
    rows, data = chats(options.words), options.scratch / "prompts.jsonl"
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows[TRIAL_REQUESTS:]))
    extra = {"temperature": 0, "max_tokens": options.tokens, "ignore_eos": True}
    trial, lines = [row | extra for row in rows[:TRIAL_REQUESTS]], []
    check_build(options)
    for bits in options.bits:
        quantize, kind = PRECISIONS[bits]
        best = min(LLAMA_SETTINGS, key=lambda each: trial_seconds(options, llama_server(options, kind, each), trial))
        print(f"{bits} bits, and llama-server with {' '.join(best)}", flush=True)
        serve = [*HANDRAIL, "serve", options.model, "--quantize", quantize, "--threads", options.threads]
        theirs = highest_rate(options, "llama-server", llama_server(options, kind, best), data, extra)
        ours = highest_rate(options, "Handrail", serve, data, extra)
        ratio = f"{ours / theirs:.2f}×" if ours and theirs else "–"
        lines.append(f"| {bits} bits | {theirs or 'None held'} | {ours or 'None held'} | {ratio} |")
    print(f"\nRequests a second with p95 within {options.max_latency:g} s, on {options.threads} cores:\n")
    print("| Weights | llama-server | Handrail | Ratio |", "|---|---|---|---|", *lines, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="The folder that has llama-server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", choices=PRECISIONS, default=[16, 4])
    parser.add_argument("--max-latency", type=float, default=2)
    parser.add_argument("--duration", type=float, default=10, help="Seconds of arrivals at each rate.")
    parser.add_argument("--words", type=int, default=30, help="Words in each passage.")
    parser.add_argument("--tokens", type=int, default=16, help="Tokens in each reply.")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--scratch", type=Path, help="Keep the GGUF files here, for the next run.")
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        options.scratch = options.scratch or Path(folder)
        options.scratch.mkdir(parents=True, exist_ok=True)
        compare(options)
    print(f"\nThis took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
