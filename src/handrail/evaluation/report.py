"""The results as sections of sentences and tables, shown on a terminal or as one HTML file.

Any string here may hold a model's or a dataset's text, so each renderer makes all of them inert.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from handrail.batch.rows import Json
from handrail.evaluation.matching import Rule
from handrail.evaluation.statistics import LEVEL
from handrail.loading.repo import some

Tone = Literal["", "good", "bad", "dim"]

TERMINAL_ROWS, PAGE_ROWS = 10, 1000
_TERMINAL_TEXT, _PAGE_TEXT = 240, 4000
_HEADED_LABELS = 6  # more of them would make a confusion table too wide, so they are numbered
_STYLES = {"": "", "good": "green", "bad": "red", "dim": "dim"}
# Control codes, marks that reorder or hide text, and halves of surrogate pairs.
_INVISIBLE = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class _Cell:
    text: str
    tone: Tone = ""
    bar: tuple[float, float, float] | None = None  # an interval's ends, and the value between them


@dataclass(frozen=True, slots=True)
class _Section:
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[_Cell | str]] = ()
    sentences: Sequence[_Cell | str] = ()
    figures: bool = False  # the columns after the first hold numbers
    of_terminal: bool = True  # else it is only on the page, and folded there


def print_report(results: Json, console: Console) -> None:
    def text(given: _Cell | str, most: int = _TERMINAL_TEXT) -> Text:
        cell = _as_cell(given)
        return Text(_visible(cell.text, most).replace("\n", "\\n"), _STYLES[cell.tone])

    for section in _sections(results, TERMINAL_ROWS, figures_last=True):
        if not section.of_terminal:
            continue
        console.print(Text.assemble("\n", text(section.title), style="bold"))
        if section.rows:
            table = Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", padding=(0, 1, 0, 0)
            )
            for place, name in enumerate(section.header):
                table.add_column(text(name), justify="right" if place and section.figures else "left", overflow="fold")
            for row in section.rows:
                table.add_row(*map(text, row))
            console.print(table)
        for sentence in section.sentences:
            console.print(text(sentence, _PAGE_TEXT), soft_wrap=not console.is_terminal)


def to_html(results: Json) -> str:
    """It has no script and fetches nothing, and its policy allows neither."""
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    title = _escaped(f"{results['model']} on {results['data']}")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f'<meta name="viewport" content="width=device-width"><title>{title}</title>\n<style>{style}</style>\n'
        f"<header><p>handrail eval</p><h1>{results['accuracy']:.1%}</h1><p>{title}</p></header>\n"
        f"{''.join(map(_html_section, _sections(results, PAGE_ROWS)))}</html>\n"
    )


def _html_section(section: _Section) -> str:
    body = "".join(_element("p", sentence) for sentence in section.sentences)
    if section.rows:
        header = "".join(_element("th", name) for name in section.header)
        rows = "".join(f"<tr>{''.join(_element('td', cell) for cell in row)}</tr>\n" for row in section.rows)
        table = (
            f'<table class="{"figures" if section.figures else "texts"}"><thead><tr>{header}</thead>\n{rows}</table>'
        )
        body = f"<div>{table}</div>{body}"
    opened = " open" if section.of_terminal else ""
    return f"<details{opened}><summary>{_escaped(section.title)}</summary>{body}</details>\n"


def _element(tag: str, given: _Cell | str) -> str:
    cell, bar = _as_cell(given), ""
    if cell.bar:
        bar = '<span class="bar" style="--low:{:.1%};--high:{:.1%};--value:{:.1%}"></span>'.format(*cell.bar)
    return f"""<{tag}{cell.tone and f' class="{cell.tone}"'}>{_escaped(cell.text)}{bar}</{tag}>"""


def _escaped(text: str) -> str:
    return html.escape(_visible(text, _PAGE_TEXT))


def _visible(text: str, most: int) -> str:
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text[:most]) + "…" * (len(text) > most)


def _as_cell(given: _Cell | str) -> _Cell:
    return _Cell(given) if isinstance(given, str) else given


def _sections(results: Json, most: int, figures_last: bool = False) -> Iterator[_Section]:
    """The figures come last on a terminal, where that is what stays in sight."""
    models = results["models"]
    figures = [_summary(results), *_verdicts(results), _Section("Notes", sentences=results["notes"])]
    errors = [_Cell(f"{name}: {error}", "bad") for name, error in results["not_measured"].items()]
    figures.append(_Section("Not measured", sentences=errors))
    breakdowns = [_by_field(models, most * 3), *(_confusion(model, model is models[0]) for model in models)]
    changes = (_changes(results, place, most) for place in range(1, len(models)))
    rows = [_failures(results, most), *changes, _wrong(results, most)]
    if (prompt := results["first_prompt"]) is not None:
        rows.append(_Section("The first prompt, as the model saw it", sentences=[prompt], of_terminal=False))
    ordered = [*reversed(rows), *breakdowns, *figures] if figures_last else [*figures, *breakdowns, *rows]
    return (section for section in ordered if section and (section.rows or section.sentences))


def _summary(results: Json) -> _Section:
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
            _Cell(f"{model['accuracy']:.1%}", "good" if model["model"] == results["ranking"][0] and models[1:] else ""),
            _Cell("{:.1%}–{:.1%}".format(*model["interval"]), bar=(*model["interval"], model["accuracy"])),
            f"{model['correct']:,}",
            _Cell(f"{model['failed']:,}", "bad" if model["failed"] else "dim"),
            *(_figure(model[key], form) for key, (_, form) in shown.items()),
        ]
        for model in models
    ]
    header = [
        "Model",
        "Accuracy",
        f"{1 - LEVEL:.0%} interval",
        "Right",
        "Failed",
        *(name for name, _ in shown.values()),
    ]
    rule = f"A reply is right if {Rule(results['match']).description}. A row that failed counts as wrong."
    return _Section(f"Accuracy on {_rows(results['rows'])}", header, rows, [_Cell(rule, "dim")], figures=True)


def _verdicts(results: Json) -> Iterator[_Section]:
    sentences = []
    for each in results["comparisons"]:
        name, gained, lost, p = each["model"], len(each["gained"]), len(each["lost"]), each["adjusted_p_value"]
        counts = f"It fixes {_rows(gained)} and breaks {lost:,}"
        chance = "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
        if each["verdict"] != "unclear":
            verdict = f"{name} is {each['verdict']}, by {100 * abs(each['difference']):.1f} points. {counts}."
            tone: Tone = "good" if each["verdict"] == "better" else "bad"
            sentences.append(_Cell(f"{verdict} That is more than chance ({chance}).", tone))
        elif gained or lost:
            sentences.append(_Cell(f"{name} is not clearly different. {counts}. That could be chance ({chance})."))
        else:
            sentences.append(_Cell(f"{name} gets the same rows right."))
    if sentences:
        method = "By McNemar's exact test" + ", with Holm's correction for several models" * (len(sentences) > 1)
        yield _Section(f"Against {results['model']}", sentences=[*sentences, _Cell(f"{method}.", "dim")])


def _by_field(models: list[Json], most: int) -> _Section:
    fields = models[0]["fields"] or {}
    names = sorted(fields, key=lambda name: fields[name]["accuracy"])
    rows = [
        [name, f"{fields[name]['rows']:,}", *(f"{model['fields'][name]['accuracy']:.1%}" for model in models)]
        for name in names[:most]
    ]
    header = ["Field", "Rows", *(model["model"] for model in models)]
    return _Section("Accuracy by field, worst first", header, rows, _more(len(names), most), figures=True)


def _confusion(model: Json, is_first: bool) -> _Section | None:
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
            *(_Cell(f"{line[at]:,}", "dim" if not line[at] else "good" if at == own else "bad") for at in shown),
            *(_figure(score[name], ".0%") for name in ("precision", "recall")),
        ]
        for own, (label, line, score) in enumerate(zip(labels, counts, table["scores"], strict=True))
    ]
    header = ["Expected ↓ Reply →", *(names[place] for place in shown), "Precision", "Recall"]
    f1 = _Cell(f"Macro F1: {table['macro_f1']:.3f}.", "dim")
    return _Section(f"Labels of {model['model']}", header, rows, [f1], figures=True, of_terminal=is_first)


def _failures(results: Json, most: int) -> _Section:
    numbers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for example in results["examples"]:
        errors = [reply["error"] for reply in example["replies"]]
        names = ["all"] if errors[1:] and len(set(errors)) == 1 else [model["model"] for model in results["models"]]
        for name, error in zip(names, errors, strict=False):
            if error:
                numbers[name, error].append(example["row"])
    rows: list[list[_Cell | str]] = [
        [", ".join(map(str, own[:5])) + f" and {len(own) - 5:,} more" * (len(own) > 5), name, _Cell(error, "bad")]
        for (name, error), own in numbers.items()
    ]
    return _Section("Rows that failed", ["Rows", "Model", "Error"], rows[:most], _more(len(rows), most))


def _changes(results: Json, place: int, most: int) -> _Section:
    """Those that were gained and lost take turns, so that a short list has both."""
    found = results["comparisons"][place - 1]
    turns = sorted((rank, number) for kind in ("lost", "gained") for rank, number in enumerate(found[kind]))
    numbers = [*(number for _, number in turns), *found["reworded"]]
    rows = [_example(results["examples"][number - 1], (0, place)) for number in numbers[:most]]
    header = ["Row", "Prompt", "Expected", results["model"], found["model"]]
    return _Section(f"Rows that changed with {found['model']}", header, rows, _more(len(numbers), most))


def _wrong(results: Json, most: int) -> _Section:
    wrong = [each for each in results["examples"] if not (each["replies"][0]["correct"] or each["replies"][0]["error"])]
    rows = [_example(each, (0,)) for each in wrong[:most]]
    header, alone = ["Row", "Prompt", "Expected", "Reply"], not results["comparisons"]
    return _Section(f"Wrong replies of {results['model']}", header, rows, _more(len(wrong), most), of_terminal=alone)


def _example(example: Json, places: Sequence[int]) -> list[_Cell | str]:
    replies = (_reply(example["replies"][place]) for place in places)
    return [str(example["row"]), example["prompt"], example["expected"] or "", *replies]


def _reply(reply: Json) -> _Cell:
    if reply["correct"]:
        return _Cell(f"✓ {reply['text']}", "good")
    if not reply["text"]:
        return _Cell("✗ (failed)" if reply["error"] else "✗ (empty)", "bad")
    fields = f"({some(reply['wrong_fields'])}) " if reply["wrong_fields"] else ""
    return _Cell(f"✗ {fields}{reply['text']}", "bad")


def _more(count: int, most: int) -> list[_Cell]:
    fuller = "--html and --json have" if most < PAGE_ROWS else "--json has"
    return [_Cell(f"And {count - most:,} more. {fuller} the rest.", "dim")] if count > most else []


def _figure(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
