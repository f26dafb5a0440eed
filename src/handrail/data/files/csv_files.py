"""Reads CSV and TSV as spreadsheets and people write them."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from handrail.core.errors import BatchError
from handrail.core.validation import brief
from handrail.data.files.base import DataFile, OnJoined, Record, Records, WantedColumns
from handrail.data.files.tables import HEADER_LINES, Header, cells_by_name, check_names, fitting_headers
from handrail.data.files.text import MAX_ROW, UNDECODED, read_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 20
_QUOTE_ADVICE = 'Put quotes around the whole cell, and write each quote inside it as "".'


def read_csv(file: DataFile, wanted: WantedColumns, on_joined: OnJoined) -> Records:
    """Yield the fields of each row, with its error if it has one. The header and the delimiter are detected."""
    csv.field_size_limit(MAX_ROW)
    lines = _decoded_lines(file)
    head = list(islice(lines, HEADER_LINES))
    if not any(map(str.strip, head)):
        return
    header = _find_header(file, head, wanted)
    names, delimiter = header.names, header.delimiter
    check_names(file, header)
    spaced = any(name.startswith(" ") for name in next(csv.reader(head[header.place :], delimiter=delimiter))[1:])
    records = _records(file, chain(head[header.place :], lines), header, spaced, on_joined)
    sample = list(islice(records, _SAMPLE_ROWS))
    if _end_in_delimiters(sample, len(names)):
        names = [*names, *[""] * (len(sample[0]) - len(names))]
    for cells in chain(sample, records):
        yield _record(names, cells, delimiter) if cells else ({}, f"row: has a stray quote. {_QUOTE_ADVICE}")


def _records(
    file: DataFile, lines: Iterable[str], header: Header, spaced: bool, on_joined: OnJoined
) -> Iterator[list[str]]:
    """Yield the cells of each row below the header, or an empty list for a row with a stray quote."""
    place, _, delimiter = header
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    # Many TSV writers never quote, so a quote may be plain text.
    tsv = delimiter == "\t" or file.name.lower().endswith((".tsv", ".tsv.gz"))
    with suppress(csv.Error):  # skip the header, which is known already
        next(reader)
    while True:
        first = place + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            if place + reader.line_num > first:  # the quote swallowed later lines, so the rows' boundaries are lost
                raise BatchError(f"{file} has a quote on line {first:,} that is not closed. {_QUOTE_ADVICE}") from None
            yield []
            continue
        if cells is None:
            return
        span = range(first, place + reader.line_num + 1)
        if len(span) > 1 and (tsv or _look_like_rows(delimiter.join(cells), header)):
            on_joined(span)
        if any(map(str.strip, cells)) and not header.is_repeated_in(cells):
            yield cells


def _look_like_rows(text: str, header: Header) -> bool:
    """Return whether each line of a multi-line record has as many cells as the header, like a row of its own."""
    widths = {line.count(header.delimiter) + 1 for line in text.split("\n") if line}
    return widths == {len(header.names)} and header.width > 1 and f"{header.delimiter} " not in text


def _end_in_delimiters(rows: list[list[str]], width: int) -> bool:
    """Return whether every row ends in the same number of extra, empty cells, as some exporters write them.

    A cell that starts with a space rules that out, because it suggests an unquoted comma in a sentence.
    """
    return len(rows) > 1 and all(
        len(row) == len(rows[0]) > width and not any(row[width:]) and not any(cell.startswith(" ") for cell in row)
        for row in rows
    )


def _record(names: list[str], cells: list[str], delimiter: str) -> Record:
    """Return a row's cells by column name, and an error if it has more cells than the header."""
    fields = cells_by_name(names, cells)
    named = max(place for place, name in enumerate(names, 1) if name)
    # Even an empty cell too many is a fault: a stray delimiter may have pushed it there.
    if len(cells) <= len(names) and not any(map(str.strip, cells[named:])):
        return fields, None
    advice = f"Put quotes around a cell that holds {brief(delimiter)}."
    return fields, f"row: has {len(cells)} cells, and the header has {named}. {advice}"


def _find_header(file: DataFile, head: list[str], wanted: WantedColumns) -> Header:
    """Return the header, which is the first line that has the prompt's column under some delimiter.

    A line with that name alone is taken for a title, if a wider table with the same column follows.
    """
    lines = [
        Header(place, [name.strip() for name in next(_rows(head[place:], delimiter), [])], delimiter)
        for place, line in enumerate(head)
        if line.strip()
        for delimiter in (_NO_DELIMITER, *(each for each in _DELIMITERS if each in line))
    ]
    lines.sort(key=lambda line: (line.place, -line.width))
    fitting = fitting_headers(file, lines, wanted)
    if fitting[0].width > 1:
        return fitting[0]
    return next((line for line in fitting if line.width > 1 and _heads_a_table(line, head)), fitting[0])


def _heads_a_table(header: Header, head: list[str]) -> bool:
    """Return whether most rows below the header have as many cells as it has."""
    _, *below = filter(None, _rows(head[header.place :], header.delimiter))
    return 2 * sum(len(row) == len(header.names) for row in below) > len(below)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Yield CSV rows, and stop silently at the first that cannot be parsed."""
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _decoded_lines(file: DataFile) -> Iterator[str]:
    """Yield the file's lines, and raise BatchError at the first that is not in the file's encoding."""
    for number, line in enumerate(read_lines(file), 1):
        if UNDECODED.search(line):
            encoding = file.encoding.upper().removesuffix("-SIG")
            raise BatchError(f"{file} is not {encoding} text, from line {number:,}. Save it as CSV UTF-8.")
        yield line
