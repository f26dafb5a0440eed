"""A folder of capture files, to which several processes may append, each to a file of its own.

A process holds a lock on its open file. The others therefore never delete that file, and leave room for it to fill. The
kernel lifts the lock when the process dies.
"""

import os
import re
import secrets
import stat
import sys
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

from handrail.capture.records import MAX_RECORD_BYTES, SIGNATURE

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"capture-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.jsonl")
_MIN_FILES = 16  # the oldest file is deleted whole, so this many keep the folder nearly full
_MAX_FILE_BYTES = 64_000_000


class CaptureFiles:
    """Appends lines to files in `folder`, and deletes the oldest so that all together stay within `max_bytes`."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder.absolute()
        self._max_bytes = max_bytes
        self._file_bytes = min(max_bytes // _MIN_FILES, _MAX_FILE_BYTES)
        self.max_line_bytes = min(self._file_bytes, MAX_RECORD_BYTES)
        self._file: FileIO | None = None
        self._size = 0

    def append(self, line: bytes) -> None:
        """Write a whole line, or else raise OSError and leave no part of it before any later line."""
        file = self._file
        if file is None or self._size + len(line) > self._file_bytes or not Path(file.name).exists():
            file = self.rotate()
        try:
            left = memoryview(line)
            while left:  # a disk that fills up takes a part of the line, and refuses the next write
                left = left[file.write(left) :]
        except OSError:
            try:
                file.truncate(file.seek(self._size))
            except OSError:
                self.close()  # a reader passes over a cut line at the end of a file
            raise
        self._size += len(line)

    def rotate(self) -> FileIO:
        """Start a new file and make room for all that it may hold. Raise OSError if either fails."""
        self.close()
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self.folder / f"capture-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}.jsonl"
        self._file, self._size = FileIO(str(path), "x", opener=lambda name, flags: os.open(name, flags, 0o600)), 0
        if sys.platform != "win32":
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            self._make_room(path)  # after the lock, so that of two that rotate at once, one counts the other's file
        except OSError:
            self.close()
            raise
        return self._file

    def close(self) -> None:
        """Close the open file, and delete it if it is empty."""
        if file := self._file:
            self._file = None
            with suppress(OSError), file:
                os.fsync(file.fileno())
            if not self._size:
                with suppress(OSError):
                    Path(file.name).unlink()

    def _make_room(self, own: Path) -> None:
        total, closed = self._file_bytes, []
        for path in sorted(path for path in self.folder.iterdir() if _NAME.fullmatch(path.name) and path != own):
            if found := _inspect(path):
                size, is_open = found
                total += max(size, self._file_bytes) if is_open else size
                closed += [] if is_open else [(path, size)]
        if total - sum(size for _, size in closed) > self._max_bytes:
            raise OSError("the files of other servers take all the room that the limit allows")
        for path, size in closed:
            if total <= self._max_bytes:
                break
            path.unlink(missing_ok=True)
            total -= size


def _inspect(path: Path) -> tuple[int, bool] | None:
    """Return a capture file's size and whether a process has it open, or None if it is not this user's capture file."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or (sys.platform != "win32" and status.st_uid != os.geteuid()):
            return None
        with path.open("rb") as file:
            if not SIGNATURE.startswith(file.read(len(SIGNATURE))):
                return None
            is_open = _is_locked(file.fileno())
            return os.fstat(file.fileno()).st_size, is_open  # it may have grown until it was unlocked
    except (FileNotFoundError, PermissionError):
        return None


def _is_locked(descriptor: int) -> bool:
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
