"""Handrail against its peers on a CPU: the same weights, threads and token ids, taking turns in one run.

pip install -r benchmarks/requirements.txt
python -m benchmarks.cpu --chart docs/speed.svg
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.chart import draw
from handrail import bench
from handrail.core.resources import available_cores
from handrail.loading.checkpoint import open_checkpoint

WORK = {"decode": bench.DECODE, "long": bench.LONG, "batch": bench.DECODE_16, "prompt": bench.PROMPT}
# name: (module, class, precision, the llama.cpp format that it is compared with)
SYSTEMS = {
    "transformers float32": ("hf", "Transformers", None, "F16"),
    "llama.cpp F16": ("llama_cpp", "LlamaCpp", "F16", "F16"),
    "Handrail": ("ours", "Handrail", "none", "F16"),
    "ONNX GenAI int8": ("onnx_genai", "OnnxGenAI", "int8", "Q8_0"),
    "llama.cpp Q8_0": ("llama_cpp", "LlamaCpp", "Q8_0", "Q8_0"),
    "Handrail int8": ("ours", "Handrail", "int8", "Q8_0"),
    "ONNX GenAI int4": ("onnx_genai", "OnnxGenAI", "int4", "Q4_0"),
    "llama.cpp Q4_0": ("llama_cpp", "LlamaCpp", "Q4_0", "Q4_0"),
    "Handrail int4": ("ours", "Handrail", "int4", "Q4_0"),
}


def load(name, folder, threads, scratch):
    module, kind, precision, _ = SYSTEMS[name]
    extra = {"hf": (), "ours": (precision,)}.get(module, (precision, scratch))
    return getattr(import_module(f"benchmarks.peers.{module}"), kind)(folder, threads, *extra)


def divergence(exact, other):
    """Mean KL divergence of `other` from `exact`, in nats."""
    exact, other = (torch.tensor(logits).double().log_softmax(-1) for logits in (exact, other))
    return float((exact.exp() * (exact - other)).sum(-1).mean())


def race(systems, work, rounds, vocab_size, threads):
    """Tokens a second by work, system and round, and the memory bandwidth in each round."""
    speeds = {key: {} for key in work}
    bandwidths = []
    for system in systems.values():
        system.time(bench.DECODE.prompts(vocab_size, -1), 2)
    for turn in range(rounds):
        bandwidths.append(bench.host_bandwidth(threads))
        for key in work:
            prompts = WORK[key].prompts(vocab_size, turn)
            for name in list(systems)[:: -1 if turn % 2 else 1]:
                if key != "long" or SYSTEMS[name][3] == "F16":  # reading 2,000 tokens takes most of a run
                    time.sleep(0.1)  # lets the last system's threads stop spinning
                    speed = systems[name].time(prompts, WORK[key].new_tokens)
                    speeds[key].setdefault(name, []).append(WORK[key].tokens_a_second(speed))
        print(f"round {turn + 1} of {rounds}", file=sys.stderr)
    return speeds, bandwidths


def cell(by_system, name):
    """The median speed, and the median of each round's ratio to llama.cpp at the same precision."""
    if name not in by_system:
        return ""
    peer = f"llama.cpp {SYSTEMS[name][3]}"
    speed = f"{statistics.median(by_system[name]):.1f}"
    if name == peer or peer not in by_system:
        return speed
    return f"{speed} ({statistics.median(a / b for a, b in zip(by_system[name], by_system[peer], strict=True)):.2f}×)"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--work", nargs="*", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--scratch", type=Path, help="keeps the peers' converted models between runs")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    args = parser.parse_args()

    checkpoint = open_checkpoint(args.model, {})
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (args.scratch or Path(temporary)) / checkpoint.name.replace("/", "--")
        scratch.mkdir(parents=True, exist_ok=True)
        systems = {name: load(name, checkpoint.folder, args.threads, scratch) for name in args.systems}
        speeds, bandwidths = race(systems, args.work, args.rounds, checkpoint.vocab_size, args.threads)
        kl = {}
        if reference := systems.get("transformers float32"):
            ids = checkpoint.tokenizer.encode(Path(__file__).with_name("prose.txt").read_text())[:512]
            exact = reference.logits(ids)
            kl = {name: f"{divergence(exact, system.logits(ids)):.5f}" for name, system in systems.items()}

    print("| System |", *(f"{WORK[key].title} |" for key in args.work), "KL |")
    print("|---" * (len(args.work) + 2) + "|")
    for name in systems:
        print(f"| {name} |", *(f"{cell(speeds[key], name)} |" for key in args.work), f"{kl.get(name, '')} |")
    print(f"\nMemory bandwidth: {statistics.median(bandwidths) / 1e9:.1f} GB/s")
    for name, decoded in speeds.get("decode", {}).items():
        if name.startswith("Handrail"):
            read = systems[name].service.engine.capabilities.step_bytes
            share = statistics.median(speed * read / limit for speed, limit in zip(decoded, bandwidths, strict=True))
            print(f"{name} reads {read / 1e6:.0f} MB for a token, at {share:.0%} of it")
    print(json.dumps(speeds), file=sys.stderr)
    if args.chart:
        draw(
            {WORK[key].title: {n: statistics.median(s) for n, s in speeds[key].items()} for key in args.work},
            args.chart,
        )


if __name__ == "__main__":
    main()
