"""One request's state inside the engine."""

import time
from typing import Protocol

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import HandrailError
from handrail.core.output import FinishReason, Label, RequestOutput, Timing, Token
from handrail.core.runner import PENDING
from handrail.engine.cache_manager import Allocation
from handrail.engine.lookup_proposer import LookupProposer


class Streamer(Protocol):
    """Receives one request's tokens on the engine's thread, so it must be quick and never block."""

    def on_token(self, token: Token, reason: FinishReason | None) -> bool:
        """Receive one token. `reason` is set on the last token. Return True to end the request at a stop string."""

    def on_finish(self, final: RequestOutput) -> None:
        """Receive the request's ending, exactly once whatever happens. `final` has no tokens: `on_token` got them."""


class SequenceState:
    """The tokens, cache allocation and timings of one request. Only `cancel` may be called from another thread."""

    def __init__(self, id: int, request: EngineRequest, streamer: Streamer) -> None:
        self.id = id
        self.request = request
        self.streamer = streamer
        self.token_ids = list(request.prompt_token_ids)
        self._prompt_length = len(self.token_ids)
        self._most_tokens = self._prompt_length + request.params.max_new_tokens
        self.allocation = Allocation(id, request, self.token_ids)
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[Token] = []
        self.labels: tuple[Label, ...] = ()
        self.proposer: LookupProposer | None = None
        self.draft_chances: tuple[float, ...] = ()  # of the proposer's draft in the step that is being scheduled
        # The sequence that is computing this one's prefix, and the length of that prefix.
        self.awaited: tuple[Allocation, int] | None = None
        self.last_step = -1
        self.cancelled = False
        self.finished = False
        self.in_last_step = False  # the step that is running gives the sequence's last token
        self.arrival_time = time.perf_counter()
        self.first_scheduled_time: float | None = None
        self.first_token_time: float | None = None

    def cancel(self) -> None:
        self.cancelled = True

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self._prompt_length

    @property
    def num_tokens_left(self) -> int:
        return self._most_tokens - len(self.token_ids)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.allocation.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self._prompt_length <= self.allocation.num_computed_tokens == len(self.token_ids) - 1

    @property
    def is_pending(self) -> bool:
        """Return whether the last of `token_ids` stands for a token that the running step has yet to give."""
        return self.token_ids[-1] == PENDING

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Return whether the prompt's logprobs are still to be computed. A cached prefix would skip them."""
        return len(self.token_ids) == self._prompt_length and self.request.params.prompt_logprobs

    @property
    def num_shareable_tokens(self) -> int:
        """Return how many leading tokens need no logits, and so may come from the prefix cache."""
        return self.request.score_start if self.needs_prompt_logprobs else len(self.token_ids) - 1

    def final_output(self, ending: FinishReason | HandrailError) -> RequestOutput:
        if isinstance(ending, HandrailError):
            return RequestOutput(finish_reason="error", error=ending)
        prompt, now = self.request.prompt_token_ids, time.perf_counter()
        prefill = (Token(prompt[self.request.score_start]), *self.prompt_logprobs)
        moments = (self.first_scheduled_time, self.first_token_time, now)
        return RequestOutput(
            text=self.labels[0]["label"] if self.labels else "",
            labels=self.labels,
            finish_reason=ending,
            num_prompt_tokens=len(prompt),
            num_cached_tokens=self.num_cached_tokens,
            prefill=prefill if self.request.params.prompt_logprobs else (),
            timing=Timing(*((moment or now) - self.arrival_time for moment in moments)),
        )

    def drop_pending(self) -> None:
        if self.is_pending:
            self.token_ids.pop()

    def append(self, token: int) -> FinishReason | None:
        self.drop_pending()
        self.token_ids.append(token)
        if self.proposer:
            self.proposer.append(token)
        if token in self.request.eos_token_ids:
            return "eos_token"
        if self.num_tokens_left > 0 and not self._is_out_of_time():
            return None
        # A text that its grammar calls complete was not cut short, though there was no room for the end token.
        return "eos_token" if self.request.constraint and self.request.constraint.finished else "length"

    def _is_out_of_time(self) -> bool:
        """Return whether `max_time` has passed since the sequence's first step. Time in the queue does not count."""
        seconds, began = self.request.params.max_time, self.first_scheduled_time
        return seconds is not None and began is not None and time.perf_counter() - began > seconds
