"""The header of a table, and how its cells get their names. CSV files and workbooks share this."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.files.base import DataFile, WantedColumns
from handrail.data.rows import folded

HEADER_LINES = 50  # the header must be within this many lines of the top


class Header(NamedTuple):
    place: int  # the number of lines above the header
    names: list[str]
    delimiter: str = ""

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def is_repeated_in(self, cells: Sequence[str]) -> bool:
        """Return whether a row repeats the header, as in joined files. With one column, it could be a prompt."""
        return len(self.names) > 1 and [cell.strip() for cell in cells] == self.names


def fitting_headers(file: DataFile, lines: Sequence[Header], wanted: WantedColumns) -> list[Header]:
    """Return those of the table's first lines that could be its header, or raise BatchError if none could."""
    fitting = [
        line
        for line in lines
        if wanted.fits(line.names) or (wanted.fits_layout(line.names) and _starts_a_table(line, lines))
    ]
    if not fitting:
        shown = next((line for line in lines if line.width > 1), lines[0])
        raise BatchError(f"{file} {wanted.misfit(filter(None, shown.names))}")
    return fitting


def check_names(file: DataFile, header: Header) -> None:
    if twice := [name for name, count in Counter(map(folded, header.names)).items() if name and count > 1]:
        raise BatchError(f"{file} has several columns named {brief(twice[0])}. Rename all but one.")


def cells_by_name(names: Sequence[str], cells: Sequence[str]) -> Json:
    """Return a row's cells by column name. A filled cell in a column without a name is named for its place."""
    pairs = enumerate(zip(names, chain(cells, [""] * len(names)), strict=False), 1)
    return {name or f"column_{place}": cell for place, (name, cell) in pairs if name or cell.strip()}


def _starts_a_table(line: Header, lines: Sequence[Header]) -> bool:
    """Return whether a line is the top of a table, and not a row in which some cell happens to be a word like `text`.

    The lines directly above it must be narrower, as titles are. A lone name must have no wider line above it at all.
    """
    above = [each for each in lines if each.place < line.place]
    if line.width == 1 and any(each.width > 1 for each in above):
        return False
    filled = {each.place for each in above if each.width}
    top = next((place for place in reversed(range(line.place)) if place not in filled), -1)
    return all(each.width < line.width for each in above if each.place > top)
