"""Handrail against its peers on a CPU: the same weights, threads and token ids, taking turns in one run.

pip install -r benchmarks/requirements.txt
python -m benchmarks.cpu --chart speed.svg
python -m benchmarks.cpu --quick --ik PATH/llama-batched-bench
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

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
WORK = {"decode": bench.DECODE, "batch": bench.DECODE_16, "prompt": bench.PROMPT}
WORK["long"] = bench.Workload("Decoding after 3,900 tokens", 1, 3900, 33)
LONG_PROMPT = "Reading 3,900 tokens"  # this comes from the same runs as "long"
KL_TOKENS = 512  # the last positions of the text, over which KL is averaged
# name: (module, class, precision, the llama.cpp format that it is compared with)
SYSTEMS = {
    REFERENCE: ("hf", "Transformers", None, "F16"),
    "llama.cpp F16": ("llama_cpp", "LlamaCpp", "F16", "F16"),
    "ik_llama.cpp F16": ("ik_llama_cpp", "IkLlamaCpp", "F16", "F16"),
    "ik_llama.cpp BF16": ("ik_llama_cpp", "IkLlamaCpp", "BF16", "F16"),  # it rounds the activations too
    "Handrail": ("ours", "Handrail", "none", "F16"),
    "ONNX GenAI int8": ("onnx_genai", "OnnxGenAI", "int8", "Q8_0"),
    "llama.cpp Q8_0": ("llama_cpp", "LlamaCpp", "Q8_0", "Q8_0"),
    "ik_llama.cpp Q8_0": ("ik_llama_cpp", "IkLlamaCpp", "Q8_0", "Q8_0"),
    "Handrail int8": ("ours", "Handrail", "int8", "Q8_0"),
    "ONNX GenAI int4": ("onnx_genai", "OnnxGenAI", "int4", "Q4_0"),
    "llama.cpp Q4_0": ("llama_cpp", "LlamaCpp", "Q4_0", "Q4_0"),
    "ik_llama.cpp Q4_0": ("ik_llama_cpp", "IkLlamaCpp", "Q4_0", "Q4_0"),
    "Handrail int4": ("ours", "Handrail", "int4", "Q4_0"),
}


def load(name, folder, scratch, args):
    module, kind, precision, _ = SYSTEMS[name]
    extras = {"hf": (), "ours": (precision,), "ik_llama_cpp": (precision, scratch, args.ik)}
    extra = extras.get(module, (precision, scratch))
    return getattr(import_module(f"benchmarks.peers.{module}"), kind)(folder, args.threads, *extra)


def sample_text():
    """Return a page of prose, followed by as much of Python's reference manual as any test of KL needs."""
    return Path(__file__).with_name("prose.txt").read_text() + topics["types"]


def divergence(exact, other):
    """Return the mean KL divergence of the logits `other` from `exact`, in nats."""
    exact, other = (logits - np.logaddexp.reduce(np.float64(logits), -1, keepdims=True) for logits in (exact, other))
    return float((np.exp(exact) * (exact - other)).sum(-1).mean())


def race(systems, speeds, vocab_size, args):
    """Time the systems in turns, and return the memory bandwidth in each round.

    Each round's tokens a second are appended to `speeds[workload's title][system]`.
    """
    bandwidths = []
    for system in systems.values():
        system.time(bench.DECODE.prompts(vocab_size, -1), 2)
    for turn in range(args.rounds):
        bandwidths.append(bench.host_bandwidth(args.threads))
        for key in args.work:
            work = WORK[key]
            for name in list(systems)[:: -1 if turn % 2 else 1]:
                # Reading 3,900 tokens takes most of a run, so it is timed twice, and only in 4 bits.
                if key == "long" and (turn > 1 or SYSTEMS[name][3] != "Q4_0"):
                    continue
                time.sleep(0.1)  # lets the last system's threads stop spinning
                speed = systems[name].time(work.prompts(vocab_size, turn), work.new_tokens)
                speeds[work.title][name].append(work.tokens_a_second(speed))
                if key == "long":
                    speeds[LONG_PROMPT][name].append(work.prompt_tokens / speed.first_token)
        print(f"round {turn + 1} of {args.rounds}", file=sys.stderr)
    return bandwidths


def cell(by_system, name):
    """Format a system's median speed. Ours gets the median of each round's ratio to the best peer of its precision."""
    if name not in by_system:
        return ""
    peers = [each for each in by_system if SYSTEMS[each][3] == SYSTEMS[name][3] and SYSTEMS[each][0] != "ours"]
    speed = f"{statistics.median(by_system[name]):.1f}"
    if name in peers or not peers:
        return speed
    best = max((by_system[peer] for peer in peers), key=statistics.median)
    return f"{speed} ({statistics.median(a / b for a, b in zip(by_system[name], best, strict=True)):.2f}×)"


def compare(model, args, scratch):
    """Print a model's table, and return the speeds. One precision is loaded at a time, to spare memory."""
    checkpoint = open_checkpoint(model, {}).download()
    scratch = scratch / checkpoint.name.replace("/", "--")
    scratch.mkdir(parents=True, exist_ok=True)
    ids = checkpoint.tokenizer.encode(sample_text())[: args.kl_after]
    speeds, kl, notes, exact = defaultdict(lambda: defaultdict(list)), {}, [], None
    # ONNX GenAI's converter is given only dense models.
    wanted = [name for name in args.systems if not (checkpoint.model_config.mixtures and name.startswith("ONNX"))]
    wanted = [name for name in wanted if args.ik or not name.startswith("ik_")]
    for precision in dict.fromkeys(system[3] for system in SYSTEMS.values()):
        names = [name for name in SYSTEMS if name in wanted and SYSTEMS[name][3] == precision]
        if not names:
            continue
        systems = {name: load(name, checkpoint.folder, scratch, args) for name in names}
        bandwidths = race(systems, speeds, checkpoint.vocab_size, args) if args.work else []
        if REFERENCE in systems:
            exact = systems[REFERENCE].logits(ids)[-KL_TOKENS:].copy()
        for name in names:
            if exact is not None and hasattr(systems[name], "logits"):
                kl[name] = f"{divergence(exact, systems[name].logits(ids)[-KL_TOKENS:]):.5f}"
            if name.startswith("Handrail") and "decode" in args.work:
                notes.append(bandwidth_note(name, systems[name], speeds[bench.DECODE.title][name], bandwidths))
            systems.pop(name).close()

    print(f"\n{checkpoint.name}, on {args.threads} threads of {Target.host().cpu}\n")
    print("| System |", *(f"{title} |" for title in speeds), "KL |")
    print("|---" * (len(speeds) + 2) + "|")
    for name in wanted:
        print(f"| {name} |", *(f"{cell(by_system, name)} |" for by_system in speeds.values()), f"{kl.get(name, '')} |")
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
    parser.add_argument(
        "--quick", action="store_true", help="only the first model, against the llama.cpps, on short work"
    )
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--work", nargs="*", choices=WORK, default=list(WORK), help="with none, only KL is measured")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-batched-bench; without it, that peer is left out")
    parser.add_argument("--kl-after", type=int, default=KL_TOKENS, help="the length of the text for KL, up to 4096")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--scratch", type=Path, help="keeps the peers' converted models between runs")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw, of the first model")
    if parser.parse_args().quick:
        systems = [name for name in SYSTEMS if name.startswith(("Handrail", "llama.cpp", "ik_"))]
        parser.set_defaults(model=MODELS[:1], systems=systems, work=["decode", "batch", "prompt"], rounds=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        speeds, *_ = [compare(model, args, args.scratch or Path(temporary)) for model in args.model]
    if args.chart:
        from benchmarks.chart import draw

        draw({title: {n: statistics.median(s) for n, s in own.items()} for title, own in speeds.items()}, args.chart)


if __name__ == "__main__":
    main()
