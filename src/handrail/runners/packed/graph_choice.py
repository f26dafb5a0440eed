"""The choice of the CUDA graphs of `packed`: the fastest that pass the self-check."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from handrail.core.faults import describe
from handrail.core.parts import Part
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.capture import GraphCapture
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.graphs import Capture, Forward, GraphRunner
from handrail.runners.packed.self_check import check, logits_of_texts, random_factors

_TRIAL_STRENGTH = 0.03  # of the random adapter that checks the graphs; a trained adapter is about as strong

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class GraphChoice:
    """Captures a runner's graphs, and records which it got. Keep it while any of them is in use: see `GraphCapture`."""

    eager: EagerRunner
    reference: Reference
    context_length: int
    largest: int  # the most tokens of a decoding step that gets a graph
    capture: Capture | None = None  # stands in for the capture of CUDA graphs on a machine without them

    def best(self, compile: bool, longest_prefill: int) -> GraphRunner | None:
        """Return the fastest graphs that pass the self-check, compiled ones first, or None if there are none."""
        home = self.eager.model.devices[0]
        if self.capture is None and home.type == "cuda":
            self.capture = GraphCapture(home)
        attempts = {}  # each attempt's name in the log, and whether it uses torch.compile
        if compile:
            attempts["CUDA graphs with torch.compile" if self.capture else "torch.compile"] = True
        if self.capture:
            attempts["CUDA graphs"] = False
        failures = []
        for name, compiled in attempts.items():
            try:
                graphs = self._checked(compiled, longest_prefill)
            except Exception as error:
                hf.require_working([home])
                logger.warning("Stepping down from %s: %s", name, describe(error))
                failures.append(f"{name}: {describe(error)}")
            else:
                logger.info("Steps of up to %d tokens use %s.", most := graphs.captured[-1].size, name)
                in_use = f"{name}, for up to {most:,} tokens"
                self.eager.model.record(Part("graphs", in_use, "; ".join(failures) or None))
                return graphs
            hf.free_device_memory()
        if failures:
            self.eager.model.record(Part("graphs", "none", "; ".join(failures)))
        return None

    def for_named_adapters(self, plain: GraphRunner) -> GraphRunner | None:
        """Capture the graphs for steps with named adapters, or return None if they fail their check.

        They are compared with plain torch, using a random adapter that did not exist when they were captured.
        """
        eager, adapters, name = self.eager, self.eager.model.adapters, "graphs for named adapters"
        try:
            capture = self.capture or _warmed
            graphs = GraphRunner(eager, self.context_length, self.largest, capture, named=True, output=plain.output)
            trial = {name: random_factors(adapters.layers[name], 2, _TRIAL_STRENGTH) for name in adapters.served}
            with hf.swapped([(vars(adapters), "own", adapters.tabled(trial))]):
                with hf.swapped([(vars(adapters), "kernel", None)]):
                    expected = logits_of_texts(self.reference, eager.logits)
                self._check(graphs, replace(self.reference, logits=expected))
        except Exception as error:
            hf.require_working(eager.model.devices)
            logger.warning("Stepping down from CUDA graphs for named adapters: %s", describe(error))
            self.eager.model.record(Part(name, "none", describe(error)))
            return None
        self.eager.model.record(Part(name, f"CUDA graphs, for up to {graphs.captured[-1].size:,} tokens"))
        return graphs

    def _checked(self, compiled: bool, longest_prefill: int) -> GraphRunner:
        capture = self.capture or _warmed
        # Each shape may need a compilation of its own, more of them than torch allows one function by default.
        with torch._dynamo.config.patch(cache_size_limit=128) if compiled else nullcontext():
            graphs = GraphRunner(
                self.eager, self.context_length, self.largest, capture, compiled, longest_prefill=longest_prefill
            )
        self._check(graphs, self.reference)
        return graphs

    def _check(self, graphs: GraphRunner, reference: Reference) -> None:
        for graph in graphs.captured:  # each on other inputs than it was captured with
            most = min(graph.size, len(reference.texts) * (self.eager.builder.longest_steps or graph.size))
            check(reference, partial(graphs.logits, graph=graph), most)


def _warmed(step: Forward) -> Forward:
    """Run the step once, so that it is compiled, and return it. This stands in for a graph's capture on a CPU."""
    step()
    return step
