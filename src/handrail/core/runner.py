"""The boundary between the engine, which holds no tensors, and the runners, which do no scheduling."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from handrail.core.engine_request import EngineRequest
from handrail.core.output import Label, Token
from handrail.core.parts import Part

BLOCK_SIZE = 16
# The last of a sequence's `token_ids`, while the step before is still sampling it. See `OverlappingRunner`.
PENDING = -1

# These bound a step's rows of logits, of up to 1 MB each. The scheduler keeps to them, and the plan counts them.
MAX_SCORED_ROWS = 64  # prompt tokens whose logprobs are wanted
MAX_DRAFT, MEAN_DRAFT = 15, 4  # drafted tokens of one sequence, and for each sequence of a large step on average
MAX_DRAFTED_ROWS = 512  # drafts fill a step only up to this many tokens


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def sequences_with_states(num_states: int) -> int:
    """Return how many sequences can run at once with this many slots for recurrent states.

    Each reads one state and writes another, and a quarter of the slots stay for snapshots and drafts.
    """
    return max(1, 3 * num_states // 8)


# This and `RunnerOutput` are made for every token, and a frozen class takes several times as long. Change neither.
@dataclass(slots=True)
class Work:
    """One sequence's part of a step: a prefill chunk, a decode, or a decode and a draft to verify.

    The runner feeds `token_ids[start:stop]` and then `draft`, at positions from `start`. The keys and values of
    position p live in slot `p % BLOCK_SIZE` of block `block_table[p // BLOCK_SIZE]`, and those before `start` are there
    already.

    If the runner has window blocks, its sliding-window layers look up `window_table` in the same way. An entry that
    lies wholly behind the window is a valid block, but holds another sequence's keys and values.

    If the model has recurrent layers, they begin from the state in slot `state_source`, or from zeros if that is None.
    For each (length, slot) of `state_targets`, they store the state after the sequence's first `length` tokens,
    counting the draft's. The lengths rise, and the last is the end of the work. No target is a source in the same step,
    so a failed step or a rejected draft spoils nothing, and works may share a source. The one exception is for a runner
    that `overwrites_states`: a decode's only target may be its own source.

    The request says which adapter applies, and which tokens are images. A work may start anywhere in an image span, but
    never stops inside one that is bidirectional. A step has at most one work of a request with `image_inputs`. That
    work does not count towards `max_batched_tokens`, and does not use its blocks.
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
    size: int = field(init=False)
    samples: bool = field(init=False)  # whether the step reaches the end of the sequence, and so yields a token
    logit_rows: int = field(init=False)  # how many of the last positions fed need logits

    def __post_init__(self) -> None:
        self.size, self.samples = self.stop - self.start + len(self.draft), self.stop == len(self.token_ids)
        self.logit_rows = self.size if self.score else 1 + len(self.draft) if self.samples else 0

    @property
    def tokens(self) -> list[int]:
        return [*self.token_ids[self.start : self.stop], *self.draft]


@dataclass(slots=True)
class RunnerOutput:
    """The result of one `Work`.

    `tokens` holds the accepted tokens of the draft and then one newly sampled token. It is empty for a prefill chunk
    that does not reach the end of the prompt.
    """

    tokens: tuple[Token, ...] = ()
    # With `Work.score`: the prompt token that follows each token fed, with its logprob.
    prompt_logprobs: tuple[Token, ...] = ()
    error: Exception | None = None  # set if this work failed; the step's other works are unaffected
    labels: tuple[Label, ...] = ()  # for the task "classify", in place of a token


@dataclass(frozen=True, slots=True)
class RunnerCapabilities:
    """A runner's limits and features. The engine schedules only work that stays within them."""

    name: str
    num_blocks: int
    max_batched_tokens: int  # most tokens in one step
    step_sequences: int | None = None  # most sequences in one step
    max_sequences: int | None = None  # most sequences that have started and not ended
    chunked_prefill: bool = True  # if false, a prompt is prefilled in one step, even beyond `max_batched_tokens`
    paged: bool = True  # the KV cache uses the engine's blocks, so prefixes can be shared and drafts undone
    speculative_budget: int = 8  # a step of up to this many tokens costs little more than a step of one
    # The seconds of a step of 0, 1, 2... up to `max_batched_tokens` tokens, if the runner timed them at load.
    step_seconds: Sequence[float] = ()
    overlaps: bool = False  # the runner is an `OverlappingRunner`
    step_bytes: int | None = None  # the bytes of weights that one step reads, if the runner knows
    cache_reserved: bool = False  # the KV cache's memory is taken at load, so keeping old prefixes in it is free
    # Sliding layers may keep their keys and values in blocks of their own, which are freed as the window passes.
    num_window_blocks: int = 0
    sliding_window: int = 0  # the widest window of those layers, in positions, counting the token's own
    num_states: int = 0  # slots that each hold the state of all recurrent layers, at one position of one sequence
    # A decode should update its state in place; no step fails after it has written a state.
    overwrites_states: bool = False
    # With LongRoPE, the length above which the RoPE frequencies change, and with them the keys at every position. No
    # draft may cross it.
    rope_switch: int | None = None
    causal: bool = True  # if false, a prompt's tokens see later ones, so they have no logprobs
    parts: tuple[Part, ...] = ()


class Runner(Protocol):
    """Executes the model for the engine. Only `load_adapter` is called from outside the engine's thread."""

    @property
    def capabilities(self) -> RunnerCapabilities: ...

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        """Run one step, and return one output for each work.

        If this raises, it must not have advanced any constraint, because the engine then retries each work alone.
        """

    def load_adapter(self, adapter: Any) -> object:
        """Return the runner's copy of a plain LoRA's weights, to be kept in `LoadedAdapter.weights`.

        `adapter` is a `checkpoint.adapter.Adapter`. The engine keeps running steps during this call.
        """

    def release(self, sequence: int) -> None:
        """Drop what the runner holds for a sequence that ended or was preempted. If it returns, it starts afresh."""

    def close(self) -> None:
        """Free the weights, the KV cache and any threads."""


class LaunchedStep(Protocol):
    """A step whose forward pass is queued on a device."""

    def sample(self, wanted: Sequence[bool]) -> None:
        """Queue the sampling of the works that are `wanted`, whose `token_ids` are complete by now.

        If this raises, it must not have advanced any constraint.
        """

    def wait(self) -> tuple[list[RunnerOutput], float]:
        """Wait for this step alone. Return an output for each work, and the seconds that the device took."""


class OverlappingRunner(Runner, Protocol):
    """A runner on a device that works through a queue, so that the host can prepare one step while it runs another."""

    def launch(self, works: Sequence[Work], after: LaunchedStep | None) -> LaunchedStep | None:
        """Queue a step's forward pass. Return None if these works must go through `run`.

        A work may feed the token `PENDING`. That stands for the token that the step `after` samples for the same
        sequence, which the device passes on by itself. The step `after` has no draft, and its sampling is queued.
        """


@dataclass(frozen=True, slots=True)
class DraftModel:
    """The smaller model of speculative decoding, whose runner proposes tokens for the target model to verify."""

    runner: Runner
    shares_cache: bool  # it is a lighter copy of the target, and reads and writes the target's cache
    vocab_size: int
    target_vocab_size: int
    context_length: int
