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
    """One token of a prompt or a reply, with its logprob and its likeliest alternatives in `top`.

    A runner fills in the id and, if asked, the logprobs. These are the model's own, before penalties, temperature and
    grammar. The detokenizer adds the other fields. `text` is set even if the reply's text leaves the token out.
    """

    id: int
    logprob: float | None = None
    top: tuple["Token", ...] = ()
    text: str = ""
    special: bool = False
    utf8: bytes = b""  # may be part of a character


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of a tool. A stream sends the `index`th call in pieces, and only the first has the id and the name."""

    id: str
    name: str
    arguments: str  # a JSON object, as text
    index: int = 0


class Label(TypedDict):
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class Timing:
    """The seconds from a request's submission until it started, gave its first token and finished."""

    started: float = 0.0
    first_token: float = 0.0
    finished: float = 0.0


# One is made for every token, and a frozen class would take several times as long. Use `replace` to change it.
@dataclass(slots=True)
class RequestOutput:
    """A whole reply or, for a streamed request, the part that one token adds to it.

    A streamed output has no text while text is held back, for example because it may begin a stop string. Only the last
    output of a request has a `finish_reason`, and only it fills in the fields that follow `finish_reason`.
    """

    index: int = 0  # the request's position among those submitted together
    tokens: tuple[Token, ...] = ()  # includes the end token
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    num_reasoning_tokens: int = 0  # how many of `tokens` lie before the end of the reasoning; set by `join_outputs`
    finish_reason: FinishReason | None = None
    error: HandrailError | None = None  # set if `finish_reason` is "error"
    model: str = ""  # the name of the model or adapter that answered
    fingerprint: str = ""
    stop_string: str = ""  # the stop string that ended the reply; `text` does not include it
    echo: str = ""  # what `return_full_text` puts before the text
    grammar_prefix: str = ""  # the start of the JSON that the caller wrote, which the reply continues
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    prefill: tuple[Token, ...] = ()  # the prompt, if its logprobs were asked for; the first token has none
    seed: int | None = None  # None when greedy
    timing: Timing = Timing()
    runners_up: tuple["RequestOutput", ...] = ()  # the other candidates of `best_of`
    labels: tuple[Label, ...] = ()  # with candidate_labels or from a classifier, best first
    label_logprobs: tuple[float, ...] = ()  # with candidate_labels: the unscaled logprob of each of `labels`
    postprocessed: bool = False  # if true, `text` is what a hook made of the whole reply
    rewritten: bool = False  # if true, a hook has changed the reply's text, whole or as it was streamed
    tokens_withheld: bool = False  # if true, `tokens` holds blank tokens, which tell only how many there were

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


def join_outputs(parts: Sequence[RequestOutput]) -> RequestOutput:
    """Merge consecutive outputs of one streamed request into a single output."""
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
