"""One model's answers to the examples, and its loss on the expected text, from one pass through the engine."""

import math
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol

from handrail.batch.spec import JobSpec
from handrail.bulk.answers import Answered, RowProcessor
from handrail.core.errors import BatchError, HandrailError, InputError
from handrail.core.faults import free_memory
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.data.rows import Row
from handrail.evaluation.candidates import Candidate
from handrail.evaluation.examples import Example, questions
from handrail.evaluation.matching import Rule
from handrail.evaluation.own_prompts import OwnPrompts
from handrail.evaluation.text import as_text, calls_as_text
from handrail.outputs.formats import answer_in
from handrail.outputs.regions import THINK, spelling
from handrail.protocols.messages import parse_arguments
from handrail.service.interface import Service
from handrail.service.prepared import PreparedRequest


@dataclass(frozen=True, slots=True)
class Answer:
    text: str = ""  # the reply without its reasoning
    error: str | None = None
    prompt: int | None = None  # a hash of the text that the model saw
    prompt_tokens: int | None = None  # a hash of its token ids
    tokens: int = 0
    cut_off: bool = False
    sampled: bool = False
    is_call: bool = False  # `text` is a JSON list of calls of tools
    loss: float = 0.0  # the negative log-likelihood, summed over `loss_tokens` tokens
    loss_tokens: int = 0

    def is_right(self, expected: str | None, is_call: bool, rule: Rule) -> bool:
        return expected is not None and not self.error and self.is_call == is_call and rule.matches(self.text, expected)


@dataclass(frozen=True, slots=True)
class Trial:
    """One model's answers to all the examples."""

    candidate: Candidate
    provenance: Json  # the digests of the model's files and its settings, as a batch job records them
    answers: list[Answer]
    seconds: float
    first_prompt: str | None
    # The answers to the rows with their own prompt, if the model then sees other tokens than callers get.
    with_own_prompt: "Trial | None" = None


# A progress reporter. It takes a model's name, its answers and their total, and yields the answers as they come.
Watch = Callable[[str, Iterator[Answer], int], Iterator[Answer]]


class _OverruledError(BatchError):
    """A hook has chosen another adapter than the one that is being measured."""


def check_one_reply(count: object) -> None:
    if count not in (None, 1):
        raise InputError("num_return_sequences", "is not available, as an evaluation scores one reply. Remove it.")


class Model(Protocol):
    """A loaded model, as a trial uses it. `JobModel` describes these members."""

    provenance: Json

    def answer(self, rows: Iterable[Row], processor: RowProcessor) -> Generator[Answered, None, None]: ...

    def prompt_token_ids(self, row: Row) -> tuple[int, ...] | None: ...

    def close(self) -> None: ...


class Models(Protocol):
    """Where the models of an evaluation come from."""

    @property
    def has_handler(self) -> bool:
        """Whether a user's own code may change the replies."""

    def find(self, job_spec: JobSpec, adapter_id: str | None, against: Sequence[str]) -> list[Candidate]:
        """Return the job's own model, and then those that `against` names."""

    def load(self, job_spec: JobSpec) -> Model:
        """Return the model for a candidate's job, which the caller closes."""


def run_trials(
    candidates: Sequence[Candidate],
    load: Callable[[JobSpec], Model],
    examples: list[Example],
    own: OwnPrompts,
    with_loss: bool,
    watch: Watch,
) -> tuple[list[Trial], dict[str, str]]:
    """Run each candidate on the examples. Return the trials, and the error of each model that could not be measured.

    An error of the first model is raised instead. One model is in memory at a time, and consecutive candidates that
    differ only in their adapter share a load. Every model gets the rows without `own`, as callers would send them.
    """
    trials: list[Trial] = []
    errors: dict[str, str] = {}
    for _, group in groupby(candidates, lambda each: (each.job_spec.model, each.job_spec.settings)):
        waiting = list(group)
        try:
            with closing(load(waiting[0].job_spec)) as model:
                while waiting:
                    try:
                        trials.append(_run(model, waiting[0], examples, own, with_loss, watch, is_first=not trials))
                    except _OverruledError as error:
                        if not trials:
                            raise
                        errors[waiting[0].name] = str(error)
                    del waiting[0]
            del model
        except HandrailError as error:
            if not trials:
                raise
            errors |= {candidate.name: str(error) for candidate in waiting}
        free_memory()
    return trials, errors


def _rows(candidate: Candidate, examples: list[Example], own: OwnPrompts, as_caller: bool) -> Iterator[Row]:
    """Yield the rows for one model, either as callers would send them or with their own prompt."""
    source = candidate.job_spec.source
    for row in map(candidate.ask, questions(source, examples)):
        yield own.as_caller(row, source.mapping.fields) if as_caller else own.as_trained(row, source)


def _sees_other_tokens(model: Model, rows: Iterable[Row], answers: Sequence[Answer]) -> bool:
    """Return whether some row's prompt is not the one behind its answer, or cannot be known to be."""
    for row, answer in zip(rows, answers, strict=True):
        ids = model.prompt_token_ids(row)
        is_same = hash(ids) == answer.prompt_tokens if ids else bool(answer.error)
        if not is_same:
            return True
    return False


def _run(
    model: Model,
    candidate: Candidate,
    examples: list[Example],
    own: OwnPrompts,
    with_loss: bool,
    watch: Watch,
    is_first: bool,
) -> Trial:
    """Return a model's answers to callers. The first model also answers the rows' own prompt, if that is another."""

    def run(name: str, as_caller: bool) -> Trial:
        scoring = Scoring({example.number: example for example in examples}, candidate, with_loss)
        began = time.perf_counter()
        with closing(model.answer(_rows(candidate, examples, own, as_caller), scoring)) as answered:
            answers = list(watch(name, (scoring.answer(reply) for _, reply in answered), len(examples)))
        return Trial(candidate, model.provenance, answers, time.perf_counter() - began, scoring.first_prompt)

    trial = run(candidate.name, as_caller=True)
    if is_first and own and _sees_other_tokens(model, _rows(candidate, examples, own, as_caller=False), trial.answers):
        return replace(trial, with_own_prompt=run(f"{candidate.name} with the rows' own prompt", as_caller=False))
    return trial


class Scoring(RowProcessor):
    """Asks for each row's reply and, for the loss, for the logprobs of its expected text."""

    def __init__(self, examples: Mapping[int, Example], candidate: Candidate, with_loss: bool) -> None:
        self.first_prompt: str | None = None
        self._first_row = sys.maxsize
        self._examples, self._eos_token_id, self._with_loss = examples, candidate.eos_token_id, with_loss
        self._candidate = candidate
        self._overruled_by: str | None = None

    def answer(self, reply: Json) -> Answer:
        """Return a row's answer. Raise if any row so far has gone to another model than the candidate."""
        if self._overruled_by:
            raise _OverruledError(
                f"The handler's preprocess sends rows to {self._overruled_by}, so {self._candidate.name} cannot be "
                "measured. Have it set adapter_id only if the request has none, or evaluate without it."
            )
        return Answer(**reply)

    def requests(self, service: Service, row: Row, prepared: list[PreparedRequest]) -> list[PreparedRequest]:
        check_one_reply(len(prepared))
        # The operator runs this, and the loss needs the scores that a hook withholds from callers.
        request, wanted = prepared[0].with_nothing_withheld(), self._candidate.adapter_id
        if wanted is not None and request.identity.name != service.find_version(wanted).identity.name:
            self._overruled_by = request.identity.name
        if row.number < self._first_row:  # rows that run `preprocess` arrive in any order
            self._first_row, self.first_prompt = row.number, request.prompt_text
        if service.info.classifier or not self._with_loss or request.num_sequences >= service.settings.max_queue:
            return [request]
        example = self._examples[row.number]
        if example.is_call or not example.is_scored:  # a call's text is not what the model would write
            return [request]
        scoring = service.prepare_scoring(request, example.expected or "", self._eos_token_id)
        return [request, scoring] if scoring else [request]

    def reply(self, service: Service, row: Row, requests: list[PreparedRequest], outputs: list[RequestOutput]) -> Json:
        prepared, (output, *scored) = requests[0], outputs
        if output.error:
            raise output.error
        text, logprobs = output.text, [token.logprob or 0.0 for each in scored for token in each.prefill[1:]]
        classification = prepared.engine_request.classification
        function = classification and classification.function_to_apply
        scores = {label["label"]: label["score"] for label in output.labels}
        if function == "sigmoid" and text in scores:  # if the text is no label, a hook has rewritten it
            text = as_text(sorted(label for label, score in scores.items() if score >= 0.5))
        elif (
            function == "softmax"
            and self._with_loss
            and (expected := self._examples[row.number].expected or "") in scores
        ):
            logprobs = [math.log(max(scores[expected], sys.float_info.min))]
        cut_off = output.finish_reason == "length" and not output.labels
        if not output.labels:
            text = answer_in(text, prepared.request, prepared.prompt_text, prepared.chat_regions, cut_off)
        calls = [(call.name, parse_arguments(call.arguments)) for call in output.tool_calls]
        return {
            "text": calls_as_text(calls) if calls else _after_thought(service, text),
            "is_call": bool(calls),
            "prompt": hash(prepared.prompt_text),
            "prompt_tokens": hash(prepared.prompt_token_ids),
            "tokens": 0 if output.labels else len(output.tokens),
            "cut_off": cut_off,
            "sampled": output.seed is not None,
            "loss": -sum(logprobs),
            "loss_tokens": len(logprobs),
        }

    def custom_reply(self, service: Service, row: Row, reply: Any) -> Json:
        key = service.settings.reply_names.get("generated_text", "generated_text")
        match reply:
            case {"error": error} if error:
                return {"error": as_text(error)}
            case dict() if key in reply:
                count = reply.get("generated_tokens")
                text = _after_thought(service, as_text(reply[key]))
                return {"text": text, "tokens": count if isinstance(count, int) else 0}
            case [{"label": label, "score": _}, *_] if service.info.classifier:
                return {"text": as_text(label)}
        return {"text": _after_thought(service, as_text(reply))}


def without_thought(text: str, marks: Sequence[str] = ()) -> str:
    """Return the text after the last tag that closes a thought, which is `</think>` or one of `marks`."""
    for mark in filter(None, (*marks, spelling(THINK.close).strip())):
        text = text.rpartition(mark)[2]
    return text


def _after_thought(service: Service, text: str) -> str:
    thoughts = (region for region in service.chat_regions() if region.kind == "reasoning")
    return without_thought(text, [spelling(thought.close).strip() for thought in thoughts])
