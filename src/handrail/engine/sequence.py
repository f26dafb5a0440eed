"""One request's state inside the engine."""

import time
from typing import Protocol

from handrail.core.errors import HandrailError
from handrail.core.output import FinishReason, RequestOutput, Timing, Token
from handrail.core.request import Request
from handrail.engine.blocks import Block
from handrail.engine.drafts import NgramProposer


class Sink(Protocol):
    """Receives one request's events on the engine's thread, so it must be quick and never block."""

    def token(self, token: Token, reason: FinishReason | None) -> bool:
        """`reason` is set on the last token. Return True to end the request at a stop string."""

    def end(self, ending: RequestOutput) -> None:
        """Called exactly once, whatever happens. `ending` has no tokens, as `token` has had them."""


class SequenceState:
    """Only `cancel` may be called from outside the engine's thread."""

    def __init__(self, number: int, request: Request, sink: Sink) -> None:
        self.id = number
        self.request = request
        self.sink = sink
        self.token_ids = list(request.prompt_token_ids)
        self.num_computed_tokens = 0  # positions whose keys and values are in the cache
        self.blocks: list[Block] = []
        self.source: Block | None = None  # held until the first step has copied it into the first block of our own
        self.cached_tokens = 0
        self.prompt_logprobs: list[float] = []
        self.proposer: NgramProposer | None = None
        self.last_step = -1
        self.cancelled = False
        self.submitted = time.perf_counter()
        self.started: float | None = None
        self.first_token: float | None = None

    def cancel(self) -> None:
        self.cancelled = True

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.generated > 0

    @property
    def scoring(self) -> bool:
        """Whether the prompt's logprobs are still owed, which a cached prefix would skip."""
        return self.request.params.prompt_logprobs and not self.generated

    def output(self, ending: FinishReason | HandrailError) -> RequestOutput:
        if isinstance(ending, HandrailError):
            return RequestOutput(finish_reason="error", error=ending)
        prompt, now = self.request.prompt_token_ids, time.perf_counter()
        logprobs = (None, *self.prompt_logprobs) if self.request.params.prompt_logprobs else ()
        return RequestOutput(
            finish_reason=ending,
            num_prompt_tokens=len(prompt),
            num_cached_tokens=self.cached_tokens,
            prefill=tuple(map(Token, prompt, logprobs)),
            timing=Timing(*((moment or now) - self.submitted for moment in (self.started, self.first_token, now))),
        )

    def append(self, token: int) -> FinishReason | None:
        self.token_ids.append(token)
        if self.proposer:
            self.proposer.append(token)
        if token in self.request.eos_token_ids:
            return "eos_token"
        if self.generated < self.request.params.max_new_tokens:
            return None
        # A text that its grammar calls complete was not cut short, though there was no room for the end token.
        return "eos_token" if self.request.constraint and self.request.constraint.finished else "length"
