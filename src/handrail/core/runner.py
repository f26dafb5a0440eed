"""The boundary between the engine, which holds no tensors, and the runners, which do no scheduling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from handrail.core.engine_request import EngineRequest
from handrail.core.output import Label, Token

BLOCK_SIZE = 16


@dataclass(frozen=True, slots=True)
class Work:
    """One sequence's part of a step: a prefill chunk, a decode, or a decode and a draft to verify.

    The runner feeds `token_ids[start:stop]` and then `draft`, at positions from `start`. Keys and values of position
    p live in slot `p % BLOCK_SIZE` of block `block_table[p // BLOCK_SIZE]`, and those before `start` are there already.

    Where the runner has window blocks, its sliding layers find theirs in `window_table` in the same way. An entry that
    lies wholly behind the window is a valid block, but holds another sequence's keys and values.

    Where it has recurrent layers, they begin from the state in slot `state_source`, or from zeros if that is None. For
    each (length, slot) of `state_targets`, they store the state after the sequence's first `length` tokens, a draft's
    included. Lengths rise, and the last is the end of the work. No target is a source in the same step, so a failed
    step or a rejected draft spoils nothing, and works may share a source. The one exception is for a runner that
    `overwrites_states`: a decode's only target may be its own source.

    The request says which adapter applies, and which tokens are images. A work may start anywhere in an image span, but
    never stops inside one that is bidirectional.
    """

    sequence: int
    request: EngineRequest
    token_ids: Sequence[int]  # the prompt and the reply so far; valid only during the step
    start: int
    stop: int
    block_table: Sequence[int]
    draft: tuple[int, ...] = ()
    copy: tuple[int, int] | None = None  # before the step, copy this block (source, target)
    score: bool = False  # report the logprob of the prompt token after each one fed
    window_table: Sequence[int] = ()
    window_copy: tuple[int, int] | None = None
    state_source: int | None = None
    state_targets: tuple[tuple[int, int], ...] = ()

    @property
    def tokens(self) -> list[int]:
        return [*self.token_ids[self.start : self.stop], *self.draft]

    @property
    def size(self) -> int:
        return self.stop - self.start + len(self.draft)

    @property
    def samples(self) -> bool:
        """Whether the step reaches the end of the sequence, and so yields a token."""
        return self.stop == len(self.token_ids)

    @property
    def logit_rows(self) -> int:
        """How many of the last positions fed need logits."""
        if self.score:
            return self.size
        return 1 + len(self.draft) if self.samples else 0


@dataclass(frozen=True, slots=True)
class RunnerOutput:
    """`tokens` is the part of the draft that the sampler also picked, then one more; empty in mid-prefill."""

    tokens: tuple[Token, ...] = ()
    prompt_logprobs: tuple[Token, ...] = ()  # with `score`: the prompt token after each one fed
    error: Exception | None = None  # this work alone failed
    labels: tuple[Label, ...] = ()  # for the task "classify", in place of a token


@dataclass(frozen=True, slots=True)
class RunnerCapabilities:
    """What a runner can do. The engine asks for nothing else."""

    name: str
    num_blocks: int
    max_batched_tokens: int  # most tokens in one step
    step_sequences: int | None = None  # most sequences in one step
    max_sequences: int | None = None  # most sequences that have started and not ended
    chunked_prefill: bool = True  # if not, a prefill comes whole, whatever `max_batched_tokens` says
    paged: bool = True  # its KV cache is in the engine's blocks, so prefixes can be shared and drafts undone
    speculative_budget: int = 8  # a step of up to this many tokens costs little more than a step of one
    step_bytes: int | None = None  # of weights that a step reads, where the runner knows
    cache_reserved: bool = False  # the KV cache's memory is taken at load, so keeping old prefixes in it is free
    # Sliding layers may keep their keys and values in blocks of their own, which are freed as the window passes.
    num_window_blocks: int = 0
    sliding_window: int = 0  # the widest of those layers': how many positions a token sees, its own included
    num_states: int = 0  # slots that each hold the state of all recurrent layers, at one position of one sequence
    overwrites_states: bool = False  # it prefers that, and no step of it fails once a state is written
    # With LongRoPE, a sequence that has more tokens than this has other keys, at every position. No draft may cross it.
    rope_switch: int | None = None


class Runner(Protocol):
    """Called from the engine's thread alone, but for `load_adapter`."""

    @property
    def capabilities(self) -> RunnerCapabilities: ...

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        """One output for each work. If it raises, it has advanced no constraint: each work is then retried alone."""

    def load_adapter(self, adapter: Any) -> object:
        """Its own copy of a plain `checkpoint.adapter.Adapter`, for `LoadedAdapter.weights`. Steps go on meanwhile."""

    def release(self, sequence: int) -> None:
        """The sequence ended or was preempted. If it comes back, it starts afresh."""

    def close(self) -> None:
        """Free the weights, the KV cache and any threads."""


@dataclass(frozen=True, slots=True)
class DraftModel:
    """A second runner, whose tokens the target only has to check."""

    runner: Runner
    shares_cache: bool  # it is a lighter copy of the target, and reads and writes the target's cache
    vocab_size: int
    target_vocab_size: int
    context_length: int
