"""The content of a report, as sections of sentences and tables that the terminal and the HTML page both render."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from handrail.core.json_values import Json
from handrail.evaluation.matching import Rule
from handrail.evaluation.statistics import LEVEL
from handrail.repo.folder import some
from handrail.reports.section import Cell, Section, shorten

TERMINAL_ROWS, PAGE_ROWS = 10, 1000
_INTERVAL = f"{1 - LEVEL:.0%} interval"
_SHOWN_SETTING = 400  # characters
_HEADED_LABELS = 6  # with more labels than this, a confusion matrix numbers its columns to stay narrow


def sections(results: Json, most: int, figures_last: bool = False) -> Iterator[Section]:
    """Return the report's non-empty sections, with up to `most` rows in each list of examples.

    `figures_last` is for a terminal, where the end of the output is what stays in sight.
    """
    models = results["models"]
    figures = [_summary(results), _own_prompt(results), _agreement(results), _verdicts(results)]
    figures.append(Section("Notes", sentences=results["notes"]))
    errors = [Cell(f"{name}: {error}", "bad") for name, error in results["not_measured"].items()]
    figures.append(Section("Not measured", sentences=errors))
    breakdowns = [_by_field(models, most * 3), *(_confusion(model, model is models[0]) for model in models)]
    breakdowns += [_changed_fields(each, most * 3) for each in results["comparisons"] if _has_unscored(results)]
    changes = (_changes(results, place, most) for place in range(1, len(models)))
    rows = [_failures(results, most), *changes, _wrong(results, most)]
    if (prompt := results["first_prompt"]) is not None:
        rows.append(Section("The first prompt, as the model saw it", sentences=[prompt], of_terminal=False))
    ordered = [*reversed(rows), *breakdowns, *figures] if figures_last else [*figures, *breakdowns, *rows]
    return (section for section in ordered if section and (section.rows or section.sentences))


def _summary(results: Json) -> Section:
    models = results["models"]
    optional = {
        "parses": ("Parses", ".1%"),
        "loss": ("Loss", ".4f"),
        "rows_per_second": ("Rows/s", ",.1f"),
        "tokens_per_second": ("Tokens/s", ",.1f"),
    }
    shown = {key: column for key, column in optional.items() if any(model[key] is not None for model in models)}
    rows = [
        [
            model["model"],
            *(_accuracy(model, results["best"]) if results["scored"] else ()),
            Cell(f"{model['failed']:,}", "bad" if model["failed"] else "dim"),
            *(_figure(model[key], form) for key, (_, form) in shown.items()),
        ]
        for model in models
    ]
    others = ["Failed", *(name for name, _ in shown.values())]
    if not results["scored"]:
        return Section(f"Replies to {_rows(results['rows'])}", ["Model", *others], rows, layout="figures")
    rule = f"A reply is right if {Rule(results['match']).description}. A row that failed counts as wrong."
    title = f"Accuracy on {_rows(results['scored'])}"
    if _has_unscored(results):
        title += f" with a label, of {results['rows']:,}"
    return Section(title, ["Model", "Accuracy", _INTERVAL, "Right", *others], rows, [Cell(rule, "dim")], "figures")


def _accuracy(model: Json, best: str | None) -> list[Cell | str]:
    share = Cell(f"{model['accuracy']:.1%}", "good" if model["model"] == best else "")
    return [share, _interval(model["accuracy"], *model["interval"]), f"{model['correct']:,}"]


def _interval(share: float, low: float, high: float) -> Cell:
    return Cell(f"{low:.1%}–{high:.1%}", bar=(low, high, share))


def _has_unscored(results: Json) -> bool:
    return bool(results["scored"] < results["rows"])


def _agreement(results: Json) -> Section | None:
    """Return the section on how often the models agree, which is shown if some rows have no label."""
    if not _has_unscored(results):
        return None
    rows: list[list[Cell | str]] = [
        [
            each["model"],
            f"{each['agreement']:.1%}",
            _interval(each["agreement"], *each["agreement_interval"]),
            f"{each['rows']:,}",
            f"{len(each['changed']):,}",
        ]
        for each in results["comparisons"]
        if each["rows"]
    ]
    header = ["Model", "Agreement", _INTERVAL, "Both answered", "Changed"]
    sentence = f"Replies are compared by --match {results['match']}. Agreement does not say which model is better."
    return Section(f"Agreement with {results['model']}", header, rows, [Cell(sentence, "dim")], "figures")


def _changed_fields(comparison: Json, most: int) -> Section:
    fields = comparison["changed_fields"]
    rows = [[name, f"{len(own):,}", f"{len(own) / comparison['rows']:.1%}"] for name, own in fields.items()]
    title = f"Fields that changed with {comparison['model']}"
    return Section(title, ["Field", "Rows", "Share"], rows[:most], _more(len(rows), most), "figures")


def _own_prompt(results: Json) -> Section:
    """Return the section that sets the callers' accuracy beside the one that the rows' own prompt gives."""
    title = "The rows bring a prompt that callers do not get"
    if not (own := results["own_prompt"]):
        return Section(title)
    kinds = {"system_prompt": "system prompt", "prompt_template": "markup", "instruction": "instruction"}
    brought = {setting: kind for setting, kind in kinds.items() if own[setting] is not None}
    fix = "run `handrail bundle` with --data" if "instruction" in brought else f"set {' and '.join(brought)}"
    failed = f", and {_rows(own['failed'])} failed" if own["failed"] else ""
    with_own = f"With the rows' own {' and '.join(brought.values())}"
    if results["scored"]:
        effect = Cell(
            f"Callers who send only the question get {results['accuracy']:.1%} from {results['model']}. "
            f"{with_own}, it gets {own['accuracy']:.1%}{failed}.",
            "bad" if own["accuracy"] > results["accuracy"] else "",
        )
    else:
        share = _figure(own["agreement"], ".1%")
        effect = Cell(f"{with_own}, {results['model']} gives the reply that callers get in {share} of rows{failed}.")
    sentences: list[Cell | str] = [
        effect,
        *(f"The rows' {kind} is {shorten(own[setting], _SHOWN_SETTING)!r}." for setting, kind in brought.items()),
        f"To give it to callers, {fix}. If your callers send it themselves, give --as-written.",
    ]
    return Section(title, sentences=sentences)


def _verdicts(results: Json) -> Section:
    shown = [each for each in results["comparisons"] if results["scored"] or not each["rows"]]
    sentences = [_verdict(each, results["scored"]) for each in shown]
    if tested := sum(each["verdict"] is not None for each in results["comparisons"]):
        correction = ", with Holm's correction for several models" if tested > 1 else ""
        sentences.append(Cell(f"By McNemar's exact test{correction}.", "dim"))
    return Section(f"Against {results['model']}", sentences=sentences)


def no_verdict(comparison: Json) -> str:
    row = "row with a label" if comparison["rows"] else "row"
    return f"{comparison['model']} has no verdict, because no {row} was answered by both models."


def _verdict(comparison: Json, total: int) -> Cell:
    name, verdict, compared = comparison["model"], comparison["verdict"], comparison["scored"]
    if verdict is None:
        return Cell(no_verdict(comparison))
    gained, lost, p = len(comparison["gained"]), len(comparison["lost"]), comparison["adjusted_p_value"]
    scope = f"On the {_rows(compared)} of {total:,} that both models answered, " if compared < total else ""
    counts = f"It fixes {_rows(gained)} and breaks {lost:,}"
    chance = "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
    if verdict != "unclear":
        lead = f"{scope}{name} is {verdict}, by {100 * abs(comparison['difference']):.1f} points"
        return Cell(f"{lead}. {counts}. That is more than chance ({chance}).", "good" if verdict == "better" else "bad")
    if gained or lost:
        return Cell(f"{scope}{name} is not clearly different. {counts}. That could be chance ({chance}).")
    return Cell(f"{scope}{name} gets the same rows right.")


def _by_field(models: list[Json], most: int) -> Section:
    fields = models[0]["fields"] or {}
    names = sorted(fields, key=lambda name: fields[name]["accuracy"])
    rows = [
        [name, f"{fields[name]['rows']:,}", *(f"{model['fields'][name]['accuracy']:.1%}" for model in models)]
        for name in names[:most]
    ]
    header = ["Field", "Rows", *(model["model"] for model in models)]
    return Section("Accuracy by field, worst first", header, rows, _more(len(names), most), "figures")


def _confusion(model: Json, is_first: bool) -> Section | None:
    if not (table := model["confusion"]):
        return None
    labels, counts = table["labels"], table["counts"]
    numbered = len(labels) > _HEADED_LABELS
    names = [str(place) if numbered else label for place, label in enumerate(labels, 1)]
    names += [f"({name})" for name in table["columns"][len(labels) :]]
    shown = [place for place in range(len(names)) if place < len(labels) or any(line[place] for line in counts)]
    rows = [
        [
            f"{own + 1} {label}" if numbered else label,
            *(Cell(f"{line[at]:,}", "dim" if not line[at] else "good" if at == own else "bad") for at in shown),
            *(_figure(score[name], ".0%") for name in ("precision", "recall")),
        ]
        for own, (label, line, score) in enumerate(zip(labels, counts, table["scores"], strict=True))
    ]
    header = ["Expected ↓ Reply →", *(names[place] for place in shown), "Precision", "Recall"]
    f1 = Cell(f"Macro F1: {table['macro_f1']:.3f}.", "dim")
    return Section(f"Labels of {model['model']}", header, rows, [f1], "matrix", of_terminal=is_first)


def _failures(results: Json, most: int) -> Section:
    numbers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for example in results["examples"]:
        errors = [reply["error"] for reply in example["replies"]]
        names = ["all"] if errors[1:] and len(set(errors)) == 1 else [model["model"] for model in results["models"]]
        for name, error in zip(names, errors, strict=False):
            if error:
                numbers[name, error].append(example["row"])
    rows: list[list[Cell | str]] = [
        [
            ", ".join(map(str, own[:5])) + (f" and {len(own) - 5:,} more" if len(own) > 5 else ""),
            name,
            Cell(error, "bad"),
        ]
        for (name, error), own in numbers.items()
    ]
    failed = {number for own in numbers.values() for number in own}
    return Section(
        f"Rows that failed ({len(failed):,})", ["Rows", "Model", "Error"], rows[:most], _more(len(rows), most)
    )


def _changes(results: Json, place: int, most: int) -> Section:
    """Return the section of rows that the model at index `place` answered differently from the first model.

    Gained and lost rows are interleaved, so that a short list shows both.
    """
    found = results["comparisons"][place - 1]
    turns = sorted((rank, number) for kind in ("lost", "gained") for rank, number in enumerate(found[kind]))
    numbers = list(dict.fromkeys([*(number for _, number in turns), *found["reworded"], *found["changed"]]))
    rows = [_example(results, results["examples"][number - 1], (0, place)) for number in numbers[:most]]
    header = ["Row", "Prompt", *(["Expected"] if results["scored"] else []), results["model"], found["model"]]
    title = f"Rows that changed with {found['model']} ({len(numbers):,})"
    return Section(title, header, rows, _more(len(numbers), most))


def _wrong(results: Json, most: int) -> Section:
    firsts = ((each, each["replies"][0]) for each in results["examples"])
    wrong = [each for each, reply in firsts if reply["correct"] is False and not reply["error"]]
    rows = [_example(results, each, (0,)) for each in wrong[:most]]
    header, alone = ["Row", "Prompt", "Expected", "Reply"], not results["comparisons"]
    title = f"Wrong replies of {results['model']} ({len(wrong):,})"
    return Section(title, header, rows, _more(len(wrong), most), of_terminal=alone)


def _example(results: Json, example: Json, places: Sequence[int]) -> list[Cell | str]:
    replies = (_reply(example["replies"][place]) for place in places)
    expected = [example["expected"] or ""] if results["scored"] else []
    return [str(example["row"]), example["prompt"], *expected, *replies]


def _reply(reply: Json) -> Cell:
    if reply["correct"] is None:
        return Cell(reply["text"] or "(empty)")
    if reply["correct"]:
        return Cell(f"✓ {reply['text']}", "good")
    if not reply["text"]:
        return Cell("✗ (empty)", "bad")
    fields = f"({some(reply['wrong_fields'])}) " if reply["wrong_fields"] else ""
    return Cell(f"✗ {fields}{reply['text']}", "bad")


def _more(count: int, most: int) -> list[Cell]:
    fuller = "--html and --json have" if most < PAGE_ROWS else "--json has"
    return [Cell(f"And {count - most:,} more. {fuller} the rest.", "dim")] if count > most else []


def _figure(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"
