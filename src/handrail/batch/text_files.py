"""JSON Lines and CSV as people save them. Each reader yields a row's fields, and what is wrong with it, if anything."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from handrail.batch.rows import BatchError, Json, Recipe, folded
from handrail.batch.values import parse_json
from handrail.core.errors import InputError
from handrail.core.validation import brief

Fields = Iterator[tuple[Json, str | None]]

MAX_ROW = 16_000_000  # characters
HEADER_LINES = 50  # how far down the header may be
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 20
_QUOTE_ADVICE = 'Put quotes around the whole cell, and write each quote inside it as "".'
# UTF-32's marks come first, since one of them starts as one of UTF-16's does.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def json_lines(path: Path) -> Fields:
    first = True
    for line in filter(None, map(str.strip, _lines(path))):
        try:
            if _UNDECODED.search(line):
                raise InputError("row", "is not UTF-8 text. Save the file as UTF-8.")
            value = parse_json(line, "row")
            if not isinstance(value, dict):
                raise InputError("row", f'should be an object such as {{"inputs": "Hello"}}; got {brief(value)}.')
        except InputError as error:
            if first and (line in ("[", "{") or line.replace(" ", "").startswith("[{")):
                raise BatchError(
                    f"{path} is one JSON value, and JSON Lines has an object on each line. "
                    "Convert it: `jq -c '.[]'` does so for a list, and `jq -c .` for objects."
                ) from None
            yield {}, str(error)
        else:
            yield value, None
        first = False


class _Header(NamedTuple):
    place: int  # the lines above it
    delimiter: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def table(path: Path, recipe: Recipe, merged: Callable[[range], None]) -> Fields:
    """`merged` is given the numbers of lines that were read as one row, and may have been meant as several."""
    csv.field_size_limit(MAX_ROW)
    lines = _decoded_lines(path)
    head = list(islice(lines, HEADER_LINES))
    if not any(map(str.strip, head)):
        return
    header = _find_header(path, head, recipe)
    names, delimiter = header.names, header.delimiter
    if twice := [name for name, count in Counter(map(folded, names)).items() if name and count > 1]:
        raise BatchError(f"{path} has several columns named {brief(twice[0])}. Rename all but one.")
    spaced = any(name.startswith(" ") for name in next(csv.reader(head[header.place :], delimiter=delimiter))[1:])
    records = _records(path, chain(head[header.place :], lines), header, spaced, merged)
    sample = list(islice(records, _SAMPLE_ROWS))
    if _end_in_delimiters(sample, len(names)):
        names = [*names, *[""] * (len(sample[0]) - len(names))]
    for cells in chain(sample, records):
        yield _named(names, cells, delimiter) if cells else ({}, f"row: has a stray quote. {_QUOTE_ADVICE}")


def _records(
    path: Path, lines: Iterable[str], header: _Header, spaced: bool, merged: Callable[[range], None]
) -> Iterator[list[str]]:
    """The cells of each row below the header, and none for a row with a stray quote."""
    place, delimiter, names = header
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    tsv = delimiter == "\t" or path.suffix.lower() == ".tsv"  # many of its writers quote nothing
    with suppress(csv.Error):  # the header, which is known already
        next(reader)
    while True:
        first = place + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            if place + reader.line_num > first:  # it took other lines with it, so nobody can say where the rows are
                raise BatchError(f"{path} has a quote on line {first:,} that is not closed. {_QUOTE_ADVICE}") from None
            yield []
            continue
        if cells is None:
            return
        span = range(first, place + reader.line_num + 1)
        if len(span) > 1 and (tsv or _look_like_rows(delimiter.join(cells), header)):
            merged(span)
        # Joined files repeat the header. In a single column, that could as well be a prompt.
        if any(map(str.strip, cells)) and not (len(names) > 1 and [cell.strip() for cell in cells] == names):
            yield cells


def _look_like_rows(text: str, header: _Header) -> bool:
    widths = {line.count(header.delimiter) + 1 for line in text.split("\n") if line}
    return widths == {len(header.names)} and header.width > 1 and f"{header.delimiter} " not in text


def _end_in_delimiters(rows: list[list[str]], width: int) -> bool:
    """Some exporters end every row but the header so. A comma in a sentence differs: it has a space after it."""
    return len(rows) > 1 and all(
        len(row) == len(rows[0]) > width and not any(row[width:]) and not any(cell.startswith(" ") for cell in row)
        for row in rows
    )


def _named(names: list[str], cells: list[str], delimiter: str) -> tuple[Json, str | None]:
    pairs = enumerate(zip(names, chain(cells, [""] * len(names)), strict=False), 1)
    fields = {name or f"column_{place}": cell for place, (name, cell) in pairs if name or cell.strip()}
    named = max(place for place, name in enumerate(names, 1) if name)
    # Even an empty cell too many is a fault: a stray delimiter may have pushed it there.
    if len(cells) <= len(names) and not any(map(str.strip, cells[named:])):
        return fields, None
    advice = f"Put quotes around a cell that holds {brief(delimiter)}."
    return fields, f"row: has {len(cells)} cells, and the header has {named}. {advice}"


def _find_header(path: Path, head: list[str], recipe: Recipe) -> _Header:
    """The first line that has the prompt's column. That name alone is a title, if a wider table with it follows."""
    splits = [
        _Header(place, delimiter, [name.strip() for name in next(_rows(head[place:], delimiter), [])])
        for place, line in enumerate(head)
        if line.strip()
        for delimiter in (_NO_DELIMITER, *(each for each in _DELIMITERS if each in line))
    ]
    splits.sort(key=lambda split: (split.place, -split.width))
    fitting = [split for split in splits if recipe.fits(split.names)]
    if not fitting:
        shown = next((split for split in splits if split.width > 1), splits[0])
        raise BatchError(f"{path} {recipe.misfit(filter(None, shown.names))}")
    if fitting[0].width > 1:
        return fitting[0]
    return next((split for split in fitting if split.width > 1 and _heads_a_table(split, head)), fitting[0])


def _heads_a_table(header: _Header, head: list[str]) -> bool:
    """Whether most rows below it have as many cells."""
    _, *below = filter(None, _rows(head[header.place :], header.delimiter))
    return 2 * sum(len(row) == len(header.names) for row in below) > len(below)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Up to the first that cannot be read."""
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _decoded_lines(path: Path) -> Iterator[str]:
    """Older code pages cannot be told apart, and a wrong guess would change the prompts."""
    for number, line in enumerate(_lines(path), 1):
        if _UNDECODED.search(line):
            raise BatchError(f"{path} is not UTF-8 text, from line {number:,}. Save it as CSV UTF-8.")
        yield line


def _lines(path: Path) -> Iterator[str]:
    """Every kind of line end becomes a newline, inside quotes too."""
    with path.open("rb") as stream:
        encoding = _encoding(stream.read(4))
    with path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8" else "strict") as stream:
        try:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
                if len(line) > MAX_ROW:
                    raise BatchError(f"Line {number:,} of {path} is over the limit of {MAX_ROW:,} characters.")
                # Joined files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
                yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            raise BatchError(f"{path} starts as {encoding.upper()} and is not. Save it as UTF-8.") from None


def _encoding(start: bytes) -> str:
    unmarked: dict[tuple[bool, ...], str] = {(False, True) * 2: "utf-16-le", (True, False) * 2: "utf-16-be"}
    marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
    return next(marked, None) or unmarked.get(tuple(byte == 0 for byte in start), "utf-8")


def starts_as_json(path: Path) -> bool:
    return next(filter(None, map(str.strip, _lines(path))), "").startswith(("{", "[{"))
