"""Runs an evaluation from start to end. Every check that needs no weights comes before the first model loads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from handrail.batch.model import JobModel
from handrail.batch.spec import JobSpec
from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.evaluation.candidates import find_candidates
from handrail.evaluation.examples import Example, is_traffic, read_examples, shown_prompt, with_head_labels, with_rows
from handrail.evaluation.matching import Rule, last_number
from handrail.evaluation.own_prompts import OwnPrompts, find_own_prompts
from handrail.evaluation.results import summarize
from handrail.evaluation.trial import Models, Trial, Watch, run_trials
from handrail.repo.folder import some


@dataclass(frozen=True, slots=True)
class StoredModels:
    """Models that are loaded from their files, one at a time."""

    has_handler: bool
    find = staticmethod(find_candidates)
    load = staticmethod(JobModel)


def evaluate(
    job_spec: JobSpec,
    columns: Sequence[str] = (),
    against: Sequence[str] = (),
    *,
    adapter_id: str | None = None,
    rule: Rule = Rule.EXACT,
    limit: int | None = None,
    with_loss: bool = True,
    as_written: bool = False,
    needs_accuracy: bool = False,
    watch: Watch = lambda _, answers, __: answers,
    models: Models,
) -> Json:
    """Return the results that `--json` prints.

    With `as_written`, callers are taken to send the rows' own prompt, as they did if the rows are captured traffic.
    With `needs_accuracy`, rows without any label are refused even if there are models to compare.
    """
    examples = read_examples(job_spec.source, columns, limit, compares=bool(against))
    if rule is Rule.NUMBER:
        examples = _as_stored(examples)
    scored = [example for example in examples if example.is_scored]
    if needs_accuracy and not scored:
        raise BatchError(f"--fail-under needs an accuracy, and {job_spec.source.data} has no expected replies.")
    if rule is Rule.NUMBER and scored and all(last_number(each.expected or "") is None for each in scored):
        raise BatchError("--match number compares numbers, and no expected reply has one. Choose another rule.")
    candidates = models.find(job_spec, adapter_id, against)
    if classifier := candidates[0].classifier:
        examples = with_head_labels(examples, classifier)
        expected = dict.fromkeys(each.expected for each in examples if each.expected is not None)
        known = (rule.matches(label, text) for text in expected for label in classifier.labels)
        if classifier.function_to_apply == "softmax" and expected and not models.has_handler and not any(known):
            raise BatchError(
                f"No expected reply, such as {brief(next(iter(expected)))}, is one of the model's labels "
                f"({some(classifier.labels, 8)}). Give their names or numbers, or set id2label in config.json."
            )
    as_written = as_written or is_traffic(job_spec.source)
    own = OwnPrompts() if as_written else find_own_prompts(job_spec.source, candidates[0].callers_format)
    if own.markups or own.instruction:  # the report shows the question that was asked
        pairs = with_rows(examples, job_spec.source)
        examples = [replace(each, prompt=shown_prompt(own.as_caller(row, ()))) for each, row in pairs]
    trials, errors = run_trials(candidates, models.load, examples, own, with_loss, watch)
    if _writes_numbers(trials[0], examples, rule):  # the loss was measured on the names, so the rows are run again
        examples = _as_stored(examples)
        trials, errors = run_trials(candidates, models.load, examples, own, with_loss, watch)
    return summarize(examples, trials, own, rule) | {"not_measured": errors}


def _as_stored(examples: list[Example]) -> list[Example]:
    return [replace(each, expected=each.as_stored, as_stored=None) if each.as_stored else each for each in examples]


def _writes_numbers(trial: Trial, examples: list[Example], rule: Rule) -> bool:
    """Return whether more of a model's replies match the numbers of the data set's classes than their names."""
    lead = sum(
        rule.matches(answer.text, each.as_stored) - rule.matches(answer.text, each.expected or "")
        for each, answer in zip(examples, trial.answers, strict=True)
        if each.as_stored
    )
    return lead > 0
