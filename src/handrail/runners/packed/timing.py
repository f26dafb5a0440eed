"""The time that a step of each size takes on this card, measured at load.

It decides which prompts get graphs, and the engine's drafts and pace of prefill follow from it.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from handrail.core.engine_request import EngineRequest
from handrail.core.runner import Work, blocks_for
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.graphs import SIZES, GraphRunner
from handrail.runners.packed.self_check import Logits
from handrail.runners.transfers import Mark

Timer = Callable[[Logits, Sequence[Work]], float]  # returns the seconds that one step of these works takes

_SLOW = 0.25  # seconds; in a step this long, what only the first run pays does not matter
# While a step takes less than this many times a step of one token, it waits mostly for Python or for the weights.
# A graph saves the first, and makes padding cheap under the second.
_FLAT = 1.5
_CHEAP = 4 / 3  # see `RunnerCapabilities.speculative_budget`


def timer_on(device: torch.device) -> Timer:
    def seconds(logits: Logits, works: Sequence[Work]) -> float:
        times: list[float] = []
        while len(times) < 3 and not (len(times) == 2 and times[-1] > _SLOW):  # the first run may compile kernels
            (began := Mark(device)).wait()
            logits(works)
            times.append(Mark(device).seconds_since(began))
        return min(times)

    return seconds


class StepTimer:
    """Times steps of random tokens, which a mixture routes to many experts. The cache must hold no sequence yet."""

    def __init__(self, eager: EagerRunner, reference: Reference, context_length: int, most: int, timer: Timer) -> None:
        """Time steps without a graph, of up to `most` tokens."""
        self._eager, self._context_length, self._timer = eager, context_length, timer
        known = [token for text in reference.texts for token in text]
        self._tokens = random.Random(0).choices(range(min(known), max(known) + 1), k=most)
        # Where a layer changes its way of multiplying, the cost jumps just above a power of two.
        sizes = sorted({1, most} | {2**power + 1 for power in range(most.bit_length()) if 2**power < most})
        seconds = [timer(eager.logits, self._works(size, 1)) for size in sizes]
        self._eager_seconds = np.interp(range(most + 1), sizes, np.maximum.accumulate(seconds))

    @property
    def longest_prefill(self) -> int:
        """Return the most tokens for which a graph is faster than a step without one."""
        seconds = self._eager_seconds
        return max((size for size in SIZES if size < len(seconds) and seconds[size] <= _FLAT * seconds[1]), default=0)

    def step_seconds(self, graphs: GraphRunner | None) -> tuple[float, ...]:
        """Return the seconds of a step of 0, 1, 2... tokens, in the smallest graph that holds it if there is one."""
        seconds = self._eager_seconds.copy()
        if graphs:
            for size, graph in {graph.size: graph for graph in reversed(graphs.captured)}.items():  # the largest first
                works = self._works(min(size, len(self._tokens)), len(graphs.output))
                seconds[: size + 1] = self._timer(partial(graphs.logits, graph=graph), works)
        return tuple(np.maximum.accumulate(seconds).tolist())

    def _works(self, size: int, count: int) -> list[Work]:
        """Return about `count` prompts that have `size` tokens in all."""
        cache, length = self._eager.cache, min(-(-size // count), self._context_length)
        works, used = list[Work](), 0
        for first in range(0, size, length):
            text = self._tokens[first : min(size, first + length)]
            places = range(used, used := used + blocks_for(len(text)))
            blocks = [place % cache.spare_block for place in places]
            windows = [place % (cache.spare_window_block or 1) for place in places]
            request = EngineRequest.from_token_ids(text)
            works.append(Work(len(works), request, text, 0, len(text), blocks, window_table=windows))
        return works


def cheap_rows(seconds: Sequence[float], most: int) -> int:
    """Return how many tokens, up to `most`, cost little more than one. At least 2, as large steps may still draft."""
    return max(2, sum(each <= _CHEAP * seconds[1] for each in seconds[1 : most + 1]))
