"""Draws records from all over a data set, which is often sorted by task, in bounded time and memory."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from handrail.data.dataset import DataSet
from handrail.data.files.arrow_files import block_starts, read_arrow
from handrail.data.files.base import DataFile, Record, WantedColumns
from handrail.data.files.json_files import spread_json_lines
from handrail.data.files.kinds import read_records
from handrail.data.files.text import MAX_ROW, open_bytes

T = TypeVar("T")
Numbered = tuple[int, Record]

_PLACES = 16  # how many files, or blocks of a file, are visited
# Where a file can only be read from the top, no more than this is parsed.
_MAX_ROWS, _MAX_CHARACTERS = 20_000, 1 << 25
# JSON Lines of this size is quicker to skip through than to parse. Counting lines takes about a second for a gigabyte.
_SKIP_FROM_BYTES, _SKIP_UNTIL_BYTES = 1 << 21, 1 << 31


def spread_records(data: DataSet, wanted: WantedColumns, count: int) -> Iterator[tuple[DataFile, int, Record]]:
    """Yield about `count` records in order, each with its file and its number there. They are the same each time."""
    files = evenly(data.files, _PLACES)
    for file in files:
        for number, record in _from_file(file, wanted, -(-count // len(files)), 1 / len(files)):
            yield file, number, record


def draw_from_top(records: Iterable[Record], count: int) -> list[Numbered]:
    """Return `count` of the first records with their numbers, as from a file that can only be read from the top."""
    return _draw(enumerate(records, 1), count, 1)


def evenly(items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of the items, at even distances."""
    return list(items) if len(items) <= count else [items[len(items) * index // count] for index in range(count)]


def _from_file(file: DataFile, wanted: WantedColumns, count: int, share: float) -> Iterable[Numbered]:
    if _can_skip_through(file):
        return spread_json_lines(file, count, int(_SKIP_UNTIL_BYTES * share))
    if file.kind not in ("parquet", "arrow"):
        return _draw(enumerate(read_records(file, wanted), 1), count, share)
    *starts, total = block_starts(file)
    starts, drawn = evenly(sorted(set(starts) - {total}), _PLACES), []
    for start, stop in zip(starts, [*starts[1:], total], strict=False):
        part = (stop - start) / total
        records = enumerate(islice(read_arrow(file, start), stop - start), start + 1)
        drawn += _draw(records, -(-count * (stop - start) // total), share * part)
    return drawn


def _can_skip_through(file: DataFile) -> bool:
    if file.kind != "jsonl" or file.is_gzip or not file.encoding.startswith("utf-8"):
        return False
    with open_bytes(file) as stream:
        return file.path.stat().st_size > _SKIP_FROM_BYTES and stream.readline(MAX_ROW).endswith(b"\n")


def _draw(records: Iterable[Numbered], count: int, share: float) -> list[Numbered]:
    """Return a reservoir sample of as many records as this `share` of the limits allows reading."""
    chance, characters = random.Random(0), 0
    drawn: list[Numbered] = []
    for index, record in enumerate(records):
        characters += len(str(record))
        if index < count:
            drawn.append(record)
        elif index > share * _MAX_ROWS or characters > share * _MAX_CHARACTERS:
            break
        elif (place := chance.randrange(index + 1)) < count:
            drawn[place] = record
    return sorted(drawn, key=lambda record: record[0])
