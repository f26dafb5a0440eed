"""Computes the figures from the models' answers, as the object that `--json` prints and the reports show."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from handrail.core.json_values import Json, without_fence
from handrail.core.validation import brief
from handrail.data.rows import plain
from handrail.evaluation.agreement import MAX_FIELDS, agreement
from handrail.evaluation.examples import Example, is_traffic
from handrail.evaluation.matching import Rule, parse_structure, with_types_of
from handrail.evaluation.own_prompts import OwnPrompts
from handrail.evaluation.statistics import LEVEL, holm, mcnemar_p_value, wilson_interval
from handrail.evaluation.text import as_text
from handrail.evaluation.trial import Answer, Trial, without_thought
from handrail.repo.folder import some

MAX_LABELS, MAX_LABEL_LENGTH = 20, 60
OTHER, FAILED = "other", "failed"


@dataclass(frozen=True, slots=True)
class _GradedRow:
    """One model's answer to one example, with whether it is right."""

    number: int
    expected: str | None
    answer: Answer
    is_scored: bool  # false if the row has no label, and needs none
    right: bool
    is_call: bool  # whether calls of tools are expected
    fields: dict[str, bool]  # if an object is expected, whether each of its fields is right


def summarize(examples: Sequence[Example], trials: Sequence[Trial], own: OwnPrompts, rule: Rule) -> Json:
    """Return an evaluation's results: each model's figures, their ranking and comparisons, and every example.

    The first model's figures are repeated at the top level. Figures of quality are of the rows that are scored.
    """
    expected = [None if each.expected is None else without_thought(each.expected).strip() for each in examples]
    graded = [list(map(partial(_grade, rule), examples, expected, trial.answers)) for trial in trials]
    labels = _labels([text for text in expected if text is not None], trials[0], rule)
    # Without a label, only the replies can show that the task is to write JSON: half of some model's begin like it.
    starts = ([_starts_like_json(row.answer) for row in rows if not row.is_scored] for rows in graded)
    writes_json = any(2 * sum(own) >= len(own) > 0 for own in starts)
    figures = partial(_figures, rule, labels, writes_json)
    models, scored = list(map(figures, trials, graded)), list(map(_scored, graded))
    ranking, best = _ranking(models, scored) if scored[0] else ([], None)
    own_prompt = None
    if trial := trials[0].with_own_prompt:
        own_prompt = figures(trial, list(map(partial(_grade, rule), examples, expected, trial.answers)))
        own_prompt["agreement"] = agreement(examples, trials[0].answers, trial.answers, rule)["agreement"]
        own_prompt["system_prompt"] = own.system_prompts[0] if own.system_prompts else None
        own_prompt["prompt_template"] = own.markups[0].template if own.markups else None
        own_prompt["instruction"] = own.instruction.removesuffix("\n") or None
    results: Json = models[0] | {
        "data": str(trials[0].candidate.job_spec.source.data),
        "match": rule.value,
        "models": models,
        "own_prompt": own_prompt,
        "ranking": ranking,
        "best": best,
        "comparisons": _comparisons(examples, trials, scored, rule),
        "notes": list(_notes(trials, graded, rule, labels)),
        "examples": [
            {"row": each.number, "prompt": each.prompt, "expected": text, "replies": list(map(_reply, rows))}
            for each, text, *rows in zip(examples, expected, *graded, strict=True)
        ],
    }
    return dict(plain(results, finite=True))


def _grade(rule: Rule, example: Example, expected: str | None, answer: Answer) -> _GradedRow:
    wanted, fields = parse_structure(expected or ""), {}
    if isinstance(wanted, dict):
        got = rule.structure(answer.text)
        if example.is_untyped:
            expected = as_text(wanted := with_types_of(got, wanted))
        fields = dict(rule.fields(got, wanted))
    right = answer.is_right(expected, example.is_call, rule)
    return _GradedRow(example.number, expected, answer, example.is_scored, right, example.is_call, fields)


def _scored(rows: list[_GradedRow]) -> list[_GradedRow]:
    return [row for row in rows if row.is_scored]


def _starts_like_json(answer: Answer) -> bool:
    return not answer.is_call and without_fence(answer.text).lstrip().startswith(("{", "["))


def _reply(row: _GradedRow) -> Json:
    answer = row.answer
    text = None if answer.error else answer.text.strip()
    loss = _mean_loss([answer])
    wrong = [name for name, right in row.fields.items() if not right]
    correct = row.right if row.is_scored else None
    return {"text": text, "correct": correct, "wrong_fields": wrong, "error": answer.error, "loss": loss}


def _mean_loss(answers: Sequence[Answer]) -> float | None:
    tokens = sum(each.loss_tokens for each in answers)
    return sum(each.loss for each in answers) / tokens if tokens else None


def _figures(rule: Rule, labels: list[str], writes_json: bool, trial: Trial, rows: list[_GradedRow]) -> Json:
    right, scored, answers = sum(row.right for row in rows), len(_scored(rows)), trial.answers
    generated = sum(each.tokens for each in answers)
    structured = [row.answer for row in rows if not row.is_call and parse_structure(row.expected or "") is not None]
    if writes_json:
        structured += [row.answer for row in rows if not (row.is_scored or row.answer.is_call or row.answer.error)]
    parsed = sum(parse_structure(answer.text) is not None for answer in structured)
    return {
        "model": trial.candidate.name,
        "accuracy": right / scored if scored else None,
        "interval": wilson_interval(right, scored) if scored else None,
        "rows": len(rows),
        "scored": scored,
        "correct": right,
        "failed": sum(bool(each.error) for each in answers),
        "cut_off": sum(each.cut_off for each in answers),
        "loss": _mean_loss(answers),
        "loss_tokens": sum(each.loss_tokens for each in answers),
        "parses": parsed / len(structured) if structured else None,
        "fields": _fields(rows),
        "confusion": _confusion(rows, rule, labels) if labels else None,
        "seconds": trial.seconds,
        "rows_per_second": len(rows) / trial.seconds,
        "tokens_per_second": generated / trial.seconds if generated else None,
        "digest": trial.provenance["model"],
        "adapter_id": trial.candidate.adapter_id or None,
        "settings": trial.provenance["settings"],
        "first_prompt": trial.first_prompt,
    }


def _fields(rows: list[_GradedRow]) -> Json | None:
    """Return the accuracy of each expected field, in order of first appearance, or None if there are no fields.

    Only the MAX_FIELDS commonest fields are kept.
    """
    total = Counter(name for row in rows for name in row.fields)
    right = Counter(name for row in rows for name, is_right in row.fields.items() if is_right)
    kept = dict(total.most_common(MAX_FIELDS))
    return {
        name: {"accuracy": right[name] / count, "correct": right[name], "rows": count}
        for name, count in total.items()
        if name in kept
    } or None


def _labels(expected: list[str], first: Trial, rule: Rule) -> list[str]:
    """Return the labels for a confusion matrix, or an empty list if the task does not look like classification.

    They are the labels that the model chooses from and the expected values, provided that these are few and short. If
    the model has no labels, some expected value must repeat.
    """
    classifier = first.candidate.classifier
    offered = classifier.labels if classifier else first.provenance["settings"].get("candidate_labels", ())
    labels: dict[object, str] = {}
    for text in (*offered, *sorted(expected)):
        labels.setdefault(rule.key(text), text.strip())
        if len(labels) > MAX_LABELS or len(text) > MAX_LABEL_LENGTH or parse_structure(text) is not None:
            return []
    return list(labels.values()) if expected and (offered or len(labels) < len(expected)) else []


def _confusion(rows: list[_GradedRow], rule: Rule, labels: list[str]) -> Json:
    """Return the confusion matrix, with each label's precision, recall and F1.

    `counts` has a row for each expected label. Its columns are the labels as replies, then other replies, then
    failures.
    """
    places = {rule.key(label): place for place, label in enumerate(labels)}
    counts = [[0] * (len(labels) + 2) for _ in labels]
    for row in rows:
        if row.expected is not None:
            wanted = places[rule.key(row.expected)]
            found = (place for place, label in enumerate(labels) if rule.matches(row.answer.text, label))
            counts[wanted][wanted if row.right else -1 if row.answer.error else next(found, -2)] += 1
    scores = []
    for place, line in enumerate(counts):
        hits, said, support = line[place], sum(other[place] for other in counts), sum(line)
        shares = {"precision": (hits, said), "recall": (hits, support), "f1": (2 * hits, said + support)}
        scores.append({name: part / whole if whole else None for name, (part, whole) in shares.items()})
    f1 = [value for score in scores if (value := score["f1"]) is not None]
    columns = [*labels, OTHER, FAILED]
    return {"labels": labels, "columns": columns, "counts": counts, "scores": scores, "macro_f1": sum(f1) / len(f1)}


def _answered_by_all(graded: Sequence[list[_GradedRow]]) -> list[tuple[_GradedRow, ...]]:
    """Return the rows on which none of these models failed. A failure says nothing of a model's quality."""
    return [rows for rows in zip(*graded, strict=True) if not any(row.answer.error for row in rows)]


def _ranking(models: list[Json], graded: list[list[_GradedRow]]) -> tuple[list[str], str | None]:
    """Return the names by accuracy and then loss on the rows that all answered, and the name of the winner.

    A model whose every row failed comes last. There is no winner in a tie, or if the lead is owed to failures.
    """
    accuracy = {model["model"]: model["accuracy"] for model in models}
    measured = {model["model"]: rows for model, rows in zip(models, graded, strict=True) if _answered_by_all([rows])}
    shared = _answered_by_all(list(measured.values()))
    wrong, loss = {}, {}
    for place, name in enumerate(measured):
        wrong[name] = sum(not rows[place].right for rows in shared)
        mean = _mean_loss([rows[place].answer for rows in shared])
        loss[name] = math.inf if mean is None else mean
    ranked = sorted(measured, key=lambda name: (wrong[name], loss[name]))
    leads = [wrong[ranked[0]] < wrong[name] and accuracy[ranked[0]] > accuracy[name] for name in ranked[1:]]
    return ranked + [name for name in accuracy if name not in measured], ranked[0] if leads and all(leads) else None


def _comparisons(
    examples: Sequence[Example], trials: Sequence[Trial], scored: list[list[_GradedRow]], rule: Rule
) -> list[Json]:
    """Compare each other model with the first, on the rows that both answered. A verdict needs some to be scored."""
    found: list[Json] = []
    for trial, rows in zip(trials[1:], scored[1:], strict=True):
        pairs = _answered_by_all([scored[0], rows])
        gained = [ours.number for ours, theirs in pairs if theirs.right > ours.right]
        lost = [ours.number for ours, theirs in pairs if theirs.right < ours.right]
        reworded = [a.number for a, b in pairs if a.right == b.right and a.answer.text.strip() != b.answer.text.strip()]
        found.append(
            {
                "model": trial.candidate.name,
                **agreement(examples, trials[0].answers, trial.answers, rule),
                "scored": len(pairs),
                "difference": (len(gained) - len(lost)) / len(pairs) if pairs else None,
                "gained": gained,
                "lost": lost,
                "reworded": reworded,
                "p_value": mcnemar_p_value(len(gained), len(lost)) if pairs else None,
                "adjusted_p_value": None,
                "verdict": None,
            }
        )
    tested = [each for each in found if each["scored"]]
    for each, adjusted in zip(tested, holm([each["p_value"] for each in tested]), strict=True):
        verdict = "unclear" if adjusted >= LEVEL else "better" if each["difference"] > 0 else "worse"
        each |= {"adjusted_p_value": adjusted, "verdict": verdict}
    return found


def _notes(trials: Sequence[Trial], graded: list[list[_GradedRow]], rule: Rule, labels: list[str]) -> Iterator[str]:
    """Yield sentences about whatever could make the figures misleading."""
    first, scored = trials[0], len(_scored(graded[0]))
    if scored and is_traffic(first.candidate.job_spec.source):
        yield (
            "Only the corrected rows are scored. They are mostly the mistakes of the version that was served, so they "
            "favour any other version, and above all one that was trained on them."
        )
    if labels:
        key, count = Counter(rule.key(row.expected) for row in graded[0] if row.expected is not None).most_common(1)[0]
        label = next(label for label in labels if rule.key(label) == key)
        yield f"Always answering {label!r} would score {count / scored:.1%}."
    for trial, rows in zip(trials, graded, strict=True):
        findings = [*_about_replies(rows, rule), *_about_server(trial)]
        findings += _about_differences(first, trial) if trial is not first else ()
        yield from (f"{trial.candidate.name}: {text}" if len(trials) > 1 else text for text in findings)


def _about_replies(rows: list[_GradedRow], rule: Rule) -> Iterator[str]:
    wrong = [row for row in rows if row.is_scored and not row.right]
    if count := sum(row.answer.cut_off for row in rows if not row.is_scored):
        yield f"{count:,} of the replies without a label ran to the limit on tokens. --max-new-tokens raises it."
    if count := sum(row.answer.cut_off for row in wrong):
        yield f"{count:,} of the wrong replies ran to the limit on tokens. If they need more, raise --max-new-tokens."
    if rule is Rule.EXACT and (
        count := sum(row.answer.is_right(row.expected, row.is_call, Rule.LOOSE) for row in wrong)
    ):
        yield f"{count:,} of the wrong replies would be right with --match loose."
    if count := sum(bool(row.fields) and all(row.fields.values()) for row in wrong):
        yield f"{count:,} of the wrong replies have every expected field right, and other fields besides."
    if texts := [pair for row in wrong for pair in _texts_for_numbers(row, rule)]:
        name, text = texts[0]
        yield (
            f"{len(texts):,} wrong fields are numbers where the file has text, such as {brief(text)} for {name}. "
            "If those are meant as numbers, save them in the form 1250.5."
        )
    if any(row.answer.sampled for row in rows):
        yield "Replies were sampled, so another --seed may give other figures. --temperature 0 takes the likeliest."
    unscored = sum(not row.answer.loss_tokens and not row.answer.error for row in _scored(rows))
    if unscored and any(row.answer.loss_tokens for row in rows):
        yield f"The loss leaves out {unscored:,} of the rows, whose expected reply is a call or does not fit the model."


def _texts_for_numbers(row: _GradedRow, rule: Rule) -> Iterator[tuple[str, str]]:
    """Yield each wrong field that was answered with a number and has text as its expected value, with that text.

    A spreadsheet may have written 1,250 or 12,5 there. What those mean depends on its locale, so they are not guessed.
    """
    got, wanted = rule.structure(row.answer.text), parse_structure(row.expected or "")
    if isinstance(got, dict) and isinstance(wanted, dict):
        for name, value in wanted.items():
            if isinstance(value, str) and type(got.get(name)) in (int, float) and not row.fields[name]:
                yield name, value


def _about_server(trial: Trial) -> Iterator[str]:
    if len(versions := trial.provenance.get("fingerprints", ())) > 1:
        yield f"The replies name {len(versions):,} versions ({some(versions)}), so the figures are of a mixture."


def _about_differences(first: Trial, other: Trial) -> Iterator[str]:
    if first.candidate.is_server or other.candidate.is_server:  # a server's weights and settings are not known here
        return
    ours, theirs = first.provenance["settings"], other.provenance["settings"]
    pairs = [(a.prompt, b.prompt) for a, b in zip(first.answers, other.answers, strict=True) if a.prompt and b.prompt]
    if count := sum(a != b for a, b in pairs):
        yield f"Its prompt is not the first model's in {count:,} of the rows."
    if named := other.candidate.stands_in_for & other.candidate.job_spec.source.adapter_ids:
        yield f"It has no adapters, so it answers the rows that name {some(sorted(named))} itself."
    changed = {name for name in ours | theirs if ours.get(name) != theirs.get(name)} - {"chat_template"}
    if changed:
        yield f"Its settings differ from the first model's in {', '.join(sorted(changed))}."
    elif other.provenance == first.provenance and (other.candidate.adapter_id or None) == first.candidate.adapter_id:
        yield "It has the same weights and settings as the first model."
