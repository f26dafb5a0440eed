"""Reads the input of `batch` and `eval`: JSON Lines, CSV, Parquet or a folder of images.

The whole input is read once before any work, so that an error in its last line is not found hours later.
"""

import csv
import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, Self

from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.images import IMAGE_COLUMNS, ImageFiles, list_folder
from handrail.data.rows import ADAPTER, ColumnMapping, Row, folded, optional_keys, parse_value, plain
from handrail.protocols.handler import PARAMETER_NAMES

Kind = Literal["jsonl", "csv", "parquet", "folder"]
# What a reader yields: a row's fields, and what is wrong with it, if anything.
Fields = Iterator[tuple[Json, str | None]]

MAX_COLUMNS = 1000
MAX_ROW = 16_000_000  # characters
HEADER_LINES = 50  # the header must be within this many lines of the top
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 20
_QUOTE_ADVICE = 'Put quotes around the whole cell, and write each quote inside it as "".'
_UNDECODED = re.compile("[\udc80-\udcff]")
_KINDS: dict[str, Kind] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_UNREADABLE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or an archive. Save the sheet as CSV UTF-8, or unpack it.",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "is compressed. Unpack it.",
    (b"ARROW1", b"\xff\xff\xff\xff"): "is an Arrow file. Save it as Parquet.",
    (b"version https://git-lfs",): "is a Git LFS pointer, and not the data. Run `git lfs pull`.",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    """An input file or folder, with what `survey` found by reading all of it."""

    path: Path
    kind: Kind
    mapping: ColumnMapping
    stamp: tuple[int, int]  # the file's size and modification time, to detect a change
    digest: str
    count: int
    # The columns copied to the output, in order of appearance; cut off just past MAX_COLUMNS.
    own_names: tuple[str, ...]
    optional_keys: frozenset[str]  # the optional keys, such as `details`, that some row's reply will have
    adapter_ids: frozenset[str]  # the adapters that rows name; cut off just past MAX_COLUMNS
    images: ImageFiles | None
    image_column: str | None  # None if no row has an image
    files: tuple[str, ...]  # the images' paths, if the input is a folder

    @classmethod
    def survey(cls, path: Path, mapping: ColumnMapping, images: ImageFiles | None = None) -> Self:
        """Read the whole input once, and return its Source.

        Raise BatchError if it is unusable, and warn of likely mistakes. The digest also covers the images' contents,
        because different images often have the same file names.
        """
        if not (path.is_file() or (images and path.is_dir())):
            why = "is not a plain file, and resuming needs one" if path.exists() else "does not exist"
            raise BatchError(f"The input {path} {why}.")
        count, usable, fault = 0, False, None
        names: dict[str, None] = {}
        own: dict[str, None] = {}
        optional: set[str] = set()
        adapter_ids: set[str] = set()
        merged: list[range] = []
        image_column, first_unread, unread, read = None, "", 0, 0
        try:
            stamp, kind = _stamp(path), _kind(path)
            if files := _list_images(path) if kind == "folder" else ():
                digest = hashlib.sha256(json.dumps(files).encode())
            else:
                with path.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256")
            for count, (fields, problem) in enumerate(_fields(path, kind, mapping, files, merged.append), 1):
                row = mapping.row(count, fields, kind != "jsonl", problem)
                usable, fault = usable or mapping.fits(fields), fault or problem
                names |= dict.fromkeys(fields) if len(names) <= MAX_COLUMNS else {}
                own |= dict.fromkeys(row.own) if len(own) <= MAX_COLUMNS else {}
                optional |= optional_keys(row.payload)
                if row.adapter_id and len(adapter_ids) <= MAX_COLUMNS:
                    adapter_ids.add(row.adapter_id)
                for cell in row.images:
                    assert images
                    image_column = image_column or row.image_column
                    try:
                        digest.update(images.digest(cell, row.image_column))
                        read += 1
                    except InputError as error:
                        unread, first_unread = unread + 1, first_unread or f"The first is in row {count:,}: {error}"
        except OSError as error:
            raise BatchError(f"The input {path} cannot be read: {error.strerror}.") from None
        if count and not usable:
            why = f"has no usable row. The first {fault}" if fault and not names else mapping.misfit(names)
            raise BatchError(f"{path} {why}")
        if unread and not read:
            off = "" if files else " If the column is only data, give --image-column ''."
            raise BatchError(f"{path}: none of the images can be read. {first_unread}{off}")
        if unread:
            logger.warning("%s: %d of the images cannot be read, so their rows fail. %s", path, unread, first_unread)
        if merged:
            spans = ", ".join(f"{lines[0]} to {lines[-1]}" for lines in merged[:5])
            spans += " and more" if len(merged) > 5 else ""
            logger.warning(
                "%s: a quoted cell joins lines %s into one row. If they are rows of their own, put quotes around "
                'the cell that starts with a quote, and write each quote inside it as "".',
                path,
                spans,
            )
        if copied := sorted(own.keys() & PARAMETER_NAMES - {*mapping.fields, ADAPTER}):
            logger.warning("%s: copied as data. To apply a parameter, put it in `parameters`.", ", ".join(copied))
        for name in (name for name in own if folded(name) != ADAPTER):
            if name not in PARAMETER_NAMES and (near := get_close_matches(folded(name[:60]), PARAMETER_NAMES, 1, 0.9)):
                logger.warning("%s: copied as data. Did you mean the parameter %s?", name[:60], near[0])
        found = (count, tuple(own), frozenset(optional), frozenset(adapter_ids), images, image_column, files)
        return cls(path, kind, mapping, stamp, digest.hexdigest(), *found)

    def rows(self, skip: int = 0) -> Iterator[Row]:
        """Return an iterator over the rows after the first `skip`, with their images read into their payloads."""
        rows = self.rows_as_written(skip)
        return map(self.images.attach, rows) if self.images else rows

    def rows_as_written(self, skip: int = 0) -> Iterator[Row]:
        """Yield the rows after the first `skip`, without reading their images.

        Raise BatchError if the file has changed since `survey` read it.
        """
        for number, (fields, fault) in enumerate(_fields(self.path, self.kind, self.mapping, self.files), 1):
            if number > skip:
                self.check_unchanged()
                yield self.mapping.row(number, fields, self.kind != "jsonl", fault)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise BatchError(f"The input {self.path} changed while the job ran. Put it back, and run the same command.")


def _stamp(path: Path) -> tuple[int, int]:
    """Return a file's size and modification time, or (0, 0) for a folder.

    A folder's images are listed only once, so files may be added to it, as the output often is.
    """
    status = path.stat()
    return (0, 0) if path.is_dir() else (status.st_size, status.st_mtime_ns)


def _list_images(folder: Path) -> tuple[str, ...]:
    images, others = list_folder(folder)
    if not images:
        raise BatchError(
            f"The input {folder} is a folder with no images. Give a file of prompts, or a folder of images."
        )
    if others:
        shown = ", ".join(map(brief, others[:3])) + (" and more" if len(others) > 3 else "")
        logger.info("%s: %d images. Passed over, as they are none: %s.", folder, len(images), shown)
    return tuple(images)


def _kind(path: Path) -> Kind:
    if path.is_dir():
        return "folder"
    with path.open("rb") as stream:
        start = stream.read(32)
    for signatures, problem in _UNREADABLE.items():
        if start.startswith(signatures):
            raise BatchError(f"{path} {problem}")
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return "parquet"
    if path.suffix.lower() in _KINDS:
        return _KINDS[path.suffix.lower()]
    first_line = next(filter(None, map(str.strip, _lines(path))), "")
    return "jsonl" if first_line.startswith(("{", "[{")) else "csv"


def _fields(
    path: Path,
    kind: Kind,
    mapping: ColumnMapping,
    files: Sequence[str],
    merged: Callable[[range], None] = lambda _: None,
) -> Fields:
    if kind == "folder":
        return _read_folder(files)
    if kind == "csv":
        return _read_csv(path, mapping, merged)
    return _read_json_lines(path) if kind == "jsonl" else _read_parquet(path)


def _read_folder(files: Sequence[str]) -> Fields:
    """Yield a row for each image. If there are subfolders, add a `folder` column, since they often name a label."""
    nested = any("/" in name for name in files)
    for name in files:
        yield {IMAGE_COLUMNS[0]: name} | ({"folder": PurePosixPath(name).parent.name} if nested else {}), None


def _lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8, UTF-16 or UTF-32 file. Every line ending becomes a line feed, inside quotes too."""
    with path.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    # Bad UTF-8 is let through as surrogates, so that a reader can say which line has it.
    with path.open(encoding=encoding, errors="surrogateescape" if "utf-8" in encoding else "strict") as stream:
        try:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
                if len(line) > MAX_ROW:
                    raise BatchError(f"Line {number:,} of {path} is over the limit of {MAX_ROW:,} characters.")
                # Concatenated files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
                yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            raise BatchError(f"{path} starts as {encoding.upper()} and is not. Save it as UTF-8.") from None


def _read_json_lines(path: Path) -> Fields:
    first = True
    for line in filter(None, map(str.strip, _lines(path))):
        try:
            if _UNDECODED.search(line):
                raise InputError("row", "is not UTF-8 text. Save the file as UTF-8.")
            value = parse_value(line, "row")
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


def _read_parquet(path: Path) -> Fields:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise BatchError(f"{path} is Parquet, which needs pyarrow: pip install 'handrail[parquet]'.") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                # Times are cast to strings, because their Python type depends on whether pandas is installed.
                columns = [
                    (column.cast("string") if pyarrow.types.is_temporal(column.type) else column).to_pylist()
                    for column in batch.columns
                ]
                names = batch.schema.names
                for cells in zip(*columns, strict=True):
                    yield plain(dict(zip(names, cells, strict=True))), None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise BatchError(f"{path} cannot be read as Parquet ({str(error).strip()[:200]}). Save it again.") from None


class _Header(NamedTuple):
    place: int  # the number of lines above the header
    delimiter: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def _read_csv(path: Path, mapping: ColumnMapping, merged: Callable[[range], None]) -> Fields:
    """Yield the fields of each CSV row, with its error if it has one.

    The header and the delimiter are detected. `merged` is called with the numbers of any lines that a quote joined into
    one row, perhaps by mistake.
    """
    csv.field_size_limit(MAX_ROW)
    lines = _decoded_lines(path)
    head = list(islice(lines, HEADER_LINES))
    if not any(map(str.strip, head)):
        return
    header = _find_header(path, head, mapping)
    names, delimiter = header.names, header.delimiter
    if twice := [name for name, count in Counter(map(folded, names)).items() if name and count > 1]:
        raise BatchError(f"{path} has several columns named {brief(twice[0])}. Rename all but one.")
    spaced = any(name.startswith(" ") for name in next(csv.reader(head[header.place :], delimiter=delimiter))[1:])
    records = _records(path, chain(head[header.place :], lines), header, spaced, merged)
    sample = list(islice(records, _SAMPLE_ROWS))
    if _end_in_delimiters(sample, len(names)):
        names = [*names, *[""] * (len(sample[0]) - len(names))]
    for cells in chain(sample, records):
        yield _cells_by_name(names, cells, delimiter) if cells else ({}, f"row: has a stray quote. {_QUOTE_ADVICE}")


def _records(
    path: Path, lines: Iterable[str], header: _Header, spaced: bool, merged: Callable[[range], None]
) -> Iterator[list[str]]:
    """Yield the cells of each row below the header, or an empty list for a row with a stray quote."""
    place, delimiter, names = header
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    # Many TSV writers never quote, so a quote may be plain text.
    tsv = delimiter == "\t" or path.suffix.lower() == ".tsv"
    with suppress(csv.Error):  # skip the header, which is known already
        next(reader)
    while True:
        first = place + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            if place + reader.line_num > first:  # the quote swallowed later lines, so the rows' boundaries are lost
                raise BatchError(f"{path} has a quote on line {first:,} that is not closed. {_QUOTE_ADVICE}") from None
            yield []
            continue
        if cells is None:
            return
        span = range(first, place + reader.line_num + 1)
        if len(span) > 1 and (tsv or _look_like_rows(delimiter.join(cells), header)):
            merged(span)
        # Skip the headers that concatenated files repeat. With a single column, such a line could be a prompt.
        if any(map(str.strip, cells)) and not (len(names) > 1 and [cell.strip() for cell in cells] == names):
            yield cells


def _look_like_rows(text: str, header: _Header) -> bool:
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


def _cells_by_name(names: list[str], cells: list[str], delimiter: str) -> tuple[Json, str | None]:
    """Return a row's cells by column name, and an error if it has more cells than the header."""
    pairs = enumerate(zip(names, chain(cells, [""] * len(names)), strict=False), 1)
    fields = {name or f"column_{place}": cell for place, (name, cell) in pairs if name or cell.strip()}
    named = max(place for place, name in enumerate(names, 1) if name)
    # Even an empty cell too many is a fault: a stray delimiter may have pushed it there.
    if len(cells) <= len(names) and not any(map(str.strip, cells[named:])):
        return fields, None
    advice = f"Put quotes around a cell that holds {brief(delimiter)}."
    return fields, f"row: has {len(cells)} cells, and the header has {named}. {advice}"


def _find_header(path: Path, head: list[str], mapping: ColumnMapping) -> _Header:
    """Return the header, which is the first line that has the prompt's column under some delimiter.

    A line with that name alone is taken for a title, if a wider table with the same column follows.
    """
    splits = [
        _Header(place, delimiter, [name.strip() for name in next(_rows(head[place:], delimiter), [])])
        for place, line in enumerate(head)
        if line.strip()
        for delimiter in (_NO_DELIMITER, *(each for each in _DELIMITERS if each in line))
    ]
    splits.sort(key=lambda split: (split.place, -split.width))
    fitting = [split for split in splits if mapping.fits(split.names)]
    if not fitting:
        shown = next((split for split in splits if split.width > 1), splits[0])
        raise BatchError(f"{path} {mapping.misfit(filter(None, shown.names))}")
    if fitting[0].width > 1:
        return fitting[0]
    return next((split for split in fitting if split.width > 1 and _heads_a_table(split, head)), fitting[0])


def _heads_a_table(header: _Header, head: list[str]) -> bool:
    """Return whether most rows below the header have as many cells as it has."""
    _, *below = filter(None, _rows(head[header.place :], header.delimiter))
    return 2 * sum(len(row) == len(header.names) for row in below) > len(below)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Yield CSV rows, and stop silently at the first that cannot be parsed."""
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _decoded_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines, and raise BatchError at the first that is not valid UTF-8.

    Legacy code pages cannot be told apart, and a wrong guess would change the prompts.
    """
    for number, line in enumerate(_lines(path), 1):
        if _UNDECODED.search(line):
            raise BatchError(f"{path} is not UTF-8 text, from line {number:,}. Save it as CSV UTF-8.")
        yield line
