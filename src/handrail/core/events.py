"""What comes back: token events from the engine, and the text events that the service makes of them."""

from dataclasses import dataclass
from typing import Literal

from handrail.core.errors import HandrailError
from handrail.core.query import ToolCall

FinishReason = Literal["eos_token", "length", "stop_sequence", "cancelled"]


@dataclass(frozen=True, slots=True)
class Token:
    """Logprobs are the model's own, before penalties, temperature and grammar; None unless asked for."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds from submission to each moment."""

    started: float = 0.0
    first_token: float = 0.0
    finished: float = 0.0


@dataclass(frozen=True, slots=True)
class Finish:
    """The engine's last word on a request that did not fail."""

    reason: FinishReason
    cached_tokens: int = 0
    prompt_logprobs: tuple[float, ...] = ()  # from the second token on
    timing: Timing = Timing()


@dataclass(frozen=True, slots=True)
class TextToken:
    """A token as a caller is shown it. `text` is the token's own, whether or not the reply keeps it."""

    id: int
    text: str
    logprob: float | None = None
    special: bool = False
    utf8: bytes = b""  # may be part of a character
    top: tuple["TextToken", ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCallPart:
    """A piece of the `index`th call. Only its first piece has the id and the name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    """What some tokens add to a reply. A reply's pieces, joined, are the whole reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallPart, ...] = ()


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    finish_reason: FinishReason
    tokens: tuple[TextToken, ...]  # an end token included
    prompt_tokens: int
    cached_tokens: int = 0
    seed: int | None = None  # None when greedy
    prefill: tuple[TextToken, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    timing: Timing = Timing()
    runners_up: tuple["Completion", ...] = ()  # with best_of
    echo: str = ""  # what `return_full_text` puts before the text


@dataclass(frozen=True, slots=True)
class Delta:
    """One token of the `index`th query's reply. The piece is empty while text is held back."""

    index: int
    token: TextToken
    piece: Piece
    last: bool = False  # Done follows at once, and this piece holds all that was held back


@dataclass(frozen=True, slots=True)
class Done:
    index: int
    completion: Completion


@dataclass(frozen=True, slots=True)
class Failed:
    index: int
    error: HandrailError


# Each query gets any number of Deltas, then exactly one Done or Failed.
Event = Delta | Done | Failed
