"""The workloads of `handrail bench` and of the comparisons in benchmarks/, and how each is timed."""

import logging
import math
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from handrail.core.errors import EngineError
from handrail.core.faults import describe
from handrail.core.sampling import SamplingParams
from handrail.engine.engine import Engine

Prompts = Sequence[Sequence[int]]

GREEDY = SamplingParams(do_sample=False, ignore_eos=True, stop=())
_WORDS = 128  # the distinct tokens of a text that does not repeat
_HEAT = 5.0  # a temperature at which the model's own preferences count for little beside a bias

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Speed:
    first_token: float  # seconds until every sequence has its first token
    decoded_a_second: float  # tokens a second over all sequences, while all of them decode


@dataclass(frozen=True, slots=True)
class Workload:
    title: str
    sequences: int
    prompt_tokens: int
    new_tokens: int
    name: str = ""  # its key in JSON
    reply: Literal["greedy", "sampled", "repeating", "varied"] = "greedy"

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Return prompts of random tokens, which no cache has seen. Speed does not depend on their meaning."""
        rng = random.Random(f"{self.title} {seed}")
        return [rng.choices(_plain_tokens(vocab_size), k=self.prompt_tokens) for _ in range(self.sequences)]

    def params(self, vocab_size: int, seed: int) -> SamplingParams:
        """Return the params that make any model, even one with random weights, write this workload's kind of reply.

        A repeating reply is one token over and over, which is the best case for drafts. A varied one draws its tokens
        with the frequencies of words in prose but in random order, so drafts are often found and seldom right.
        """
        words = _plain_tokens(vocab_size)[:_WORDS]
        sampled = {"do_sample": True, "seed": seed, "top_k": 0}
        zipf = {token: 100 - _HEAT * math.log(rank) for rank, token in enumerate(words, 1)}
        changes: dict[str, dict[str, Any]] = {
            "greedy": {},
            "sampled": sampled | {"temperature": 0.7, "top_p": 0.9},
            "repeating": {"logit_bias": {words[0]: 100.0}},
            "varied": sampled | {"temperature": _HEAT, "top_p": 1.0, "logit_bias": zipf},
        }
        return GREEDY.replace(**changes[self.reply])

    def tokens_a_second(self, timing: Speed) -> float:
        return timing.decoded_a_second if self.new_tokens > 1 else self.prompt_tokens / timing.first_token

    @property
    def cache_tokens(self) -> int:
        """The size of KV cache that it needs. In a batch, the first sequences run on while the last ones start."""
        return self.sequences * (self.prompt_tokens + self.new_tokens) * (2 if self.sequences > 1 else 1)

    def fits(self, engine: Engine, max_batch_size: int, max_input_tokens: int) -> bool:
        return (
            self.prompt_tokens + self.new_tokens <= max_input_tokens
            and self.sequences <= min(max_batch_size, engine.capabilities.max_sequences or max_batch_size)
            and self.cache_tokens <= engine.scheduler_stats.cache_tokens
        )


def _plain_tokens(vocab_size: int) -> range:
    """Return ids that lie between the control tokens at either end of most vocabularies."""
    return range(vocab_size // 10, vocab_size // 2)


DECODE = Workload("Decoding, 1 sequence", 1, 16, 33, "decode")
DECODE_4 = Workload("Decoding, 4 sequences", 4, 16, 17, "decode_4")
DECODE_16 = Workload("Decoding, 16 sequences", 16, 16, 17, "decode_16")
LONG = Workload("Decoding after 2,000 tokens", 1, 2000, 33, "long_context")
PROMPT = Workload("Reading a 256-token prompt", 1, 256, 1, "prompt")

# These would take a CPU too long.
DECODE_32 = Workload("Decoding, 32 sequences", 32, 32, 33, "decode_32")
DECODE_128 = Workload("Decoding, 128 sequences", 128, 32, 33, "decode_128")
GPU_WORKLOADS = (
    DECODE_32,
    DECODE_128,
    Workload("Reading a 4,000-token prompt", 1, 4000, 1, "prompt_4000"),
    Workload("Decoding after 4,000 tokens", 1, 4000, 33, "context_4000"),
    Workload("Sampling by top_p, 1 sequence", 1, 16, 33, "sampling", "sampled"),
    Workload("Sampling by top_p, 32 sequences", 32, 32, 33, "sampling_32", "sampled"),
)
# Each of these is timed without speculation and with it.
SPECULATION_WORKLOADS = (
    Workload("Text that repeats", 1, 16, 129, "repeating", "repeating"),
    Workload("Text that does not repeat", 1, 16, 129, "varied", "varied"),
)


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    title: str
    value: float | None  # None if the workload failed, or exceeds the model's limits
    unit: str
    error: str | None = None  # why it failed

    def __str__(self) -> str:
        missing = f"  failed: {self.error}" if self.error else "  does not fit the limits"
        return f"{self.title:34}{missing if self.value is None else f'{self.value:10,.1f} {self.unit}'}"


class System(Protocol):
    """Something that generates tokens and can be timed: a service, a bare engine or another library."""

    @property
    def vocab_size(self) -> int: ...

    def fits(self, workload: Workload) -> bool: ...

    def time(self, prompts: Prompts, new_tokens: int, params: SamplingParams) -> Speed: ...


def run_workload(system: System, workload: Workload, rounds: int) -> tuple[Figure, list[Speed]]:
    """Return the workload's median speed, and each round's timing. A failure is put in the figure, and not raised."""
    runs, failure, vocab_size = [], None, system.vocab_size
    try:
        for seed in range(rounds if system.fits(workload) else 0):
            prompts, params = workload.prompts(vocab_size, seed), workload.params(vocab_size, seed)
            runs.append(system.time(prompts, workload.new_tokens, params))
    except Exception as error:
        logger.debug("%s failed.", workload.title, exc_info=True)
        runs, failure = [], describe(error)
    speed = statistics.median(map(workload.tokens_a_second, runs)) if runs else None
    return Figure(workload.name, workload.title, speed, "tokens/s", failure), runs


def speculation_figures(
    system: System, engine: Engine, workload: Workload, rounds: int, plain: Figure
) -> Iterator[Figure]:
    """Time a workload on a system whose engine speculates, and compare it with the figure of a `plain` one."""
    before = engine.status().stats
    drafted, _ = run_workload(system, workload, rounds)
    yield plain
    yield Figure(f"{workload.name}_drafted", "  with speculation", drafted.value, drafted.unit, drafted.error)
    if plain.value and drafted.value:
        after = engine.status().stats
        accepted = (after.accepted_tokens - before.accepted_tokens) / max(
            1, after.drafted_tokens - before.drafted_tokens
        )
        yield Figure(f"{workload.name}_gain", "  gain", 100 * (drafted.value / plain.value - 1), "%")
        yield Figure(f"{workload.name}_acceptance", "  drafted tokens accepted", 100 * accepted, "%")


def reply_limit(prompts: Prompts, new_tokens: int, context_length: int) -> int:
    """Return the replies' `max_new_tokens`. A sequence that starts early must still decode when the last one starts."""
    head_start = len(prompts) * len(prompts[0]) if len(prompts) > 1 else 0
    return min(new_tokens + head_start, context_length - len(prompts[0]))


def speed_of(began: float, tokens: Iterable[tuple[int, float]], sequences: int, new_tokens: int) -> Speed:
    """Return the speed of a run, from the sequence and the moment of each of its tokens, in order of time.

    Decoding is timed from when the last sequence has its first token, for `new_tokens - 1` tokens a sequence. No more
    of `tokens` is read. It must end where the first sequence ends, as the batch is smaller from then on.
    """
    started: set[int] = set()
    first, decoded = began, 0
    for index, moment in tokens:
        if len(started) < sequences:
            started.add(index)
            first = moment
        else:
            decoded += 1
        if len(started) == sequences and decoded == (new_tokens - 1) * sequences:
            return Speed(first - began, decoded / (moment - first) if decoded else 0.0)
    raise EngineError(f"{sequences} sequences did not run together. Raise max_batch_size or cache_tokens.")


def wait_until_idle(engine: Engine) -> None:
    """Wait for cancelled requests to end, as a step in flight would slow whatever is timed next."""
    while engine.healthy and (engine.scheduler_stats.running or engine.scheduler_stats.waiting):
        time.sleep(0.005)
