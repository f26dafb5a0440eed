"""The types that the readers of all kinds of file share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from handrail.core.json_values import Json

Kind = Literal["jsonl", "json", "csv", "xlsx", "parquet", "arrow"]
# A row's fields as they are in the file, and what is wrong with the row, if anything.
Record = tuple[Json, str | None]
Records = Iterator[Record]
# Gets the numbers of lines that a quote has joined into one row, perhaps by mistake.
OnJoined = Callable[[range], None]


@dataclass(frozen=True, slots=True)
class DataFile:
    """One file of rows, with all that is needed to read it the same way again."""

    name: str  # what messages call it
    path: Path
    kind: Kind
    is_gzip: bool = False
    encoding: str = "utf-8"
    sheet: str | None = None
    decodes_json: bool = True  # whether values of Arrow's JSON type are parsed, or left as text
    owner: object = field(default=None, compare=False)  # if the file is temporary, it lasts as long as this object

    def __str__(self) -> str:
        return self.name

    @property
    def is_table(self) -> bool:
        """Whether all rows have the same columns, which JSON's rows need not."""
        return self.kind not in ("jsonl", "json")

    @property
    def is_untyped(self) -> bool:
        """Whether every cell is read as text."""
        return self.kind in ("csv", "xlsx")


class WantedColumns(Protocol):
    """Tells the reader of a table how to recognise the header, which need not be the first line."""

    def fits(self, names: Iterable[str]) -> bool:
        """Return whether these names include the prompt's column under one of its usual or given names."""

    def fits_layout(self, names: Iterable[str]) -> bool:
        """Return whether these are the columns of a known layout. Words such as `text` may also be mere cells."""

    def misfit(self, names: Iterable[str]) -> str:
        """Return why a file with these columns has no prompts, worded to follow the file's name."""
