"""Handrail's speed on a GPU, against its targets, on random weights in the shapes of Llama-3.1-8B and Qwen3-30B-A3B.

usage: python benchmarks/gpu.py [PART ...] [--output FILE] [--layers N] [--compile] [--tiny]

It needs no network. Each part loads one model, and each figure is written as soon as it is known. The parts that decide
the targets come first, and `targets` names them all. A card that has no room for all of a model's layers gets fewer.
A part whose package is missing is left out. After a failure the run goes on, and its exit status is 1.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs as a script, and not only with -m

from benchmarks.gpu_models import LLAMA
from benchmarks.gpu_parts import DECIDING_PARTS, PARTS, run_part, survey, write
from handrail.bench.workloads import Figure
from handrail.core.faults import describe

Results = Mapping[str, Mapping[str, Figure]]  # by part, and then by the figure's name


class Target(NamedTuple):
    title: str
    least: float
    figure: str
    part: str
    against: str | None = None  # the part whose figure divides this part's; without one, the figure is a percentage

    @property
    def parts(self) -> list[str]:
        return [self.part, self.against] if self.against else [self.part]

    def verdict(self, results: Results) -> str:
        values = [getattr(results.get(part, {}).get(self.figure), "value", None) for part in self.parts]
        if lacking := [part for part, value in zip(self.parts, values, strict=True) if not value]:
            return f"NOT MEASURED  {self.title}: no figure from {' or '.join(lacking)}"
        ratio = values[0] / (values[1] if self.against else 100)
        return f"{'MET' if ratio >= self.least else 'MISSED':14}{self.title}: {ratio:.3f}, for at least {self.least}"


TARGETS = (
    Target("One sequence in 16 bits, share of the bandwidth", 0.8, "bandwidth_share", "16-bit"),
    Target("One sequence in int8, against 16 bits", 1.5, "decode", "int8", "16-bit"),
    Target("One sequence in int4, against 16 bits", 1.9, "decode", "int4", "16-bit"),
    Target("One sequence with a LoRA, against none", 0.85, "decode", "lora", "16-bit"),
    Target("32 sequences, against transformers", 2.0, "decode_32", "16-bit", "transformers"),
    Target("128 sequences, against transformers", 2.0, "decode_128", "16-bit", "transformers"),
)


def new_worker() -> Executor:
    """Start the process that uses the card. A fault in a kernel spoils CUDA for its whole process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run(names: Sequence[str], options: argparse.Namespace) -> Results:
    """Run the parts, with a new worker after each failure. Write each target's verdict once its parts have run."""
    results, worker = {}, new_worker()
    try:
        card = worker.submit(survey, options).result()
        whole = not options.tiny and card.layers_of(LLAMA, options) == LLAMA.layers
        caveat = "" if whole else f" (not on the whole of {LLAMA.name}, for which the target is set)"
        for name in names:
            try:
                results[name] = worker.submit(run_part, name, card, options).result()
            except Exception as error:  # the worker died, as it does if the host's memory runs out
                results[name] = {"part": Figure("part", f"The part {name}", None, "", describe(error))}
                write(results[name]["part"], options.output)
            if any(figure.error for figure in results[name].values()):
                worker.shutdown()
                worker = new_worker()
            for target in TARGETS:
                if name in target.parts and all(part in results for part in target.parts):
                    write(target.verdict(results) + caveat, options.output)
    finally:
        worker.shutdown()
    if results.keys() & DECIDING_PARTS.keys():
        write("\n".join(["", f"Targets{caveat}:", *(each.verdict(results) for each in TARGETS)]), options.output)
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"targets, {', '.join(PARTS)}; by default all")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also add each line to this file")
    parser.add_argument("--layers", type=int, metavar="N", help="use this many layers, not as many as fit")
    parser.add_argument("--compile", action="store_true", help="turn the setting compile on")
    parser.add_argument("--tiny", action="store_true", help="try the code on toy models, on a CPU if need be")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - {"targets", *PARTS}:
        parser.error(f"there is no part {min(unknown)}; choose from targets, {', '.join(PARTS)}")
    if options.layers is not None and options.layers < 1:
        parser.error("--layers must be at least 1")
    if not torch.cuda.is_available() and not options.tiny:
        parser.error("there is no CUDA device; --tiny runs on a CPU")
    try:
        write(" ".join(["benchmarks/gpu.py", *options.parts, *["--compile"] * options.compile]), options.output)
    except OSError as error:
        parser.error(f"--output cannot be written: {error}")
    chosen = {*(options.parts or PARTS), *(DECIDING_PARTS if "targets" in options.parts else ())}
    began, results = time.perf_counter(), run([name for name in PARTS if name in chosen], options)
    write(f"\nThe benchmark took {time.perf_counter() - began:.0f} s.", options.output)
    return int(any(figure.error for figures in results.values() for figure in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
