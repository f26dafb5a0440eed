"""Token events become text events here, on the engine's thread, so a stop string costs no extra step."""

from collections.abc import Callable
from dataclasses import replace

from handrail.core.errors import HandrailError, InputError
from handrail.core.events import (
    Completion,
    Delta,
    Done,
    Event,
    Failed,
    Finish,
    FinishReason,
    Piece,
    TextToken,
    Token,
)
from handrail.core.request import Request
from handrail.service.checking import Prepared
from handrail.text.reply import Reply, whole_calls
from handrail.text.vocabulary import Vocabulary

Listener = Callable[[Event], None]


class TopTokenBudget:
    """Shared by the replies of one call. It counts what they make, as few replies reach the length that they may."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0

    def spend(self, count: int) -> None:
        self._spent += count
        if count and self._spent > self._limit:
            problem = f"came to over {self._limit:,} top tokens in one call, which is the limit (max_top_tokens)."
            raise InputError("logprobs", f"{problem} Ask for fewer at each position, or fewer or shorter replies.")


class ReplySink:
    """The engine's sink for one request."""

    def __init__(
        self,
        index: int,
        prepared: Prepared,
        request: Request,
        vocabulary: Vocabulary,
        listener: Listener,
        budget: TopTokenBudget,
    ) -> None:
        self._index = index
        self._request = request
        self._echo = prepared.echo
        self._budget = budget
        self._vocabulary = vocabulary
        self._listener = listener
        self._reply = Reply(
            vocabulary, request.prompt, stops=prepared.stops, strip=prepared.query.strip, form=prepared.form
        )
        self._tokens: list[TextToken] = []
        self._pieces: list[Piece] = []

    def token(self, token: Token, reason: FinishReason | None) -> bool:
        self._budget.spend(len(token.top))
        pieces = [] if token.id in self._request.end_tokens else [self._reply.push(token.id)]
        top = tuple(self._shown(*other) for other in token.top)
        self._tokens.append(shown := self._shown(token.id, token.logprob, top))
        # A special token gives no text, so a stop string that names one is matched here.
        named = bool(pieces) and shown.special and shown.text in self._reply.stop_strings
        last = reason is not None or named or self._reply.stopped
        if last:
            pieces.append(self._reply.finish())
        self._pieces.append(piece := _joined(pieces))
        self._listener(Delta(self._index, shown, piece, last))
        return named or self._reply.stopped

    def end(self, outcome: Finish | HandrailError) -> None:
        if isinstance(outcome, HandrailError):
            self._listener(Failed(self._index, outcome))
            return
        request, whole = self._request, _joined(self._pieces)
        scores = (None, *outcome.prompt_logprobs) if request.prompt_logprobs else ()
        completion = Completion(
            text=whole.text,
            finish_reason=outcome.reason,
            tokens=tuple(self._tokens),
            prompt_tokens=len(request.prompt),
            cached_tokens=outcome.cached_tokens,
            seed=None if request.sampling.greedy else request.sampling.seed,
            prefill=tuple(map(self._shown, request.prompt, scores)),
            reasoning=whole.reasoning,
            tool_calls=whole_calls(whole.tool_calls),
            timing=outcome.timing,
            echo=self._echo,
        )
        self._listener(Done(self._index, completion))

    def _shown(self, token: int, logprob: float | None, top: tuple[TextToken, ...] = ()) -> TextToken:
        known = self._vocabulary.token(token)
        return TextToken(token, known.text, logprob, known.special, known.utf8, top)


class BestOf:
    """Listens to the candidates of one query, and passes on one ending: the highest mean logprob wins."""

    def __init__(self, count: int, listener: Listener) -> None:
        self._count = count
        self._listener = listener
        self._endings: list[Done | Failed] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, Delta):
            return
        self._endings.append(event)
        if len(self._endings) < self._count:
            return
        if failure := next((ending for ending in self._endings if isinstance(ending, Failed)), None):
            self._listener(failure)
            return
        best, *others = sorted((ending.completion for ending in self._endings if isinstance(ending, Done)), key=_rank)
        self._listener(Done(event.index, replace(best, runners_up=tuple(others))))


def _rank(completion: Completion) -> tuple[float, int | None]:
    return -sum(token.logprob or 0 for token in completion.tokens) / max(1, len(completion.tokens)), completion.seed


def _joined(pieces: list[Piece]) -> Piece:
    return Piece(
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        tuple(part for piece in pieces for part in piece.tool_calls),
    )
