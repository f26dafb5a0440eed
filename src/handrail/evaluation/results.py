"""From the models' answers to the figures: the object that `--json` prints, and that the reports show."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from handrail.batch.rows import Json, plain
from handrail.evaluation.examples import Example
from handrail.evaluation.matching import Rule, parse_structure
from handrail.evaluation.statistics import LEVEL, holm, mcnemar_p_value, wilson_interval
from handrail.evaluation.trial import Answer, Trial, without_thought

MAX_LABELS, MAX_LABEL_LENGTH = 20, 60
MAX_FIELDS = 200
OTHER, FAILED = "other", "failed"


@dataclass(frozen=True, slots=True)
class _Marked:
    number: int
    expected: str | None
    answer: Answer
    right: bool
    fields: dict[str, bool]  # for an expected object: whether each is right


def summarize(examples: Sequence[Example], trials: Sequence[Trial], rule: Rule) -> Json:
    """The first model's figures are also at the top level."""
    expected = [None if each.expected is None else without_thought(each.expected).strip() for each in examples]
    marked = [list(map(partial(_mark, rule), examples, expected, trial.answers)) for trial in trials]
    labels = _labels([text for text in expected if text is not None], trials[0], rule)
    models = [_figures(trial, rows, rule, labels) for trial, rows in zip(trials, marked, strict=True)]
    ranked = sorted(
        models, key=lambda model: (-model["accuracy"], math.inf if model["loss"] is None else model["loss"])
    )
    results: Json = models[0] | {
        "data": str(trials[0].candidate.order.source.path),
        "match": rule.value,
        "models": models,
        "ranking": [model["model"] for model in ranked],
        "comparisons": _comparisons(trials, marked),
        "notes": list(_notes(trials, marked, rule, labels)),
        "examples": [
            {"row": each.number, "prompt": each.prompt, "expected": text, "replies": list(map(_reply, rows))}
            for each, text, *rows in zip(examples, expected, *marked, strict=True)
        ],
    }
    return dict(plain(results, finite=True))


def _mark(rule: Rule, example: Example, expected: str | None, answer: Answer) -> _Marked:
    wanted = parse_structure(expected or "")
    fields = dict(rule.fields(rule.structure(answer.text), wanted)) if isinstance(wanted, dict) else {}
    return _Marked(example.number, expected, answer, _is_right(answer, expected, rule), fields)


def _is_right(answer: Answer, expected: str | None, rule: Rule) -> bool:
    return expected is not None and not answer.error and rule.matches(answer.text, expected)


def _reply(row: _Marked) -> Json:
    answer = row.answer
    text = None if answer.error else answer.text.strip()
    loss = answer.loss / answer.loss_tokens if answer.loss_tokens else None
    wrong = [name for name, right in row.fields.items() if not right]
    return {"text": text, "correct": row.right, "wrong_fields": wrong, "error": answer.error, "loss": loss}


def _figures(trial: Trial, rows: list[_Marked], rule: Rule, labels: list[str]) -> Json:
    right, answers = sum(row.right for row in rows), trial.answers
    scored, generated = sum(each.loss_tokens for each in answers), sum(each.tokens for each in answers)
    structured = [row.answer for row in rows if parse_structure(row.expected or "") is not None]
    parsed = sum(parse_structure(answer.text) is not None for answer in structured)
    return {
        "model": trial.candidate.name,
        "accuracy": right / len(rows),
        "interval": wilson_interval(right, len(rows)),
        "rows": len(rows),
        "correct": right,
        "failed": sum(bool(each.error) for each in answers),
        "cut_off": sum(each.cut_off for each in answers),
        "loss": sum(each.loss for each in answers) / scored if scored else None,
        "loss_tokens": scored,
        "parses": parsed / len(structured) if structured else None,
        "fields": _fields(rows),
        "confusion": _confusion(rows, rule, labels) if labels else None,
        "seconds": trial.seconds,
        "rows_per_second": len(rows) / trial.seconds,
        "tokens_per_second": generated / trial.seconds if generated else None,
        "digest": trial.maker["model"],
        "adapter_id": trial.candidate.adapter_id or None,
        "settings": trial.maker["settings"],
        "first_prompt": trial.first_prompt,
    }


def _fields(rows: list[_Marked]) -> Json | None:
    """The commonest, in the order in which they first appear."""
    total = Counter(name for row in rows for name in row.fields)
    right = Counter(name for row in rows for name, is_right in row.fields.items() if is_right)
    kept = dict(total.most_common(MAX_FIELDS))
    return {
        name: {"accuracy": right[name] / count, "correct": right[name], "rows": count}
        for name, count in total.items()
        if name in kept
    } or None


def _labels(expected: list[str], first: Trial, rule: Rule) -> list[str]:
    """Those that the model chooses from, and the expected values if they are few and repeat. Else none."""
    classifier = first.candidate.classifier
    offered = classifier.labels if classifier else first.maker["settings"].get("candidate_labels", ())
    labels: dict[object, str] = {}
    for text in (*offered, *sorted(expected)):
        labels.setdefault(rule.key(text), text.strip())
        if len(labels) > MAX_LABELS or len(text) > MAX_LABEL_LENGTH or parse_structure(text) is not None:
            return []
    return list(labels.values()) if offered or len(labels) < len(expected) else []


def _confusion(rows: list[_Marked], rule: Rule, labels: list[str]) -> Json:
    """`counts` has a line for each expected label, and in it each label as a reply, then other replies and failures."""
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


def _comparisons(trials: Sequence[Trial], marked: list[list[_Marked]]) -> list[Json]:
    """Of each other model with the first, by the numbers of the rows that differ."""
    found: list[Json] = []
    for trial, rows in zip(trials[1:], marked[1:], strict=True):
        pairs = list(zip(marked[0], rows, strict=True))
        gained = [ours.number for ours, theirs in pairs if theirs.right > ours.right]
        lost = [ours.number for ours, theirs in pairs if theirs.right < ours.right]
        reworded = [a.number for a, b in pairs if a.right == b.right and a.answer.text.strip() != b.answer.text.strip()]
        changes = {"gained": gained, "lost": lost, "reworded": reworded}
        difference = {"model": trial.candidate.name, "difference": (len(gained) - len(lost)) / len(rows)}
        found.append(difference | changes | {"p_value": mcnemar_p_value(len(gained), len(lost))})
    for each, adjusted in zip(found, holm([each["p_value"] for each in found]), strict=True):
        verdict = "unclear" if adjusted >= LEVEL else "better" if each["difference"] > 0 else "worse"
        each |= {"adjusted_p_value": adjusted, "verdict": verdict}
    return found


def _notes(trials: Sequence[Trial], marked: list[list[_Marked]], rule: Rule, labels: list[str]) -> Iterator[str]:
    """What could make the figures mislead."""
    first = trials[0]
    if labels:
        key, count = Counter(rule.key(row.expected) for row in marked[0] if row.expected is not None).most_common(1)[0]
        label = next(label for label in labels if rule.key(label) == key)
        yield f"Always answering {label!r} would score {count / len(marked[0]):.1%}."
    for trial, rows in zip(trials, marked, strict=True):
        findings = [*_about_replies(rows, rule), *(_about_differences(first, trial) if trial is not first else ())]
        yield from (f"{trial.candidate.name}: {text}" if len(trials) > 1 else text for text in findings)


def _about_replies(rows: list[_Marked], rule: Rule) -> Iterator[str]:
    wrong = [row for row in rows if not row.right]
    if count := sum(row.answer.cut_off for row in wrong):
        yield f"{count:,} of the wrong replies ran to the limit on tokens. If they need more, raise --max-new-tokens."
    if rule is Rule.EXACT and (count := sum(_is_right(row.answer, row.expected, Rule.LOOSE) for row in wrong)):
        yield f"{count:,} of the wrong replies would be right with --match loose."
    if any(row.answer.sampled for row in rows):
        yield "Replies were sampled, so another --seed may give other figures. --temperature 0 takes the likeliest."
    unscored = sum(not row.answer.loss_tokens and not row.answer.error for row in rows)
    if unscored and any(row.answer.loss_tokens for row in rows):
        yield f"The loss leaves out {unscored:,} of the rows, whose expected reply does not fit the model."


def _about_differences(first: Trial, other: Trial) -> Iterator[str]:
    ours, theirs = first.maker["settings"], other.maker["settings"]
    pairs = [(a.prompt, b.prompt) for a, b in zip(first.answers, other.answers, strict=True) if a.prompt and b.prompt]
    if count := sum(a != b for a, b in pairs):
        yield f"Its prompt is not the first model's in {count:,} of the rows."
    changed = {name for name in ours | theirs if ours.get(name) != theirs.get(name)} - {"chat_template"}
    if changed:
        yield f"Its settings differ from the first model's in {', '.join(sorted(changed))}."
    elif other.maker == first.maker and (other.candidate.adapter_id or None) == first.candidate.adapter_id:
        yield "It has the same weights and settings as the first model."
