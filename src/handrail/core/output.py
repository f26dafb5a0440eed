"""The one output type, which carries a reply from the engine back to its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from typing_extensions import TypedDict

from handrail.core.errors import HandrailError

FinishReason = Literal["eos_token", "length", "stop_sequence", "cancelled", "error"]
# What a reply holds besides its text.
ReplyPart = Literal["tokens", "reasoning", "tool_calls", "labels"]


@dataclass(frozen=True, slots=True)
class Token:
    """A runner gives the id and, if asked, the model's own logprobs: before penalties, temperature and grammar.

    Detokenising adds the rest. `text` is the token's own, whether or not the reply keeps it.
    """

    id: int
    logprob: float | None = None
    top: tuple["Token", ...] = ()
    text: str = ""
    special: bool = False
    utf8: bytes = b""  # may be part of a character


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a streamed reply, a piece of the `index`th call. Only its first piece has the id and the name."""

    id: str
    name: str
    arguments: str  # a JSON object, as text
    index: int = 0


class Label(TypedDict):
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds from submission to each moment."""

    started: float = 0.0
    first_token: float = 0.0
    finished: float = 0.0


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """A whole reply or, for a streamed request, what one token adds to it: no text, while text is held back.

    Exactly one output of a request has a `finish_reason`. It is the last, and has the fields from there on.
    """

    index: int = 0  # of the request, among those submitted together
    tokens: tuple[Token, ...] = ()  # an end token included
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    num_reasoning_tokens: int = 0  # of `tokens`, those up to the end of the reasoning, as `join_outputs` counts them
    finish_reason: FinishReason | None = None
    error: HandrailError | None = None  # with the reason "error"
    model: str = ""  # the name of what answered
    fingerprint: str = ""
    stop_string: str = ""  # which the text stopped before
    echo: str = ""  # what `return_full_text` puts before the text
    grammar_prefix: str = ""  # the start of the JSON, which the caller wrote and the reply goes on from
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    prefill: tuple[Token, ...] = ()  # the prompt, if its logprobs were asked for; the first token has none
    seed: int | None = None  # None when greedy
    timing: Timing = Timing()
    runners_up: tuple["RequestOutput", ...] = ()  # with best_of
    labels: tuple[Label, ...] = ()  # with candidate_labels or from a classifier, best first
    tokens_withheld: bool = False  # `tokens` are then blanks, which tell only how many there were

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


def join_outputs(parts: Sequence[RequestOutput]) -> RequestOutput:
    """Consecutive outputs of one request, as one."""
    calls = (list(own) for _, own in groupby((c for part in parts for c in part.tool_calls), lambda call: call.index))
    return replace(
        parts[-1],
        tokens=tuple(token for part in parts for token in part.tokens),
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        tool_calls=tuple(replace(own[0], arguments="".join(call.arguments for call in own)) for own in calls),
        num_reasoning_tokens=_num_reasoning_tokens(parts),
    )


def _num_reasoning_tokens(parts: Sequence[RequestOutput]) -> int:
    count = before = 0
    for part in parts:
        if part.reasoning:
            count = before + (part.num_reasoning_tokens or len(part.tokens))
        before += len(part.tokens)
    return count
