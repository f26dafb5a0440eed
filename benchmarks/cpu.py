"""Handrail against its peers on a CPU: the same weights, threads and token ids, taking turns in one run.

pip install -r benchmarks/requirements.txt
python -m benchmarks.cpu --chart speed.svg
python -m benchmarks.cpu --quick
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from handrail.bench import local as bench
from handrail.core.resources import available_cores
from handrail.opening.checkpoint import open_checkpoint
from handrail.runners.fused.machine import Target

MODELS = [
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
REFERENCE = "transformers float32"  # the system that KL divergences are measured from
WORK = {"decode": bench.DECODE, "long": bench.LONG, "batch": bench.DECODE_16, "prompt": bench.PROMPT}
# name: (module, class, precision, the llama.cpp format that it is compared with)
SYSTEMS = {
    REFERENCE: ("hf", "Transformers", None, "F16"),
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
    """Return the mean KL divergence of the logits `other` from `exact`, in nats."""
    exact, other = (logits - np.logaddexp.reduce(np.float64(logits), -1, keepdims=True) for logits in (exact, other))
    return float((np.exp(exact) * (exact - other)).sum(-1).mean())


def race(systems, speeds, rounds, vocab_size, threads):
    """Time the systems in turns, and return the memory bandwidth in each round.

    Each round's tokens a second are appended to `speeds[workload][system]`.
    """
    bandwidths = []
    for system in systems.values():
        system.time(bench.DECODE.prompts(vocab_size, -1), 2)
    for turn in range(rounds):
        bandwidths.append(bench.host_bandwidth(threads))
        for key in speeds:
            prompts = WORK[key].prompts(vocab_size, turn)
            for name in list(systems)[:: -1 if turn % 2 else 1]:
                if key != "long" or SYSTEMS[name][3] == "F16":  # reading 2,000 tokens takes most of a run
                    time.sleep(0.1)  # lets the last system's threads stop spinning
                    speed = systems[name].time(prompts, WORK[key].new_tokens)
                    speeds[key].setdefault(name, []).append(WORK[key].tokens_a_second(speed))
        print(f"round {turn + 1} of {rounds}", file=sys.stderr)
    return bandwidths


def cell(by_system, name):
    """Format a system's median speed, with the median of each round's ratio to llama.cpp at the same precision."""
    if name not in by_system:
        return ""
    peer = f"llama.cpp {SYSTEMS[name][3]}"
    speed = f"{statistics.median(by_system[name]):.1f}"
    if name == peer or peer not in by_system:
        return speed
    return f"{speed} ({statistics.median(a / b for a, b in zip(by_system[name], by_system[peer], strict=True)):.2f}×)"


def compare(model, args, scratch):
    """Print a model's table, and return the speeds. One precision is loaded at a time, to spare memory."""
    checkpoint = open_checkpoint(model, {}).download()
    scratch = scratch / checkpoint.name.replace("/", "--")
    scratch.mkdir(parents=True, exist_ok=True)
    ids = checkpoint.tokenizer.encode(Path(__file__).with_name("prose.txt").read_text())[:512]
    speeds, kl, notes, exact = {key: {} for key in args.work}, {}, [], None
    # ONNX GenAI's converter is given only dense models.
    wanted = [name for name in args.systems if not (checkpoint.model_config.mixtures and name.startswith("ONNX"))]
    for precision in dict.fromkeys(system[3] for system in SYSTEMS.values()):
        names = [name for name in SYSTEMS if name in wanted and SYSTEMS[name][3] == precision]
        if not names:
            continue
        systems = {name: load(name, checkpoint.folder, args.threads, scratch) for name in names}
        bandwidths = race(systems, speeds, args.rounds, checkpoint.vocab_size, args.threads) if args.work else []
        if REFERENCE in systems:
            exact = systems[REFERENCE].logits(ids)
        if exact is not None:
            kl |= {name: f"{divergence(exact, system.logits(ids)):.5f}" for name, system in systems.items()}
        for name in names:
            if name.startswith("Handrail") and "decode" in speeds:
                notes.append(bandwidth_note(name, systems[name], speeds["decode"][name], bandwidths))
            systems.pop(name).close()

    print(f"\n{checkpoint.name}, on {args.threads} threads of {Target.host().cpu}\n")
    print("| System |", *(f"{WORK[key].title} |" for key in args.work), "KL |")
    print("|---" * (len(args.work) + 2) + "|")
    for name in wanted:
        print(f"| {name} |", *(f"{cell(speeds[key], name)} |" for key in args.work), f"{kl.get(name, '')} |")
    print("", *notes, sep="\n", flush=True)
    print(json.dumps(speeds), file=sys.stderr)
    return speeds


def bandwidth_note(name, system, decoded, bandwidths):
    read = system.service.engine.capabilities.step_bytes
    share = statistics.median(speed * read / limit for speed, limit in zip(decoded, bandwidths, strict=True))
    limit = statistics.median(bandwidths) / 1e9
    return f"{name} reads {read / 1e6:.0f} MB for a token, at {share:.0%} of the memory's {limit:.1f} GB/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only the first model, against llama.cpp, on short work")
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--work", nargs="*", choices=WORK, default=list(WORK), help="with none, only KL is measured")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--scratch", type=Path, help="keeps the peers' converted models between runs")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw, of the first model")
    if parser.parse_args().quick:
        systems = [name for name in SYSTEMS if name.startswith(("Handrail", "llama.cpp"))]
        parser.set_defaults(model=MODELS[:1], systems=systems, work=["decode", "batch", "prompt"], rounds=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        speeds, *_ = [compare(model, args, args.scratch or Path(temporary)) for model in args.model]
    if args.chart:
        from benchmarks.chart import draw

        draw(
            {WORK[key].title: {n: statistics.median(s) for n, s in speeds[key].items()} for key in args.work},
            args.chart,
        )


if __name__ == "__main__":
    main()
