"""A query becomes a request here, once: defaults filled in, limits applied, the prompt in tokens."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import InputError, PromptTooLongError
from handrail.core.parameters import Defaults, Parameters, wants_sampling
from handrail.core.query import Query
from handrail.core.request import Constraint, Request, Sampling
from handrail.core.settings import Settings
from handrail.runners.grammar.compiler import Compiler
from handrail.text.forms import Form, form_of
from handrail.text.prompts import Prompter

DEFAULT_NEW_TOKENS = 512
MAX_STOP_LENGTH = 256


@dataclass(frozen=True, slots=True)
class Prepared:
    """A query that has passed every check. Submit it once: its constraints have state."""

    query: Query
    requests: tuple[Request, ...]  # several for best_of
    stops: tuple[str, ...]
    prompt_text: str  # as the model sees it
    form: Form = field(default_factory=Form)
    echo: str = ""  # what `return_full_text` puts before the new text


@dataclass(frozen=True, slots=True)
class Checker:
    settings: Settings
    prompter: Prompter
    grammars: Compiler
    end_tokens: frozenset[int]
    vocab_size: int
    context_length: int  # the model's, or the cache's if that is less

    @property
    def max_input_tokens(self) -> int:
        return min(self.context_length - 1, self.settings.max_input_tokens or self.context_length)

    def prepare(self, queries: Sequence[Query]) -> list[Prepared]:
        """The choices of one prompt are checked, tokenised and compiled once."""
        prepared: list[Prepared] = []
        for query in queries:
            check_cancelled()
            if prepared and _is_another_choice(query, (last := prepared[-1]).query):
                requests = _seeded(last.requests[0], query.parameters.seed, len(last.requests))
                prepared.append(replace(last, query=query, requests=requests))
            else:
                prepared.append(self._prepare(query))
        return prepared

    def _prepare(self, query: Query) -> Prepared:
        given = query.parameters
        unset = {name: getattr(self.settings, name) for name in Defaults.model_fields if getattr(given, name) is None}
        merged = given.model_copy(update=unset)
        bounded = {name: self.settings.clamped(name, getattr(merged, name)) for name in self.settings.clamp}
        merged = merged.model_copy(update=bounded)
        sampling, stops = self._sampling(given, merged), self._stops(merged)
        candidates = self._candidates(merged, sampling)

        limit = min(self.max_input_tokens, given.truncate or self.max_input_tokens)
        truncate = given.truncate is not None or self.settings.overflow == "truncate"
        try:
            prompt = self.prompter.encode(query.prompt, limit, truncate, query.field)
        except PromptTooLongError as error:
            context = f"The context is {self.context_length} tokens, the reply's included."
            raise PromptTooLongError(error.field, f"{error.problem} {context}") from None
        if not prompt.ids:
            raise InputError(query.field, "has no tokens. Send some text.")
        self._check_ids(query.field, min(prompt.ids), max(prompt.ids))

        most = self._max_new_tokens(query, merged, self.context_length - len(prompt.ids))
        form = form_of(query, prompt.text, self.prompter.habits)
        request = Request(
            prompt=prompt.ids,
            max_new_tokens=most,
            sampling=sampling,
            min_new_tokens=min(merged.min_new_tokens or 0, most),
            end_tokens=frozenset() if given.ignore_eos else self.end_tokens,
            logprobs=bool(given.details or given.decoder_input_details or candidates > 1),
            top_tokens=given.top_n_tokens or 0,
            prompt_logprobs=bool(given.decoder_input_details),
            constraint=self._constraint(form, given),
        )
        echo = self.prompter.echo(query.prompt) if given.return_full_text else ""
        return Prepared(query, _seeded(request, given.seed, candidates), stops, prompt.text, form, echo)

    def _constraint(self, form: Form, given: Parameters) -> Constraint | None:
        if form.grammar is None:
            return None
        if given.ignore_eos:
            raise InputError("ignore_eos", f"cannot be combined with {form.grammar.field}, which ends the reply.")
        return self.grammars.compile(form.grammar)

    def _sampling(self, given: Parameters, merged: Parameters) -> Sampling:
        if merged.logit_bias:
            self._check_ids("logit_bias", *merged.logit_bias)
        asked = wants_sampling(given)
        samples = self.settings.do_sample if asked is None else asked
        values: dict[str, Any] = {one.name: getattr(merged, one.name) for one in fields(Sampling)} | {
            "temperature": (merged.temperature or 1.0) if samples else 0.0,
            "top_k": max(merged.top_k or 0, 0),
        }
        return Sampling(**{name: value for name, value in values.items() if value is not None})

    def _stops(self, merged: Parameters) -> tuple[str, ...]:
        stops = tuple(filter(None, merged.stop or ()))
        if len(stops) > (most := self.settings.max_stop_sequences):
            raise InputError("stop", f"has {len(stops):,} strings, and the limit (max_stop_sequences) is {most}.")
        if (longest := max(map(len, stops), default=0)) > MAX_STOP_LENGTH:
            raise InputError("stop", f"has a string of {longest:,} characters, and the limit is {MAX_STOP_LENGTH}.")
        return stops

    def _candidates(self, merged: Parameters, sampling: Sampling) -> int:
        count = merged.best_of or 1
        if count > self.settings.max_best_of:
            raise InputError("best_of", f"is {count:,}, and the limit (max_best_of) is {self.settings.max_best_of}.")
        if count > 1 and sampling.greedy:
            raise InputError("best_of", "needs sampling, as greedy replies are all the same. Set a temperature.")
        return count

    def _max_new_tokens(self, query: Query, merged: Parameters, room: int) -> int:
        least = query.parameters.min_new_tokens or 0
        default = merged.max_new_tokens or (room if query.fill_context else DEFAULT_NEW_TOKENS)
        most: int = self.settings.clamped("max_new_tokens", query.parameters.max_new_tokens or max(default, least))
        if least > most:
            raise InputError("min_new_tokens", f"is {least:,}, above max_new_tokens ({most:,}). Change one of them.")
        if least > room:
            raise InputError("min_new_tokens", f"is {least:,}, but the prompt leaves room for {room:,}. Lower it.")
        return min(most, room)

    def _check_ids(self, field: str, *ids: int) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(field, f"has token id {token}, and the model's ids end at {self.vocab_size - 1}.")


def _is_another_choice(query: Query, other: Query) -> bool:
    """Prompts and grammars go by identity: two schemas can be equal, and order their properties differently."""
    if query.prompt is not other.prompt or query.grammar is not other.grammar:
        return False
    return replace(query, parameters=query.parameters.model_copy(update={"seed": other.parameters.seed})) == other


def _seeded(request: Request, seed: int | None, count: int) -> tuple[Request, ...]:
    """Copies with seeds that count up, each with a position of its own in the grammar."""
    # 53 bits, so that a JavaScript client can send the reported seed back unchanged.
    first = secrets.randbits(53) if seed is None else seed
    return tuple(
        replace(
            request,
            sampling=replace(request.sampling, seed=(first + index) % 2**64),
            constraint=request.constraint.fork() if request.constraint else None,
        )
        for index in range(count)
    )
