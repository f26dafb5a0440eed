"""The input of `batch` and `eval`, which is read once before any work, so that no error in it is found hours later."""

import hashlib
import json
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Self

from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.core.terminal import printable
from handrail.core.validation import brief
from handrail.data.dataset import DataSet, open_dataset
from handrail.data.file_layout import FIRST_ROWS, with_file_layout
from handrail.data.files.base import DataFile
from handrail.data.images import ImageFiles
from handrail.data.layouts import CAPTURES, TEXT
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import ADAPTER, TOOL_CALLS, Row, folded, optional_keys
from handrail.protocols.handler import PARAMETER_NAMES

MAX_COLUMNS = 1000
Stamp = tuple[int, int] | None  # a file's size and modification time, or None if it is gone

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    """A data set, with what `survey` found by reading all of it. Its sets of names stop just past MAX_COLUMNS."""

    data: DataSet
    mapping: ColumnMapping
    stamps: dict[str, Stamp]  # by each file's name, to detect a change
    digest: str
    count: int
    layout: str | None  # the layout of the first usable row, unless a flag says where the prompt is
    names: tuple[str, ...]  # the file's columns, in order of appearance
    own_names: tuple[str, ...]  # the columns copied to the output
    used_names: frozenset[str]  # the columns that go into some row's request
    optional_keys: frozenset[str]  # the optional keys, such as `details`, that some row's reply will have
    adapter_ids: frozenset[str]  # the adapters that rows name
    images: ImageFiles | None
    image_column: str | None  # None if no row has an image

    @classmethod
    def survey(cls, data: DataSet | Path, mapping: ColumnMapping, images: ImageFiles | None = None) -> Self:
        """Read the whole input once, and return its Source.

        Raise BatchError if it is unusable, and warn of likely mistakes. The digest also covers the images' contents,
        because different images often have the same file names.
        """
        data = data if isinstance(data, DataSet) else open_dataset(data, mapping)
        stamps = {file.name: _stamp(file) for file in data.files}
        mapping = fitted(data, mapping)
        found = _Findings(mapping, images, _digest_of_files(data))
        found.read(data)
        names = tuple(found.names), tuple(found.own), frozenset(found.used)
        asked = frozenset(found.optional_keys), frozenset(found.adapter_ids)
        digest, column = found.digest.hexdigest(), found.image_column
        return cls(data, mapping, stamps, digest, found.count, found.layout, *names, *asked, images, column)

    @property
    def is_untyped(self) -> bool:
        return any(file.is_untyped for file in self.data.files)

    def describe(self, expected: Collection[str] | None = None) -> str:
        """Return one line that names the layout, the columns that are used, and those that are only data.

        `expected` is for `eval`, and names the columns that hold its expected replies.
        """
        layout = f" in the layout {self.layout!r}" if self.layout else ""
        sheet = "".join(f", sheet {brief(file.sheet)}" for file in self.data.files[:1] if file.sheet)
        others = [name for name in self.names if name not in self.used_names and name not in (expected or ())]
        lists = {
            "Used": [name for name in self.names if name in self.used_names],
            "Expected": expected,
            "Copied as data" if expected is None else "Not used": others,
        }
        line = f"{self.data}{sheet}: {self.count:,} {'row' if self.count == 1 else 'rows'}{layout}."
        if self.layout == TEXT.name and self.mapping.markups and not self.mapping.classifies:
            line += f" Replies start after {brief(self.mapping.markups[0].pieces[-1])}."
        return line + "".join(f" {title}: {_listed(names)}." for title, names in lists.items() if names)

    def rows(self, skip: int = 0) -> Iterator[Row]:
        """Return an iterator over the rows after the first `skip`, with their images read into their payloads."""
        rows = self.rows_as_written(skip)
        return map(self.images.attach, rows) if self.images else rows

    def rows_as_written(self, skip: int = 0) -> Iterator[Row]:
        """Yield the rows after the first `skip`, without reading their images.

        Raise BatchError if a file has changed since `survey` read it. A folder's images are listed only once, so files
        may be added to it, as the output often is.
        """
        for number, (file, (fields, fault)) in enumerate(self.data.records(self.mapping), 1):
            if number > skip:
                if file:
                    self._check_unchanged(file)
                yield self.mapping.row(number, fields, self.data.is_table(file), fault)
        for file in self.data.files:
            self._check_unchanged(file)

    def _check_unchanged(self, file: DataFile) -> None:
        if _stamp(file) != self.stamps[file.name]:
            raise BatchError(f"The input {file} changed while the job ran. Put it back, and run the same command.")


def fitted(data: DataSet, mapping: ColumnMapping) -> ColumnMapping:
    """Return the mapping with what the input's first rows show about its layout and its column `model`."""
    first = (fields for _, (fields, _) in islice(data.records(mapping), FIRST_ROWS))
    return with_file_layout(data, mapping).with_model_column(first)


def check_first_rows(data: DataSet, mapping: ColumnMapping, images: ImageFiles | None) -> None:
    """Check the start of an input that may have no end, as `Source.survey` checks the whole of another."""
    _Findings(mapping, images, hashlib.sha256()).read(data, FIRST_ROWS)


@dataclass(slots=True)
class _Findings:
    """What the rows so far have shown."""

    mapping: ColumnMapping
    images: ImageFiles | None
    digest: "hashlib._Hash"
    count: int = 0
    is_usable: bool = False
    layout: str | None = None
    first_fault: str | None = None  # of a record that cannot be read, or whose columns have a layout
    names: dict[str, None] = field(default_factory=dict)
    own: dict[str, None] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    optional_keys: set[str] = field(default_factory=set)
    adapter_ids: set[str] = field(default_factory=set)
    joined: list[range] = field(default_factory=list)
    image_column: str | None = None
    images_read: int = 0
    images_unread: int = 0
    first_unread: str = ""

    def read(self, data: DataSet, limit: int | None = None) -> None:
        """Read the first `limit` rows, or all. Raise BatchError if they are unusable, and warn of likely mistakes."""
        for number, (file, (fields, fault)) in enumerate(islice(data.records(self.mapping, self.add_joined), limit), 1):
            self.add(self.mapping.row(number, fields, data.is_table(file), fault), fields, fault)
        self.check(data)
        self.warn(data)

    def add(self, row: Row, fields: Json, fault: str | None) -> None:
        self.count = row.number
        if not self.is_usable:
            self._add_until_usable(row, fields, fault)
        if len(self.names) <= MAX_COLUMNS:
            self.names |= dict.fromkeys(fields)
            self.used.update(row.used)
        if len(self.own) <= MAX_COLUMNS:
            self.own |= dict.fromkeys(row.own)
        self.optional_keys |= optional_keys(row.payload)
        if row.tool_options:
            self.optional_keys.add(TOOL_CALLS)
        if (adapter := row.adapter_id) and len(self.adapter_ids) <= MAX_COLUMNS:
            self.adapter_ids.add(adapter)
        for cell in row.images:
            self._add_image(row, cell)

    def add_joined(self, lines: range) -> None:
        if len(self.joined) <= 5:
            self.joined.append(lines)

    def check(self, data: DataSet) -> None:
        """Raise BatchError if no row can be answered."""
        if self.count and not self.is_usable:
            if not self.first_fault:
                raise BatchError(f"{data} {self.mapping.misfit(self.names)}")
            fix = " If the prompt is elsewhere, give --column NAME or --template TEXT." if self.names else ""
            raise BatchError(f"{data} has no usable row. The first {self.first_fault}{fix}")
        if self.images_unread and not self.images_read:
            off = "" if data.images else " If the column is only data, give --image-column ''."
            raise BatchError(f"{data}: none of the images can be read. {self.first_unread}{off}")

    def warn(self, data: DataSet) -> None:
        if guessed := next((file for file in data.files if not file.encoding.startswith("utf")), None):
            fix = "If its letters come out wrong, save it as CSV UTF-8."
            logger.warning("%s is not UTF-8, and is read as %s. %s", guessed, guessed.encoding, fix)
        if self.images_unread:
            problem = "%s: %d of the images cannot be read, so their rows fail. %s"
            logger.warning(problem, data, self.images_unread, self.first_unread)
        if self.joined:
            spans = ", ".join(f"{lines[0]} to {lines[-1]}" for lines in self.joined[:5])
            logger.warning(
                "%s: a quoted cell joins lines %s into one row. If they are rows of their own, put quotes around "
                'the cell that starts with a quote, and write each quote inside it as "".',
                data,
                spans + (" and more" if len(self.joined) > 5 else ""),
            )
        unused = [name for name in self.own if name not in self.used and folded(name) != ADAPTER]
        if copied := sorted(PARAMETER_NAMES.intersection(unused)):
            logger.warning("%s: copied as data. To apply a parameter, put it in `parameters`.", ", ".join(copied))
        for name in (name[:60] for name in unused if name not in PARAMETER_NAMES):
            if near := get_close_matches(folded(name), PARAMETER_NAMES, 1, 0.9):
                logger.warning("%s: copied as data. Did you mean the parameter %s?", printable(name), near[0])

    def _add_until_usable(self, row: Row, fields: Json, fault: str | None) -> None:
        layout = self.mapping.layout_of(fields) if self.mapping.by_usual_names else None
        self.is_usable = not row.fault or self.mapping.fits(fields)
        if self.is_usable:
            is_template = isinstance(row.payload.get("inputs"), dict) and bool(self.mapping.fields)
            is_template = is_template and layout is not CAPTURES
            self.layout = "fields of prompt_template" if is_template else layout.name if layout else None
        elif (fault and not fields) or (layout and layout is not TEXT):
            self.first_fault = self.first_fault or f"is row {row.number:,}: {row.fault}".replace(": row: ", ", which ")

    def _add_image(self, row: Row, cell: object) -> None:
        assert self.images
        self.image_column = self.image_column or row.image_column
        try:
            self.digest.update(self.images.digest(cell, row.image_column))
            self.images_read += 1
        except InputError as error:
            self.images_unread += 1
            self.first_unread = self.first_unread or f"The first is in row {row.number:,}: {error}"


def _digest_of_files(data: DataSet) -> "hashlib._Hash":
    """Return a hash of the files' bytes, or of the names of a folder's images. Stored jobs depend on its form."""
    digests = []
    for file in data.files:
        try:
            with file.path.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256"))
        except OSError as error:
            raise BatchError(f"The input {file} cannot be read: {error.strerror}.") from None
        digests[-1].update((file.sheet or "").encode())
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256(json.dumps(data.images or [digest.hexdigest() for digest in digests]).encode())


def _stamp(file: DataFile) -> Stamp:
    try:
        status = file.path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(brief, names[:20])) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
