"""Renders a report's sections on a terminal, or as one HTML file.

Any string here may hold a model's or a dataset's text, so each renderer escapes all of them.
"""

import html
from collections.abc import Iterable
from importlib.resources import files

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from handrail.core.terminal import printable
from handrail.reports.section import Cell, Section, shorten

_TERMINAL_TEXT, _PAGE_TEXT = 240, 4000
_STYLES = {"": "", "good": "green", "bad": "red", "dim": "dim"}


def print_sections(sections: Iterable[Section], console: Console) -> None:
    def text(given: Cell | str, most: int = _TERMINAL_TEXT) -> Text:
        cell = _as_cell(given)
        return Text(_visible(cell.text, most).replace("\n", "\\n"), _STYLES[cell.tone])

    for section in sections:
        if not section.of_terminal:
            continue
        console.print(Text.assemble("\n", text(section.title), style="bold"))
        if section.rows:
            table = Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", padding=(0, 1, 0, 0)
            )
            for place, name in enumerate(section.header):
                is_number = place and section.layout != "texts"
                table.add_column(text(name), justify="right" if is_number else "left", overflow="fold")
            for row in section.rows:
                table.add_row(*map(text, row))
            console.print(table)
        for sentence in section.sentences:
            console.print(text(sentence, _PAGE_TEXT), soft_wrap=not console.is_terminal)


def to_page(command: str, headline: str, title: str, sections: Iterable[Section], chart: str = "") -> str:
    """Return a command's report as one HTML page. `chart` is markup for the top of it, and is not escaped.

    It has no script and fetches nothing, and its Content-Security-Policy forbids both.
    """
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    title = _escaped(title)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f'<meta name="viewport" content="width=device-width"><title>{title}</title>\n<style>{style}</style>\n'
        f"<header><p>handrail {command}</p><h1>{_escaped(headline)}</h1><p>{title}</p></header>{chart}\n"
        f"{''.join(map(_html_section, sections))}</html>\n"
    )


def _html_section(section: Section) -> str:
    body = "".join(_element("p", sentence) for sentence in section.sentences)
    if section.rows:
        header = "".join(_element("th", name) for name in section.header)
        rows = "".join(f"<tr>{''.join(map(_html_cell, row, section.header))}</tr>\n" for row in section.rows)
        table = f'<table class="{section.layout}"><thead><tr>{header}</thead>\n{rows}</table>'
        body = f"<div>{table}</div>{body}"
    opened = " open" if section.of_terminal else ""
    return f"<details{opened}><summary>{_escaped(section.title)}</summary>{body}</details>\n"


def _html_cell(cell: Cell | str, column: str) -> str:
    """Return a table cell with its column's name in `data-column`, which a narrow screen shows above the cell."""
    return _element("td", cell, f' data-column="{_escaped(column)}"')


def _element(tag: str, given: Cell | str, attributes: str = "") -> str:
    cell, bar = _as_cell(given), ""
    if cell.bar:
        bar = '<span class="bar" style="--low:{:.1%};--high:{:.1%};--value:{:.1%}"></span>'.format(*cell.bar)
    return f"""<{tag}{attributes}{cell.tone and f' class="{cell.tone}"'}>{_escaped(cell.text)}{bar}</{tag}>"""


def _escaped(text: str) -> str:
    return html.escape(_visible(text, _PAGE_TEXT))


def _visible(text: str, most: int) -> str:
    return printable(shorten(text, most))


def _as_cell(given: Cell | str) -> Cell:
    return Cell(given) if isinstance(given, str) else given
