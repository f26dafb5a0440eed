"""The work that is timed, and how a service is timed on it."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from handrail.core.errors import EngineError
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.service import Service


@dataclass(frozen=True, slots=True)
class Workload:
    title: str
    sequences: int
    prompt_tokens: int
    new_tokens: int

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Random tokens: speed does not depend on meaning, and no cache has seen them."""
        rng = random.Random(f"{self.title} {seed}")
        return [
            rng.choices(range(vocab_size // 10, vocab_size // 2), k=self.prompt_tokens) for _ in range(self.sequences)
        ]

    def tokens_a_second(self, timing: "Speed") -> float:
        return timing.decoded_a_second if self.new_tokens > 1 else self.prompt_tokens / timing.first_token


@dataclass(frozen=True, slots=True)
class Speed:
    first_token: float  # seconds until every sequence has one
    decoded_a_second: float  # over all sequences, while all of them decode


DECODE = Workload("Decoding, 1 sequence", 1, 16, 33)
DECODE_4 = Workload("Decoding, 4 sequences", 4, 16, 17)
DECODE_16 = Workload("Decoding, 16 sequences", 16, 16, 17)
LONG = Workload("Decoding after 2,000 tokens", 1, 2000, 33)
PROMPT = Workload("Reading a 256-token prompt", 1, 256, 1)

# Settings under which a timing shows the kernels, not luck with drafts or the cache.
UNAIDED = {"speculation": False, "prefix_cache": False}


def time_service(service: Service, prompts: Sequence[Sequence[int]], new_tokens: int) -> Speed:
    """Greedy, through the whole service: scheduling, sampling and text decoding are included."""
    # A sequence that starts early must still be decoding when the last one starts.
    most = new_tokens if len(prompts) == 1 else new_tokens + len(prompts) * len(prompts[0])
    parameters = SamplingParams(max_new_tokens=most, do_sample=False, ignore_eos=True, stop=())
    prepared = service.prepare([Request(TokenIds(tuple(ids)), parameters, stream=True) for ids in prompts])
    wanted = (new_tokens - 1) * len(prompts)
    started: set[int] = set()
    began = first = time.perf_counter()
    decoded = 0
    for event in (events := service.outputs(prepared)):
        if len(started) < len(prompts):
            started.add(event.index)
            first = time.perf_counter()
        else:
            decoded += 1
        if len(started) == len(prompts) and decoded == wanted:
            speed = Speed(first - began, decoded / (time.perf_counter() - first) if decoded else 0.0)
            events.close()
            while service.engine.scheduler_stats.running:  # a step in flight would slow whatever is timed next
                time.sleep(0.005)
            return speed
        if event.finished:
            break
    events.close()
    raise EngineError(f"{len(prompts)} sequences did not run together. Raise max_batch_size or cache_tokens.")
