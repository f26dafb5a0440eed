"""The output file of a batch job, whose rows are the only record of how far the job has got."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from handrail.batch.formats import FileFormat
from handrail.batch.resume import START_OVER, ResumeFile
from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.data.rows import Row

_SYNC_SECONDS = 1.0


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
    """An open output file. Nothing on disk changes until `begin` has checked that the same job wrote its rows."""

    def __init__(self, path: Path, file: FileIO, form: FileFormat, job: Json) -> None:
        self.counts = RowCounts()
        self._path, self._file, self._format = path, file, form
        self._size = 0  # the bytes of the header and the complete records
        self._synced = time.monotonic()
        self._opened = os.fstat(file.fileno())
        self._size_on_disk = self._opened.st_size  # includes any unfinished record, until `begin` drops it
        self._resume_file = ResumeFile(path, job)
        if self._size_on_disk:
            self._scan()

    def begin(self, provenance: Json) -> None:
        """Check or record the model and the settings in `provenance`, and get the file ready for its next row."""
        self.check_unchanged()
        with self._writing():
            self._resume_file.begin(provenance)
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
        """Raise if another program has deleted, moved or rewritten the file, since writing would still succeed."""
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

    def _scan(self) -> None:
        """Count the complete records in an existing output. Raise BatchError if the file has been edited."""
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
        return BatchError(f"{self._path} was edited or saved again: {place} is not as it was written. {START_OVER}")


@contextmanager
def open_output(path: Path, form: FileFormat, job: Json) -> Iterator[Output]:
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
    """Lock the output against a second job. There is no lock file, and the kernel unlocks when the process dies.

    Some network file systems have no locks, and a job goes on without one there.
    """
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"Another job is writing {path}. Wait for it, or stop it.") from None
        except OSError:
            pass
