"""Reads Excel workbooks. Every cell becomes text, as it would if the sheet were saved as CSV."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

from handrail.core.errors import BatchError
from handrail.core.validation import brief
from handrail.data.files.base import DataFile, Records, WantedColumns
from handrail.data.files.tables import HEADER_LINES, Header, cells_by_name, check_names, fitting_headers


def find_sheets(file: DataFile, wanted: WantedColumns) -> dict[str, bool]:
    """Return the name of each visible sheet that is not empty, and whether it has the wanted columns."""
    sheets = {}
    with _opened(file) as book:
        for sheet in book.worksheets:
            head = list(islice(_rows(sheet), HEADER_LINES))
            if sheet.sheet_state == "visible" and any(map(any, head)):
                sheets[sheet.title] = False
                with suppress(BatchError):
                    sheets[sheet.title] = bool(_find_header(file, head, wanted))
    return sheets


def read_sheet(file: DataFile, wanted: WantedColumns) -> Records:
    with _opened(file) as book:
        rows = _rows(book[file.sheet])
        head = list(islice(rows, HEADER_LINES))
        header = _find_header(file, head, wanted)
        check_names(file, header)
        for cells in chain(head[header.place + 1 :], rows):
            if any(map(str.strip, cells)) and not header.is_repeated_in(cells):
                yield cells_by_name([*header.names, *[""] * (len(cells) - len(header.names))], cells), None


@contextmanager
def _opened(file: DataFile) -> Iterator[Any]:
    """Open a workbook for streaming. A formula gives the value that was saved with it, and nothing is computed."""
    try:
        import openpyxl
    except ImportError:
        raise BatchError(f"{file} is a workbook, which needs openpyxl: pip install 'handrail[excel]'.") from None
    # It warns of styles and other parts that it cannot keep, none of which hold a cell's value.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    try:
        with (
            file.path.open("rb") as stream,
            closing(openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)) as book,
        ):
            yield book
    except BatchError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers of zip and XML raise
        fix = "Save it again as .xlsx, or unpack it if it is an archive."
        raise BatchError(f"{file} cannot be read as a workbook ({brief(str(error))}). {fix}") from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    """Yield each row's cells as text, without the empty cells at its end."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs write a size that is too small
    for values in sheet.iter_rows(values_only=True):
        cells = [unescape(value).replace("\r\n", "\n") if isinstance(value, str) else _text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _text(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"  # Excel's own precision
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)


def _find_header(file: DataFile, head: list[list[str]], wanted: WantedColumns) -> Header:
    """Return the first row that has the wanted columns. A lone name is taken for a title, if a wider row fits too."""
    lines = [Header(place, [name.strip() for name in cells]) for place, cells in enumerate(head) if any(cells)]
    fitting = fitting_headers(file, lines, wanted)
    return next((line for line in fitting if line.width > 1), fitting[0])
