"""The input file. It is read through once before any work, so that a fault in its last line does not wait for hours."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, Self

from handrail.batch.answers import optional_keys
from handrail.batch.parquet import parquet_rows
from handrail.batch.rows import BatchError, Recipe, Row, folded
from handrail.batch.text_files import Fields, json_lines, starts_as_json, table
from handrail.protocols.parameters import PARAMETER_NAMES

Kind = Literal["jsonl", "csv", "parquet"]

MAX_COLUMNS = 1000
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
    path: Path
    kind: Kind
    recipe: Recipe
    stamp: tuple[int, int]
    digest: str
    count: int
    own_names: tuple[str, ...]  # of all the rows, in order of appearance; cut off just past MAX_COLUMNS
    optional_keys: frozenset[str]  # those that some reply will have

    @classmethod
    def survey(cls, path: Path, recipe: Recipe) -> Self:
        if not path.is_file():
            why = "is not a plain file, and resuming needs one" if path.exists() else "does not exist"
            raise BatchError(f"The input {path} {why}.")
        count, usable, fault = 0, False, None
        names: dict[str, None] = {}
        own: dict[str, None] = {}
        optional: set[str] = set()
        merged: list[range] = []
        try:
            stamp, kind = _stamp(path), _kind(path)
            with path.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            for count, (fields, problem) in enumerate(_fields(path, kind, recipe, merged.append), 1):
                row = recipe.row(count, fields, kind != "jsonl", problem)
                usable, fault = usable or recipe.fits(fields), fault or problem
                names |= dict.fromkeys(fields) if len(names) <= MAX_COLUMNS else {}
                own |= dict.fromkeys(row.own) if len(own) <= MAX_COLUMNS else {}
                optional |= optional_keys(row.payload)
        except OSError as error:
            raise BatchError(f"The input {path} cannot be read: {error.strerror}.") from None
        if count and not usable:
            why = f"has no usable row. The first {fault}" if fault and not names else recipe.misfit(names)
            raise BatchError(f"{path} {why}")
        if merged:
            spans = ", ".join(f"{lines[0]} to {lines[-1]}" for lines in merged[:5]) + " and more" * (len(merged) > 5)
            logger.warning(
                "%s: a quoted cell joins lines %s into one row. If they are rows of their own, put quotes around "
                'the cell that starts with a quote, and write each quote inside it as "".',
                path,
                spans,
            )
        if copied := sorted(own.keys() & PARAMETER_NAMES):
            logger.warning("%s: copied as data. To apply a parameter, put it in `parameters`.", ", ".join(copied))
        for name in own:
            if name not in PARAMETER_NAMES and (near := get_close_matches(folded(name[:60]), PARAMETER_NAMES, 1, 0.9)):
                logger.warning("%s: copied as data. Did you mean the parameter %s?", name[:60], near[0])
        return cls(path, kind, recipe, stamp, digest, count, tuple(own), frozenset(optional))

    def rows(self, skip: int = 0) -> Iterator[Row]:
        """Never a row from a file that has changed since the survey."""
        for number, (fields, fault) in enumerate(_fields(self.path, self.kind, self.recipe), 1):
            if number > skip:
                self.check_unchanged()
                yield self.recipe.row(number, fields, self.kind != "jsonl", fault)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise BatchError(f"The input {self.path} changed while the job ran. Put it back, and run the same command.")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _kind(path: Path) -> Kind:
    with path.open("rb") as stream:
        start = stream.read(32)
    for signatures, problem in _UNREADABLE.items():
        if start.startswith(signatures):
            raise BatchError(f"{path} {problem}")
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return "parquet"
    return _KINDS.get(path.suffix.lower()) or ("jsonl" if starts_as_json(path) else "csv")


def _fields(path: Path, kind: Kind, recipe: Recipe, merged: Callable[[range], None] = lambda _: None) -> Fields:
    if kind == "csv":
        return table(path, recipe, merged)
    return json_lines(path) if kind == "jsonl" else parquet_rows(path)
