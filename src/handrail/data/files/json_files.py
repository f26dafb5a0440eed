"""Reads JSON Lines, and JSON files that hold a list of rows."""

from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import MAX_DEPTH
from handrail.core.validation import brief
from handrail.data.files.base import DataFile, Record, Records
from handrail.data.files.text import MAX_ROW, UNDECODED, open_bytes, open_text, read_lines
from handrail.data.rows import parse_value, plain

_BLOCK = 1 << 16


def read_json_lines(file: DataFile) -> Records:
    return map(_parse_line, filter(None, map(str.strip, read_lines(file))))


def spread_json_lines(file: DataFile, count: int, max_bytes: int) -> Iterator[tuple[int, Record]]:
    """Yield up to `count` numbered lines at even distances within the first `max_bytes` of a plain UTF-8 file.

    The lines in between are only counted, which is far quicker than parsing them.
    """
    size, number = min(file.path.stat().st_size, max_bytes), 0
    with open_bytes(file) as stream:
        for offset in (size * index // count for index in range(count)):
            if stream.tell() < offset:
                while (left := offset - stream.tell()) > 0 and (block := stream.read(min(left, _BLOCK))):
                    number += block.count(b"\n")
                number += stream.readline(MAX_ROW).endswith(b"\n")  # the rest of the line that the offset is in
            line = stream.readline(MAX_ROW)
            if text := line.decode("utf-8-sig", "surrogateescape").strip():
                yield number + 1, _parse_line(text)
            number += line.endswith(b"\n")


def read_json(file: DataFile) -> Records:
    """Yield the items of a JSON list, or else a series of indented objects, without holding the whole file."""
    import ijson

    count = 0
    with open_text(file) as start:
        is_list = start.read(_BLOCK).lstrip().startswith("[")
    with open_text(file) as stream:
        try:
            for value in ijson.items(_Utf8Reader(stream), "item" if is_list else "", multiple_values=True):
                try:
                    yield _as_record(plain(_with_floats(value)))
                except RecursionError:
                    yield {}, f"row: is nested deeper than the limit of {MAX_DEPTH} levels."
                count += 1
        except UnicodeEncodeError:
            raise BatchError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            why = str(error).partition("\n")[0][:100]
            fix = "Mend it, or save the rows as JSON Lines, in which a bad row fails alone and NaN is allowed."
            raise BatchError(f"{file} is not valid JSON after row {count:,} ({brief(why)}). {fix}") from None


class _Utf8Reader:
    """Gives a text stream as UTF-8, which is the only encoding that ijson reads."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(size).removesuffix("\x1a").encode()  # DOS ends a file with Ctrl-Z


def _with_floats(value: Any) -> Any:
    """Replace ijson's decimals with floats. Its own option for that refuses integers of over 64 bits."""
    if isinstance(value, dict):
        return {name: _with_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_floats, value))
    return float(value) if isinstance(value, Decimal) else value


def _parse_line(line: str) -> Record:
    if not line.isascii() and UNDECODED.search(line):
        return {}, "row: is not UTF-8 text. Save the file as UTF-8."
    try:
        return _as_record(parse_value(line, "row"))
    except InputError as error:
        return {}, str(error)


def _as_record(value: object) -> Record:
    if isinstance(value, dict):
        return value, None
    return {}, f'row: should be an object such as {{"inputs": "Hello"}}; got {brief(value)}.'
