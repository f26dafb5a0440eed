"""The parts of benchmarks/gpu.py. Each loads one model and times some of `handrail bench`'s workloads on it."""

import logging
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import gpu_models as models
from benchmarks import gpu_systems as systems
from handrail.bench.workloads import (
    DECODE,
    DECODE_4,
    DECODE_32,
    DECODE_128,
    GPU_WORKLOADS,
    SPECULATION_WORKLOADS,
    Figure,
    Workload,
    run_workload,
    speculation_figures,
)
from handrail.checkpoint.versions import IS_5
from handrail.core.faults import describe, free_memory
from handrail.service.bug_report import machine_lines

_ROUNDS = 3
_TRANSFORMERS_5 = "transformers 5"
_NAMED_ADAPTERS = 8
_BATCHES = (DECODE_32, DECODE_128)
_EVERY = (DECODE_4, *GPU_WORKLOADS, *SPECULATION_WORKLOADS)


class Part(NamedTuple):
    title: str
    workloads: tuple[Workload, ...]
    form: Callable[[Any], Any] = lambda model: model
    shape: models.Shape = models.LLAMA
    named_adapters: int = 0
    on_transformers: bool = False
    needs: str | None = None  # a package that may be missing


DECIDING_PARTS = {
    "16-bit": Part("16 bits", (DECODE, *_BATCHES)),
    "int8": Part("int8", (DECODE,), models.in_int8),
    "int4": Part("int4", (DECODE,), models.in_int4, needs="bitsandbytes"),
    "lora": Part("16 bits with a LoRA of rank 16", (DECODE,), models.with_lora, needs="peft"),
    "transformers": Part("continuous batching in 16 bits", _BATCHES, on_transformers=True, needs=_TRANSFORMERS_5),
}
PARTS = DECIDING_PARTS | {
    "16-bit-more": Part("16 bits", tuple(each for each in _EVERY if each not in _BATCHES)),
    "int8-more": Part("int8", _EVERY, models.in_int8),
    "int4-more": Part("int4", _EVERY, models.in_int4, needs="bitsandbytes"),
    "adapters": Part(
        f"16 bits with {_NAMED_ADAPTERS} named adapters of rank 16",
        (DECODE, DECODE_32),
        named_adapters=_NAMED_ADAPTERS,
        needs="peft",
    ),
    "mixture": Part("a mixture of experts in 16 bits", (DECODE, *_EVERY), shape=models.MIXTURE),
}


class Card(NamedTuple):
    device: torch.device
    bandwidth: float  # bytes a second
    free_bytes: int

    def layers_of(self, shape: models.Shape, options: Namespace) -> int:
        return min(shape.layers, options.layers or shape.layers_that_fit(self.free_bytes))


def write(line: object, output: Path | None) -> None:
    """Print a line and add it to the file at once, so that it is kept if the run is stopped."""
    print(line, flush=True)
    if output:
        with output.open("a") as file:
            print(line, file=file)


def survey(options: Namespace) -> Card:
    """Describe the machine, and measure the card before any model is on it."""
    on_cuda = torch.cuda.is_available()
    for line in machine_lines([0] if on_cuda else []):
        write(line, options.output)
    device = torch.device("cuda", 0) if on_cuda else torch.device("cpu")
    read = _bandwidth(device, 1 << (22 if options.tiny else 30))
    write(Figure("bandwidth", "Memory bandwidth", read / 1e9, "GB/s"), options.output)
    free_memory()
    return Card(device, read, torch.cuda.mem_get_info()[0] if on_cuda else 0)


def run_part(name: str, card: Card, options: Namespace) -> dict[str, Figure]:
    """Write each of a part's figures as it is measured, and return them by name. A failure becomes a figure too."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("handrail").setLevel(logging.INFO)
    part, figures, say = PARTS[name], {}, partial(write, output=options.output)
    shape = part.shape.toy() if options.tiny else part.shape
    layers = card.layers_of(shape, options)
    say(f"\n{name}: {part.title}, on {layers} of the {shape.layers} layers of {shape.name}")
    if part.needs and not _is_installed(part.needs):
        say(f"Left out, as it needs {part.needs}.")
        return figures
    try:
        for figure in _figures(part, partial(shape.build, layers, card.device), card, options):
            say(figure)
            figures[figure.name] = figure
    except Exception as error:
        logging.exception("The part %s failed.", name)
        figures["part"] = Figure("part", "This part", None, "", describe(error))
        say(figures["part"])
    free_memory()
    return figures


def _figures(part: Part, build: Callable[[], Any], card: Card, options: Namespace) -> Iterator[Figure]:
    began, rounds = time.perf_counter(), 1 if options.tiny else _ROUNDS
    model = part.form(build())
    weight_bytes = models.step_bytes(model)
    free_memory()
    with ExitStack() as stack:
        if part.on_transformers:
            plain = stack.enter_context(systems.continuous_batching(model))
        else:
            adapters = []
            if part.named_adapters:  # they are separate copies of one LoRA
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                adapters = [models.adapter_for(model, folder)] * part.named_adapters
            plain, drafting = stack.enter_context(systems.handrail(model, options.compile, adapters))
        yield Figure("start_up", "Start-up", time.perf_counter() - began, "s")
        for workload in part.workloads:
            timed = _shortened(workload) if options.tiny else workload
            figure, _ = run_workload(plain, timed, rounds)
            if workload in SPECULATION_WORKLOADS:
                yield from speculation_figures(drafting, drafting.engine, timed, rounds, figure)
                continue
            yield figure
            if workload is DECODE and figure.value and part.shape is models.LLAMA:
                yield Figure("weights", "  weights that a step reads", weight_bytes / 1e9, "GB")
                share = 100 * figure.value * weight_bytes / card.bandwidth
                yield Figure("bandwidth_share", "  share of the bandwidth", share, "%")


def _is_installed(package: str) -> bool:
    return IS_5 if package == _TRANSFORMERS_5 else bool(find_spec(package))


def _shortened(workload: Workload) -> Workload:
    return replace(
        workload, prompt_tokens=max(2, workload.prompt_tokens // 16), new_tokens=1 + workload.new_tokens // 16
    )


def _bandwidth(device: torch.device, size: int) -> float:
    """Return the device's bandwidth in bytes a second: the better of reading and of copying `size` bytes."""
    source = torch.ones(size // 4, device=device)
    target, best = torch.empty_like(source), 0.0
    for action, passes in [(source.sum, 1), (partial(target.copy_, source), 2)] * 5:
        source[0].item()  # waits for the device
        began = time.perf_counter()
        for _ in range(10):
            action()
        source[0].item()
        best = max(best, 10 * passes * size / (time.perf_counter() - began))
    return best
