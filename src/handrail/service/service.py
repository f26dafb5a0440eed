"""One loaded model, ready for queries from any thread."""

import queue
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import HandrailError, InputError, LoadError
from handrail.core.events import Completion, Delta, Done, Event, Failed
from handrail.core.query import Query, TokenIds
from handrail.core.request import Request
from handrail.core.runner import BLOCK_TOKENS, Runner
from handrail.engine.engine import Engine
from handrail.engine.sequence import SequenceState
from handrail.loading.checkpoint import Checkpoint
from handrail.runners.grammar.compiler import Compiler
from handrail.service.checking import Checker, Prepared
from handrail.service.replies import BestOf, Listener, ReplySink, TopTokenBudget
from handrail.text.forms import MARKUP
from handrail.text.prompts import Prompter
from handrail.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Job:
    """The queries of one call, once submitted."""

    _sequences: Sequence[SequenceState]

    def cancel(self) -> None:
        """Unfinished queries end before the next step, each with a Done whose reason is "cancelled"."""
        for sequence in self._sequences:
            sequence.cancel()


class Service:
    """Takes over the runner: it is closed if the warm-up fails, and by `close`."""

    def __init__(self, checkpoint: Checkpoint, runner: Runner, plan: Mapping[str, Any]) -> None:
        self.name, self.revision, self.plan = checkpoint.name, checkpoint.revision, plan
        self.settings = checkpoint.settings
        self.engine = Engine(runner, self.settings)
        try:
            self.vocabulary = Vocabulary(checkpoint.tokenizer)
            self.prompter = Prompter(checkpoint.tokenizer, self.settings)
            named = checkpoint.end_tokens | self.prompter.end_tokens
            end_tokens = frozenset(token for token in named if 0 <= token < checkpoint.vocab_size)
            self.checker = Checker(
                self.settings,
                self.prompter,
                Compiler(partial(self.vocabulary.in_reply, markup=MARKUP), checkpoint.vocab_size, end_tokens),
                end_tokens,
                checkpoint.vocab_size,
                min(checkpoint.context_length, runner.traits.cache_blocks * BLOCK_TOKENS),
            )
            self._warm_up()
        except BaseException:
            self.close()
            raise

    def prepare(self, queries: Sequence[Query]) -> list[Prepared]:
        """Check and tokenise, or raise InputError. Takes time in proportion to the prompts."""
        settings, field = self.settings, queries[0].field.partition("[")[0]
        if len(queries) > settings.max_inputs:
            problem = f"asks for {len(queries):,} replies, and the limit (max_inputs) is {settings.max_inputs:,}."
            raise InputError(field, f"{problem} Split the call.")
        prepared = self.checker.prepare(queries)
        if (count := sum(len(one.requests) for one in prepared)) > settings.max_queue:
            problem = f"needs {count:,} sequences, and the limit (max_queue) is {settings.max_queue:,}."
            raise InputError(field, f"{problem} Split the call.")
        return prepared

    def expect_grammars(self) -> None:
        """Do now what the first grammar would do, which pauses every stream. For a server, before it is ready."""
        self.checker.grammars.alphabet()

    def submit(self, prepared: Sequence[Prepared], listener: Listener) -> Job:
        """Returns at once, or raises OverloadedError or ClosedError.

        `listener` is called on the engine's thread and must not block. A query with best_of gets no Deltas.
        """
        requests, budget = [], TopTokenBudget(self.settings.max_top_tokens)
        for index, one in enumerate(prepared):
            hears = listener if len(one.requests) == 1 else BestOf(len(one.requests), listener)
            for request in one.requests:
                requests.append((request, ReplySink(index, one, request, self.vocabulary, hears, budget)))
        return Job(self.engine.submit(requests))

    def events(self, prepared: Sequence[Prepared]) -> Generator[Delta | Done, None, None]:
        """Submit, and wait for each event. A failure is raised; that, or closing the generator, cancels the rest."""
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        job = self.submit(prepared, inbox.put)
        try:
            unfinished = len(prepared)
            while unfinished:
                event = inbox.get()
                check_cancelled()
                if isinstance(event, Failed):
                    raise event.error
                unfinished -= isinstance(event, Done)
                yield event
        finally:
            job.cancel()

    def complete(self, prepared: Sequence[Prepared]) -> list[Completion]:
        with closing(self.events(prepared)) as events:
            found = {event.index: event.completion for event in events if isinstance(event, Done)}
        return [found[index] for index in range(len(prepared))]

    def close(self) -> None:
        self.engine.close()

    def _warm_up(self) -> None:
        """Read a prompt and decode once. The prompt is the configured system prompt, which so enters the cache."""
        prefix = self.prompter.system_prefix() if self.settings.prefix_cache and self.engine.traits.paged else ()
        ids = (prefix or (0, 0))[: self.checker.context_length - 2]
        try:
            self.complete([Prepared(Query(TokenIds(ids)), (Request(ids, 2),), (), "")])
        except HandrailError as error:
            raise LoadError(f"The model loaded but failed its warm-up. {error}") from error.__cause__ or error
