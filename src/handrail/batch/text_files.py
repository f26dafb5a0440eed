"""JSON Lines and CSV as people save them. Each reader yields a row's fields, and what is wrong with it, if anything."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from handrail.batch.rows import BatchError, Json, Recipe, folded
from handrail.batch.values import parse_json
from handrail.core.errors import InputError
from handrail.core.validation import brief

Fields = Iterator[tuple[Json, str | None]]

MAX_ROW = 16_000_000  # characters
HEADER_LINES = 50  # how far down the header may be
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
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


def table(path: Path, recipe: Recipe) -> Fields:
    csv.field_size_limit(MAX_ROW)
    lines = _decoded_lines(path)
    head = list(islice(lines, HEADER_LINES))
    if not any(map(str.strip, head)):
        return
    place, delimiter = _find_header(path, head, recipe)
    reader = csv.reader(chain(head[place:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [name.strip() for name in next(reader)]
    if twice := [name for name, count in Counter(map(folded, names)).items() if name and count > 1]:
        raise BatchError(f"{path} has several columns named {brief(twice[0])}. Rename all but one.")
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            advice = 'Put quotes around the whole cell, and write each quote inside it as "".'
            if reader.line_num > line:  # it took other lines with it, so nobody can say where the rows are
                raise BatchError(f"{path} has a quote on line {place + line:,} that is not closed. {advice}") from None
            yield {}, f"row: has a stray quote. {advice}"
            continue
        if cells is None:
            return
        # Joined files repeat the header. In a single column, that could as well be a prompt.
        if any(map(str.strip, cells)) and not (len(names) > 1 and [cell.strip() for cell in cells] == names):
            yield _named(names, cells, delimiter)


def _named(names: list[str], cells: list[str], delimiter: str) -> tuple[Json, str | None]:
    pairs = enumerate(zip(names, chain(cells, [""] * len(names)), strict=False), 1)
    fields = {name or f"column_{place}": cell for place, (name, cell) in pairs if name or cell.strip()}
    named = max(place for place, name in enumerate(names, 1) if name)
    if not any(map(str.strip, cells[named:])):
        return fields, None
    advice = f"Put quotes around a cell that holds {brief(delimiter)}."
    return fields, f"row: has {len(cells)} cells, and the header has {named}. {advice}"


def _find_header(path: Path, head: list[str], recipe: Recipe) -> tuple[int, str]:
    """The header is the first line that has the prompt's column under some delimiter. A title may say the same word."""
    splits = [
        (place, delimiter, _cells(head[place:], delimiter))
        for place, line in enumerate(head)
        if line.strip()
        for delimiter in (_NO_DELIMITER, *(each for each in _DELIMITERS if each in line))
    ]
    fitting = [split for split in splits if recipe.fits(split[2])]
    near = [split for split in fitting if split[0] <= fitting[0][0] + 3]
    place, delimiter, names = max(near or splits, key=lambda split: _width(split[2]), default=(0, "", []))
    if not near:
        # Cells of data can split further than the header does, so the first line that splits at all is shown.
        names = next((split[2] for split in splits if _width(split[2]) > 1), splits[0][2])
        raise BatchError(f"{path} {recipe.misfit(filter(None, map(str.strip, names)))}")
    return place, delimiter


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return []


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
