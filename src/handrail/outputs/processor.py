"""The conversion of a sequence's tokens into outputs.

It runs on the engine's thread, so a stop string wastes no step.
"""

from collections.abc import Callable
from dataclasses import replace

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import InputError
from handrail.core.output import FinishReason, RequestOutput, Token, join_outputs
from handrail.core.output_format import OutputFormat
from handrail.outputs.detokenizer import IncrementalDetokenizer, Vocabulary
from handrail.outputs.grammar import unfinished_json

Listener = Callable[[RequestOutput], None]


class TopTokenBudget:
    """The limit on how many top-logprob tokens one call's replies may hold.

    They are counted as they are generated, and not in advance, because most replies end early.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0

    def spend(self, count: int) -> None:
        self._spent += count
        if count and self._spent > self._limit:
            problem = f"came to over {self._limit:,} top tokens in one call, which is the limit (max_top_tokens)."
            raise InputError("logprobs", f"{problem} Ask for fewer at each position, or fewer or shorter replies.")


class OutputProcessor:
    """Turns one sequence's tokens into outputs for `listener`: one for each token with `stream`, else just one."""

    def __init__(
        self,
        index: int,
        request: EngineRequest,
        vocabulary: Vocabulary,
        listener: Listener,
        budget: TopTokenBudget,
        *,
        stream: bool,
        strip: bool,
        echo: str,
        output_format: OutputFormat,
    ) -> None:
        self._index = index
        self._request = request
        self._stream, self._echo, self._grammar = stream, echo, output_format.grammar
        self._budget = budget
        self._vocabulary = vocabulary
        self._listener = listener
        self._detokenizer = IncrementalDetokenizer(
            vocabulary,
            request.prompt_token_ids,
            stop=request.params.stop,
            strip=strip,
            skip_special_tokens=request.params.skip_special_tokens,
            output_format=output_format,
        )
        self._unsent: list[RequestOutput] = []

    def on_token(self, token: Token, reason: FinishReason | None) -> bool:
        self._budget.spend(len(token.top))
        shown, is_eos = self._with_text(token), token.id in self._request.eos_token_ids
        # As in transformers, an ordinary token stays in the text when the request's `eos_token_id` makes it the last.
        is_text = not is_eos or (token.id in self._request.params.eos_token_id and not shown.special)
        own = self._index, (shown,)
        self._unsent.append(self._detokenizer.push(token.id, *own) if is_text else RequestOutput(*own))
        # A special token gives no text, so a stop string that names one is matched here.
        named = not is_eos and shown.special and shown.text in self._detokenizer.stop_strings
        if reason or named or self._detokenizer.stopped:
            self._unsent.append(self._detokenizer.finish(cut_off=not (is_eos or named)))  # for the final output
        elif self._stream:
            self._listener(self._unsent.pop())
        return named or self._detokenizer.stopped

    def on_finish(self, final: RequestOutput) -> None:
        request = self._request
        final = replace(
            final,
            index=self._index,
            stop_string=self._detokenizer.stop_string,
            echo=self._echo,
            grammar_prefix=unfinished_json(self._grammar.prefix) if self._grammar else "",
            prefill=tuple(map(self._with_text, final.prefill)),
            seed=None if request.params.greedy else request.params.seed,
        )
        self._listener(final if final.error else join_outputs([*self._unsent, final]))

    def _with_text(self, token: Token) -> Token:
        known = self._vocabulary.token(token.id)
        if token.logprob is None and not token.top:
            return known
        top = tuple(map(self._with_text, token.top))
        return Token(token.id, token.logprob, top, known.text, known.special, known.utf8)


class BestOf:
    """Collects a request's `best_of` candidates, and sends `listener` the one with the highest mean logprob."""

    def __init__(self, count: int, listener: Listener) -> None:
        self._count = count
        self._listener = listener
        self._candidates: list[RequestOutput] = []

    def __call__(self, output: RequestOutput) -> None:
        self._candidates.append(output)
        if len(self._candidates) == self._count:
            best, *others = sorted(self._candidates, key=_rank)
            failed = next((candidate for candidate in self._candidates if candidate.error), None)
            self._listener(failed or replace(best, runners_up=tuple(others)))


def _rank(output: RequestOutput) -> tuple[float, int | None]:
    return -sum(token.logprob or 0 for token in output.tokens) / max(1, len(output.tokens)), output.seed
