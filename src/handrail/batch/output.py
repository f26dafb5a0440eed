"""The output file, which is its own record of progress, and the `.resume` file that says what job it is.

That file is written before the first row and says nothing of progress, so the two can never disagree.
"""

import csv
import errno
import io
import json
import os
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Protocol

from handrail.core.errors import BatchError
from handrail.core.files import write_atomically
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.rows import OPTIONAL_KEYS, REPLY, REPLY_KEYS, Row, plain
from handrail.data.source import MAX_COLUMNS, Source
from handrail.repo.folder import some

FORMAT_VERSION = 1
_SYNC_SECONDS = 1.0
_START_OVER = "To start over, delete it or name another output."
NUMBER = "input_row"
_RESERVED = frozenset({NUMBER, "error", *REPLY_KEYS, *OPTIONAL_KEYS})
_NOT_WRITTEN = (".parquet", ".xlsx", ".xls", ".tsv", ".gz", ".zip", ".zst", ".arrow")
# Some readers of JSON Lines split at these as well.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff\u200b]*[-=+@－＝＋＠]")
_NUMERAL = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


class Format(Protocol):
    """Each format can tell a whole record from one that a kill cut short."""

    header: bytes

    def encode(self, row: Row, reply: Json) -> bytes: ...

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole records after the header."""

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        """Its row's number and whether it is an error; None if it is not a record of ours."""


def format_for(path: Path, source: Source, reply_keys: Sequence[str] = REPLY_KEYS) -> Format:
    """`reply_keys` are those that the settings give a reply."""
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise BatchError(f"The output cannot be a {suffix} file. End its name in .jsonl or .csv.")
    keys = (*reply_keys, *(key for key in OPTIONAL_KEYS if key in source.optional_keys))
    return Csv(source, keys) if suffix == ".csv" else JsonLines(keys)


def _record(row: Row, reply: Json, keys: Collection[str]) -> Json:
    own = {_own_name(name, keys): value for name, value in row.own.items()}
    return {NUMBER: None, **plain(own | reply, finite=True)} | {NUMBER: row.number}


def _own_name(name: str, keys: Collection[str]) -> str:
    """One more prefix for a name that has some already, so that no two names meet."""
    bare = re.sub("^(source_)*", "", name)
    return f"source_{name}" if bare in _RESERVED or bare in keys or name in keys else name


class JsonLines:
    header = b""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        self._keys = keys

    def encode(self, row: Row, reply: Json) -> bytes:
        text = json.dumps(_record(row, reply, {*self._keys, *reply}), ensure_ascii=False).translate(_LINE_BREAKS)
        return text.encode(errors="backslashreplace") + b"\n"  # which is JSON's own escape for a lone surrogate

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    def inspect(self, record: bytes) -> tuple[object, bool] | None:
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(record), dict):
                return fields.get(NUMBER), "error" in fields
        return None


class Csv:
    def __init__(self, source: Source, keys: Sequence[str] = REPLY_KEYS) -> None:
        if len(source.own_names) > MAX_COLUMNS:
            raise BatchError(f"The rows have over {MAX_COLUMNS:,} different fields, too many for CSV. Write .jsonl.")
        self._keys = keys
        self._columns = (NUMBER, *(_own_name(name, keys) for name in source.own_names), *keys, "error")
        self.header = "\ufeff".encode() + _line(self._columns)  # without the mark, Excel assumes an old code page

    def encode(self, row: Row, reply: Json) -> bytes:
        if REPLY in self._keys and not reply.keys() <= {*self._keys, "error"}:  # the header could not know its keys
            reply = {REPLY: reply, "error": reply.get("error")}
        return _line(map(_record(row, reply, self._keys).get, self._columns))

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


@dataclass(slots=True)
class RowCounts:
    rows: int = 0
    errors: int = 0
    first_error: int | None = None  # a row's number

    def count(self, failed: bool) -> None:
        self.rows += 1
        self.errors += failed
        self.first_error = self.first_error or (self.rows if failed else None)


class Output:
    """Changes nothing on disk before `begin` has seen that the job is the same."""

    def __init__(self, path: Path, file: FileIO, form: Format, job: Json) -> None:
        self.counts = RowCounts()
        self._path, self._file, self._format, self._job = path, file, form, job
        self._job_file = _job_file(path)
        self._size = 0  # of the header and the whole records
        self._synced = time.monotonic()
        self._opened = os.fstat(file.fileno())
        self._size_on_disk = self._opened.st_size  # with a cut record, until `begin` drops it
        self._stored = self._read_job() if self._size_on_disk else None
        if self._stored is not None:
            self._compare(job)
            self._scan()

    def begin(self, provenance: Json) -> None:
        """`provenance` is the model and the settings, which are known only once the model is loaded."""
        self.check_unchanged()
        provenance = dict(provenance)
        unlisted = provenance.pop("unlisted", None)
        own = (self._path.name, self._job_file.name)
        data = {name: digest for name, digest in provenance.pop("data", {}).items() if name not in own}
        provenance |= {"data": data} if data else {}
        if self._stored is None:
            self._write_job(self._job | provenance)
        elif unlisted and "files" not in self._stored:
            self._add_files(provenance, unlisted)
        self._compare({"data": {}} | provenance)
        if self._size_on_disk > self._size:
            self._size_on_disk = self._file.truncate(self._size)
        if not self._size:
            self._append(self._format.header)

    def write(self, row: Row, reply: Json) -> None:
        assert row.number == self.counts.rows + 1, "rows must come in order"
        self.check_unchanged()
        self._append(self._format.encode(row, reply))
        self.counts.count("error" in reply)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def check_unchanged(self) -> None:
        """Writing to a file that has lost its name, or some of its rows, still succeeds."""
        with self._writing(), suppress(FileNotFoundError):
            now = self._path.stat()
            if os.path.samestat(now, self._opened) and now.st_size == self._size_on_disk:
                return
        raise BatchError(
            f"{self._path} was deleted, moved or saved over while the job ran. Close the program that did so, "
            "and run the same command: it goes on from the rows that the file has."
        )

    def _append(self, data: bytes) -> None:
        with self._writing():
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        self._size = self._size_on_disk = self._size + len(data)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = "the disk is full. Free some space" if full else f"{error.strerror}. Mend that"
            raise BatchError(
                f"Cannot write to {self._path}: {cause}, and run the same command to resume. "
                f"The {self.counts.rows:,} rows written so far are kept."
            ) from None

    def _write_job(self, job: Json) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION} | job, indent=2) + "\n"
        with self._writing():
            write_atomically(self._job_file, text.encode())
            with self._job_file.open("ab") as stream:
                os.fsync(stream.fileno())
        self._stored = job

    def _add_files(self, provenance: Json, unlisted: Json) -> None:
        """Migrate a `.resume` file that lists no files, once the digests that it does have show the same model."""
        self._compare({"settings": provenance["settings"], **unlisted})
        self._write_job(self._job | provenance)

    def _read_job(self) -> Json:
        try:
            stored = json.loads(self._job_file.read_bytes())
            version = stored["format_version"]
            if version == FORMAT_VERSION:
                names = ("settings", *stored.keys() & {"adapters", "files", "data"})
                tables = {name: dict(stored[name]) for name in names}
                return {"adapters": {}, **stored, **tables}
        except FileNotFoundError:
            raise BatchError(f"{self._path} exists, with no {self._job_file.name} beside it. {_START_OVER}") from None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise BatchError(f"{self._job_file} cannot be read, so {self._path} cannot resume. {_START_OVER}") from None
        raise BatchError(
            f"{self._job_file} has format_version {brief(version)}, from a later release. Upgrade Handrail."
        )

    def _compare(self, job: Json) -> None:
        assert self._stored is not None
        changes = []
        for name, value in job.items():
            if name == "settings":
                changes += _differences(self._stored[name], value)
            elif name == "adapters":
                changed = _changed(self._stored[name], value)
                changes += [f"the adapter {each} is another one, or was added or removed" for each in changed]
            elif name == "files":
                if changed := _changed(self._stored.get(name, {}), value):
                    changes.append(f"these files differ: {some(changed)}")
            elif name == "data":  # a file that has appeared since may be one that the handler made
                before = self._stored.get(name, {})
                if changed := [each for each in before if value.get(each) != before[each]]:
                    changes.append(f"these files that the handler names differ: {some(changed)}")
            elif name in ("input", "model"):
                if self._stored.get(name) != value:
                    changes.append(f"the {name} is another one, or has changed")
            else:
                flag = f"--{name.replace('_', '-')}"
                changes += _differences({flag: self._stored.get(name)}, {flag: value})
        if changes:
            raise BatchError(f"{self._path} was begun by another job: {'; '.join(changes)}. {_START_OVER}")

    def _scan(self) -> None:
        header = self._format.header
        with self._path.open("rb") as stream:
            start = stream.read(len(header))
            if start != header:
                # A kill can cut the header short, and a power cut can leave zeros where the last writes were.
                if not header.startswith(start.partition(b"\0")[0]):
                    raise self._edited("its header")
                return
            self._size = len(header)
            for record in self._format.records(stream):
                if b"\0" in record:
                    return
                found = self._format.inspect(record)
                if found is None or found[0] != self.counts.rows + 1:
                    raise self._edited(f"row {self.counts.rows + 1:,}")
                self._size += len(record)
                self.counts.count(found[1])

    def _edited(self, place: str) -> BatchError:
        return BatchError(f"{self._path} was edited or saved again: {place} is not as it was written. {_START_OVER}")


def _job_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def begun_without_pictures(output: Path) -> bool:
    """As all jobs of release 0.1.0 were, for which a column `image` stays data."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return bool(output.stat().st_size) and json.loads(_job_file(output).read_bytes()).get("image_column") is None
    return False


@contextmanager
def open_output(path: Path, form: Format, job: Json) -> Iterator[Output]:
    existed = path.exists()
    if existed and not path.is_file():
        raise BatchError(f"The output {path} is not a plain file, and resuming needs one. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, "a")
    except OSError as error:
        raise BatchError(f"Cannot write to {path}: {error.strerror}.") from None
    with file:
        _lock(file, path)
        try:
            output = Output(path, file, form, job)
            yield output
            output.sync()
            output.check_unchanged()
        except BaseException:
            with suppress(OSError):
                if not existed and not path.stat().st_size:
                    path.unlink()
            raise


def _lock(file: FileIO, path: Path) -> None:
    """On the output itself, so that no lock file is left behind: the kernel lets go when the process dies.

    Some network file systems have no locks, and must work all the same.
    """
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"Another job is writing {path}. Wait for it, or stop it.") from None
        except OSError:
            pass


def _differences(before: Json, now: Json) -> list[str]:
    def shown(value: object) -> str:
        return "unset" if value is None else brief(value)

    return [f"{name} was {shown(before.get(name))} and is {shown(now.get(name))}" for name in _changed(before, now)]


def _changed(before: Json, now: Json) -> list[str]:
    return [name for name in sorted(before | now) if before.get(name) != now.get(name)]
