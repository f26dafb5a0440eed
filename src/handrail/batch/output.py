"""The output file, which is its own record of progress, and the small file beside it that says what job it is.

That file is written once, before the first row. So there is no moment at which the two can disagree.
"""

import errno
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from handrail.batch.formats import Format
from handrail.batch.rows import BatchError, Json, Row
from handrail.core.validation import brief

FORMAT_VERSION = 1
_SYNC_SECONDS = 1.0
_START_OVER = "To start over, delete it or name another output."


@dataclass(slots=True)
class Tally:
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
        self.tally = Tally()
        self._path, self._file, self._format, self._job = path, file, form, job
        self._job_file = path.with_name(f"{path.name}.resume")
        self._size = 0  # of the header and the whole records
        self._synced = time.monotonic()
        self._opened = os.fstat(file.fileno())
        self._size_on_disk = self._opened.st_size  # with a cut record, until `begin` drops it
        self._stored = self._read_job() if self._size_on_disk else None
        if self._stored is not None:
            self._compare(job)
            self._scan()

    def begin(self, maker: Json) -> None:
        """`maker` is the model and the settings, which are known only once the model is loaded."""
        self.check_unchanged()
        if self._stored is None:
            self._write_job(self._job | maker)
        self._compare(maker)
        if self._size_on_disk > self._size:
            self._size_on_disk = self._file.truncate(self._size)
        if not self._size:
            self._append(self._format.header)

    def write(self, row: Row, reply: Json) -> None:
        assert row.number == self.tally.rows + 1, "rows must come in order"
        self.check_unchanged()
        self._append(self._format.encode(row, reply))
        self.tally.count("error" in reply)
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
                f"The {self.tally.rows:,} rows written so far are kept."
            ) from None

    def _write_job(self, job: Json) -> None:
        with self._writing(), self._job_file.open("w", encoding="ascii") as stream:
            stream.write(json.dumps({"format_version": FORMAT_VERSION} | job, indent=2) + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        self._stored = job

    def _read_job(self) -> Json:
        try:
            stored = json.loads(self._job_file.read_bytes())
            version = stored["format_version"]
            if version == FORMAT_VERSION:
                return {**stored, "settings": dict(stored["settings"])}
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
            elif name in ("input", "model"):
                changes += [f"the {name} is another one, or has changed"] * (self._stored.get(name) != value)
            else:
                changes += _differences({f"--{name}": self._stored.get(name)}, {f"--{name}": value})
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
                if found is None or found[0] != self.tally.rows + 1:
                    raise self._edited(f"row {self.tally.rows + 1:,}")
                self._size += len(record)
                self.tally.count(found[1])

    def _edited(self, place: str) -> BatchError:
        return BatchError(f"{self._path} was edited or saved again: {place} is not as it was written. {_START_OVER}")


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
    """The kernel lets go when the process dies. Some network file systems have no locks, and must work all the same."""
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

    changed = (name for name in sorted(before | now) if before.get(name) != now.get(name))
    return [f"{name} was {shown(before.get(name))} and is {shown(now.get(name))}" for name in changed]
