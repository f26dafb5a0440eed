"""How a row and its reply are written as JSON Lines or CSV, and how a written record is recognised again."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from handrail.bulk.answers import request_id
from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.data.rows import OPTIONAL_KEYS, REPLY, REPLY_KEYS, TOOL_CALLS, Row, find_key, plain
from handrail.data.source import MAX_COLUMNS, Source

NUMBER = "input_row"
_BATCH_ID = "batch_req_"
_RESERVED = frozenset({NUMBER, "error", *REPLY_KEYS, *OPTIONAL_KEYS})
_NOT_WRITTEN = (".parquet", ".xlsx", ".xls", ".tsv", ".gz", ".zip", ".zst", ".arrow")
# Some readers of JSON Lines split at these as well.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff\u200b]*[-=+@－＝＋＠]")
_NUMERAL = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


class FileFormat(Protocol):
    """A file format for a job's output. It can tell a whole record from one that a killed job left unfinished."""

    header: bytes

    def encode(self, row: Row, reply: Json) -> bytes: ...

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each complete record in `lines`, which are the file's lines after the header."""

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        """Return a record's row number and whether it holds an error, or None if Handrail did not write it."""


def format_for(path: Path, source: Source, reply_keys: Sequence[str] = REPLY_KEYS) -> FileFormat:
    """Return the format that the output's suffix asks for. `reply_keys` are a reply's keys under the settings."""
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise BatchError(f"The output cannot be a {suffix} file. End its name in .jsonl or .csv.")
    if source.mapping.is_openai_batch:
        if suffix == ".csv":
            raise BatchError(f"{source.data} is an OpenAI Batch file, whose output is JSON Lines. Write .jsonl.")
        return OpenAIBatchLines()
    keys = (*reply_keys, *(key for key in (*OPTIONAL_KEYS, TOOL_CALLS) if key in source.optional_keys))
    return Csv(source, keys) if suffix == ".csv" else JsonLines(keys)


def _record(row: Row, reply: Json, keys: Collection[str]) -> Json:
    own = {_own_name(name, keys): value for name, value in row.own.items()}
    return {NUMBER: None, **plain(own | reply, finite=True)} | {NUMBER: row.number}


def _own_name(name: str, keys: Collection[str]) -> str:
    """Return an input column's name in the output, with `source_` in front if it would clash with a reply's key.

    A name such as `source_error` gets one more prefix too, so that no two columns end up with the same name.
    """
    bare = re.sub("^(source_)*", "", name) if name.startswith("source_") else name
    return f"source_{name}" if bare in _RESERVED or bare in keys or name in keys else name


class JsonLines:
    header = b""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        self._keys = keys

    def encode(self, row: Row, reply: Json) -> bytes:
        return _json_line(_record(row, reply, {*self._keys, *reply}))

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(record), dict):
                return fields.get(NUMBER), "error" in fields
        return None


class OpenAIBatchLines(JsonLines):
    """The output of OpenAI's Batch API. A line's `id` holds its row's number.

    A request that was refused has its error in the response's body. A line that was no request has it under `error`.
    """

    def encode(self, row: Row, reply: Json) -> bytes:
        response, error = None, None
        if "body" in reply:
            response = {"status_code": reply["status_code"], "request_id": request_id(row), "body": reply["body"]}
        else:
            error = {"code": "invalid_request", "message": reply["error"]}
        own = dict(row.own)
        custom_id = own.pop(find_key(own, "custom_id") or "custom_id", None)
        line = {"id": f"{_BATCH_ID}{row.number}", "custom_id": custom_id, "response": response, "error": error}
        return _json_line(plain(line | {_own_name(name, line): value for name, value in own.items()}, finite=True))

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            line = json.loads(record)
            failed = line["error"] is not None or line["response"]["status_code"] != 200
            return int(line["id"].removeprefix(_BATCH_ID)), failed
        return None


def _json_line(record: Json) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    text = text if text.isascii() else text.translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"  # this gives JSON's own escape for a lone surrogate


class Csv:
    def __init__(self, source: Source, keys: Sequence[str] = REPLY_KEYS) -> None:
        if len(source.own_names) > MAX_COLUMNS:
            raise BatchError(f"The rows have over {MAX_COLUMNS:,} different fields, too many for CSV. Write .jsonl.")
        self._keys = keys
        self._columns = (NUMBER, *(_own_name(name, keys) for name in source.own_names), *keys, "error")
        # Without a byte-order mark, Excel assumes a legacy code page.
        self.header = "\ufeff".encode() + _line(self._columns)

    def encode(self, row: Row, reply: Json) -> bytes:
        # The header has no columns for these keys.
        if REPLY in self._keys and not reply.keys() <= {*self._keys, "error"}:
            reply = {REPLY: reply, "error": reply.get("error")}
        return _line(map(_record(row, reply, self._keys).get, self._columns))

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each complete record.

        Quotes come in pairs, so a record ends at a line end after an even number of them.
        """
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
    """Return a value as a CSV cell, with an apostrophe before text that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = _UNWRITABLE.sub("\ufffd", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return f"'{text}" if _FORMULA.match(text) and not _NUMERAL.fullmatch(text) else text
