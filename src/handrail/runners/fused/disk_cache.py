"""A folder of files that make later starts quicker. Any of them may be missing, damaged or deleted at any time.

An entry is a list of byte strings under a name. Its file holds their number, their sizes, the strings on cache-line
boundaries, and a hash of all that and of the name. A file is checked whole each time that it is opened, and never
changes once it has its name, so processes can share a mapping of it.
"""

import contextlib
import logging
import math
import mmap
import os
import shutil
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import IO, Any

import llvmlite
import numpy as np
import xxhash
from numpy.typing import NDArray

from handrail.core.resources import available_memory
from handrail.core.version import VERSION

if sys.platform != "win32":
    import fcntl

Bytes = NDArray[np.uint8]
Mapper = Callable[[Callable[[int], bytes], range], Iterable[bytes]]  # `map`, or an executor's

_SHAPING_PACKAGES = ("checkpoint", "core", "models", "planning", "repo", "runners/fused")  # what entries depend on
_SUFFIX, _PARTIAL = ".entry", ".partial"
_LINE = 64
_CHUNK = 4 << 20  # hashed by one thread, and written in one call; whole huge pages, so that a file system may use them
_HASH_BYTES = 16
_LEAST_CHARGE = 64 << 10  # what even the smallest file counts towards the limit, which thus bounds their number
_QUIET_SECONDS = 0.25  # how long no model must have been at work before anything is written

logger = logging.getLogger(__name__)


def digest(*parts: object) -> str:
    """Return a hash of the parts' `repr`s, which differs for any other version of Handrail, NumPy or LLVM."""
    return xxhash.xxh3_128_hexdigest(repr((_code_digest(), *parts)).encode())


@cache
def _code_digest() -> str:
    """Return a hash of the libraries' versions and of Handrail's source, which may change between its releases."""
    found = xxhash.xxh3_128(f"{VERSION} {llvmlite.__version__} {np.__version__}".encode())
    # In a bundle the source is in a zip file.
    unread = [resources.files("handrail") / package for package in _SHAPING_PACKAGES]
    while unread:
        if (path := unread.pop()).is_dir():
            unread += sorted(path.iterdir(), key=lambda each: each.name) if path.name != "__pycache__" else []
        else:
            found.update(path.read_bytes())
    return found.hexdigest()


class DiskCache:
    """The entries in the user's cache folder, which may take `limit` bytes. With a limit of 0 it is not even read.

    Entries are written by a thread of its own, while no model of this process is at work. The process waits for that
    thread as it exits.
    """

    _quiet_from = 0.0  # shared by all instances

    def __init__(self, limit: int) -> None:
        root = Path(os.environ.get("XDG_CACHE_HOME", ""))
        if not root.is_absolute():  # as XDG's specification asks
            root = Path(os.path.expanduser("~/.cache"))  # noqa: PTH111  # Path.home() may raise
        self.folder, self._limit = root / "handrail", limit if root.is_absolute() else 0
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._writer: threading.Thread | None = None

    def __bool__(self) -> bool:
        return self._limit > 0

    @classmethod
    @contextlib.contextmanager
    def paused(cls) -> Iterator[None]:
        """Hold back all writing during the block, and for a moment after it."""
        cls._quiet_from = math.inf
        try:
            yield
        finally:
            cls._quiet_from = time.monotonic() + _QUIET_SECONDS

    def has_any(self, prefix: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self) and any(self.folder.glob(f"{prefix}*{_SUFFIX}"))
        return False

    def read(self, name: str, mapper: Mapper = map) -> list[Bytes] | None:
        """Return an entry's strings, which are read-only and mapped from its file, or None if there is no sound one."""
        path = self.folder / (name + _SUFFIX)
        try:
            if not self or not _is_trusted(self.folder.stat()):
                return None
            with path.open("rb") as file:
                if not _is_trusted(status := os.fstat(file.fileno())):
                    return None
                mapping = mmap.mmap(file.fileno(), status.st_size, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # the second is for an empty file
            return None
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        body, stored = np.split(np.frombuffer(mapping, np.uint8), [-_HASH_BYTES])
        chunks = mapper(lambda start: xxhash.xxh3_128_digest(body[start:][:_CHUNK].data), range(0, len(body), _CHUNK))
        if _checksum(name, chunks) != stored.tobytes():
            logger.info("%s is damaged, and will be written again.", path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # marks it as lately used
        count = int(body[:8].view(np.int64)[0])
        sizes = [8 * (count + 1), *body[8 : 8 * (count + 1)].view(np.int64).tolist()]
        return [body[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)][1:]

    def later(self, job: Callable[[], None]) -> None:
        """Run `job` on the writing thread. It may call `write`, and should call `wait_for_quiet` often."""
        with self._lock:
            if self:
                self._jobs.append(job)
                if self._writer is None:
                    with contextlib.suppress(RuntimeError):  # no thread can be started
                        writer = threading.Thread(target=self._work, name="handrail-disk-cache", daemon=False)
                        writer.start()
                        self._writer = writer

    def wait_for_quiet(self) -> None:
        while time.monotonic() < DiskCache._quiet_from and threading.main_thread().is_alive():
            if self._closing.wait(_QUIET_SECONDS / 2):
                return

    def check_accepts(self, size: int) -> None:
        """Make the folder, and raise OSError with the cause if an entry of this size may not go there."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_trusted(self.folder.stat()):
            raise OSError("other users may write to that folder. Make it yours, and run chmod 700 on it")
        if not os.access(self.folder, os.W_OK):
            raise OSError("that folder is read-only")
        if size > self._limit:
            raise OSError(f"{size:,} bytes are more than disk_cache_bytes")
        if size > available_memory() // 2:  # the folder may be in memory, as a container's is on some hosts
            raise OSError(f"{size:,} bytes are more than half of the free memory")

    def trim_later(self) -> None:
        """Bring the folder within the limit, which may have been lowered, and delete what killed processes left."""
        if self and os.path.isdir(self.folder):  # noqa: PTH112  # Path.is_dir may raise
            self.later(lambda: self._make_room(0) if os.access(self.folder, os.W_OK) else None)

    def write(self, name: str, strings: Sequence[NDArray[Any] | bytes]) -> None:
        """Write an entry, for which the least lately used make room. Raise OSError if it cannot be written."""
        parts = [np.frombuffer(each, np.uint8) for each in strings]
        parts.insert(0, np.array([len(parts), *map(len, parts)], np.int64).view(np.uint8))
        size = _starts([len(part) for part in parts])[-1] + _HASH_BYTES
        self.check_accepts(size)
        self._make_room(max(size, _LEAST_CHARGE))
        partial = self.folder / (name + _PARTIAL)
        # Of several processes that start together, only the first gets past this line.
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            try:
                _lock(file)
                file.truncate(size)  # so that other processes count all of it
                hashes = []
                for chunk in _chunks(parts):
                    self.wait_for_quiet()
                    hashes.append(xxhash.xxh3_128_digest(chunk))
                    file.write(chunk)
                file.write(_checksum(name, hashes))
                file.close()
                partial.replace(self.folder / (name + _SUFFIX))
            finally:
                partial.unlink(missing_ok=True)

    def close(self) -> None:
        """Finish writing, without waiting for quiet."""
        self._closing.set()
        if (writer := self._writer) and writer is not threading.current_thread():
            writer.join()

    def _work(self) -> None:
        level = logging.INFO  # for the first failure
        while True:
            with self._lock:
                if not self._jobs:
                    self._writer = None
                    return
            self.wait_for_quiet()
            try:
                self._jobs.popleft()()
            except Exception as error:
                if not isinstance(error, FileExistsError):  # else another process is writing the same entry
                    logger.log(level, "Not everything is saved in %s for later starts: %s.", self.folder, error)
                    level = logging.DEBUG

    def _make_room(self, size: int) -> None:
        """Delete files until `size` more bytes fit. If they cannot, raise OSError and delete no entry."""
        used, deletable = 0, []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                if path.suffix == _PARTIAL and _delete_if_abandoned(path):
                    continue
                if path.suffix in (_SUFFIX, _PARTIAL):
                    used += (charge := max(status.st_size, _LEAST_CHARGE))
                    deletable += [(status.st_mtime, charge, path)] if path.suffix == _SUFFIX else []
        # The cache leaves at least as much of the disk free as it takes.
        excess = used + size - min(self._limit, (shutil.disk_usage(self.folder).free + used) // 2)
        if excess > sum(charge for _, charge, _ in deletable):
            raise OSError(f"{size:,} more bytes would leave too little of the disk free")
        for _, charge, path in sorted(deletable):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= charge


def _lock(file: IO[bytes]) -> None:
    """Mark an unfinished file as a living process's, or raise OSError. On Windows, being open is that mark."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _delete_if_abandoned(partial: Path) -> bool:
    try:
        with partial.open("r+b") as file:
            _lock(file)
        partial.unlink()
    except OSError:
        return False
    return True


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether no other user but root could have written a file or folder. Entries hold code that is run."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, chunk_hashes: Iterable[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + b"".join(chunk_hashes))


def _starts(sizes: Sequence[int]) -> list[int]:
    """Return where each string starts, followed by the end of the last one's padding."""
    return [0, *np.cumsum([size + -size % _LINE for size in sizes]).tolist()]


def _chunks(parts: Sequence[Bytes]) -> Iterator[bytearray]:
    """Yield the padded parts' bytes in chunks of `_CHUNK`."""
    chunk = bytearray()
    for part in parts:
        while len(part):
            taken, part = np.split(part, [_CHUNK - len(chunk)])
            chunk += taken.data
            chunk += bytes(-len(chunk) % _LINE)
            if len(chunk) == _CHUNK:
                yield chunk
                chunk = bytearray()
    if chunk:
        yield chunk
