"""The output's two formats. Each can tell a whole record from one that a kill cut short."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from handrail.batch.answers import OPTIONAL_KEYS, REPLY_KEYS
from handrail.batch.rows import BatchError, Json, Row
from handrail.batch.source import MAX_COLUMNS, Source
from handrail.batch.values import plain

NUMBER = "input_row"
_RESERVED = frozenset({NUMBER, "error", *REPLY_KEYS, *OPTIONAL_KEYS})
_NOT_WRITTEN = (".parquet", ".xlsx", ".xls", ".tsv", ".gz", ".zip", ".zst", ".arrow")
# Some readers of JSON Lines split at these as well.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff\u200b]*[-=+@－＝＋＠]")
_NUMERAL = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


class Format(Protocol):
    header: bytes

    def encode(self, row: Row, reply: Json) -> bytes: ...

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole records after the header."""

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        """Its row's number and whether it is an error; None if it is not a record of ours."""


def format_for(path: Path, source: Source) -> Format:
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise BatchError(f"The output cannot be a {suffix} file. End its name in .jsonl or .csv.")
    return Csv(source) if suffix == ".csv" else JsonLines()


def _record(row: Row, reply: Json) -> Json:
    own = {_own_name(name): value for name, value in row.own.items()}
    return {NUMBER: row.number, **plain(own | reply, finite=True)}


def _own_name(name: str) -> str:
    """One more prefix for a name that has some already, so that no two names meet."""
    return f"source_{name}" if re.sub("^(source_)*", "", name) in _RESERVED else name


class JsonLines:
    header = b""

    def encode(self, row: Row, reply: Json) -> bytes:
        text = json.dumps(_record(row, reply), ensure_ascii=False).translate(_LINE_BREAKS)
        return text.encode(errors="backslashreplace") + b"\n"  # which is JSON's own escape for a lone surrogate

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(record), dict):
                return fields.get(NUMBER), "error" in fields
        return None


class Csv:
    def __init__(self, source: Source) -> None:
        if len(source.own_names) > MAX_COLUMNS:
            raise BatchError(f"The rows have over {MAX_COLUMNS:,} different fields, too many for CSV. Write .jsonl.")
        optional = (key for key in OPTIONAL_KEYS if key in source.optional_keys)
        self._columns = (NUMBER, *map(_own_name, source.own_names), *REPLY_KEYS, *optional, "error")
        self.header = "\ufeff".encode() + _line(self._columns)  # without the mark, Excel assumes an old code page

    def encode(self, row: Row, reply: Json) -> bytes:
        return _line(map(_record(row, reply).get, self._columns))

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Quotes come in pairs, so a line that ends after an even number of them ends a record."""
        parts, quotes = [], 0
        for line in lines:
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(parts)
                parts = []

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        # The number comes first and the error last, and the cells between may be too large for the csv module.
        number, _, rest = record.partition(b",")
        if not (number.isdigit() and len(number) < 20 and rest.endswith(b"\r\n")):
            return None
        return int(number), not rest.endswith(b",\r\n")


def _line(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: object) -> str:
    if value is None:
        return ""
    text = _UNWRITABLE.sub("\ufffd", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return f"'{text}" if _FORMULA.match(text) and not _NUMERAL.fullmatch(text) else text
