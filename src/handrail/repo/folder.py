"""A folder of a repo, on this disk or on the Hub, and its text files. A file is fetched only when asked for."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from handrail.core.errors import LoadError
from handrail.core.files import decode_text, parse_json

ROOT = PurePosixPath()
Header = Mapping[str, tuple[str, Sequence[int]]]  # each tensor's type, as safetensors names it, and shape
_POINTER = b"version https://git-lfs"


class Repo(Protocol):
    """A tree of files, on this disk or on the Hub."""

    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str | None: ...

    @property
    def root(self) -> Path:
        """Return the local folder in which the repo's files lie once they are fetched."""

    def entries(self, folder: PurePosixPath) -> tuple[frozenset[str], frozenset[str]]:
        """Return the names of a folder's files, and the names of its subfolders."""

    def fetch(self, files: Sequence[PurePosixPath]) -> None: ...

    def peek(self, files: Sequence[PurePosixPath]) -> list[Header] | None:
        """Return the headers of files of weights without downloading the files, or None to have them read in full."""


@dataclass(frozen=True)
class LocalRepo:
    name: str
    root: Path
    revision: str | None = None

    def entries(self, folder: PurePosixPath) -> tuple[frozenset[str], frozenset[str]]:
        _, folders, files = next(os.walk(self.root / folder), ("", [], []))
        return frozenset(files), frozenset(folders)

    def fetch(self, files: Sequence[PurePosixPath]) -> None:
        """Do nothing, as the files are on this disk already."""

    def peek(self, files: Sequence[PurePosixPath]) -> None:
        return None


@dataclass(frozen=True)
class Folder:
    """A folder in a repo. `inside` is its path from the repo's root."""

    repo: Repo
    inside: PurePosixPath = ROOT

    def __str__(self) -> str:
        return self.repo.name if self.inside == ROOT else f"{self.repo.name}/{self.inside}"

    def __contains__(self, name: str) -> bool:
        return self._saved_as(name) in self.files

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.repo, self.inside / name)

    @property
    def path(self) -> Path:
        return self.repo.root / self.inside

    @cached_property
    def files(self) -> frozenset[str]:
        # Hidden files include the "._name" twins that macOS leaves in archives.
        return frozenset(name for name in self.repo.entries(self.inside)[0] if not name.startswith("."))

    @property
    def folders(self) -> list["Folder"]:
        return [self / name for name in sorted(self.repo.entries(self.inside)[1]) if not name.startswith(".")]

    def lineage(self) -> Iterator["Folder"]:
        """Yield this folder and then each parent, up to the repo's root."""
        yield self
        yield from (Folder(self.repo, parent) for parent in self.inside.parents)

    def fetch(self, *names: str) -> list[Path]:
        """Download any of these files that are not on this disk yet, and return their local paths."""
        saved = [self._saved_as(name) for name in names]
        self.repo.fetch([self.inside / name for name in saved])
        return [self.path / name for name in saved]

    def file(self, name: str) -> Path:
        return self.fetch(name)[0]

    def json(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty dict if the folder has no such file."""
        return read_json(self.file(name)) if name in self else {}

    def _saved_as(self, name: str) -> str:
        """Return the name that a file really has, which may differ from `name` in upper and lower case.

        Windows and macOS ignore case, so a model that worked there must not lose the file once it is deployed on Linux.
        """
        return name if name in self.files else min((f for f in self.files if f.lower() == name.lower()), default=name)


def read_start(file: Path, count: int = -1) -> bytes:
    """Return a file's first `count` bytes, or all of them. Raise LoadError for a Git LFS pointer or a broken link."""
    try:
        with file.open("rb") as stream:
            data = stream.read(count)
    except OSError as error:
        if file.is_symlink() and not file.exists():
            raise LoadError(f"{file} is a link to a file that is not there. Copy the file itself (cp -L).") from None
        raise LoadError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from None
    if data.startswith(_POINTER):
        raise LoadError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` and upload it again.")
    return data


def read_text(file: Path) -> str:
    data = read_start(file)
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{file} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def read_json(file: Path) -> dict[str, Any]:
    """Return the object in a JSON file. Comments and trailing commas, which editors allow, are ignored."""
    text = read_text(file)
    if not text.strip():
        raise LoadError(f"{file} is empty. Upload it again.")
    try:
        value = parse_json(text, _special_float)
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON: {error}. Correct it, or upload it again.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{file} is not valid JSON for its purpose: it must hold one object, in braces.")
    return value


def _special_float(value: dict[str, Any]) -> Any:
    # transformers 5 writes an infinity as {"__float__": "Infinity"}.
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def some(names: Iterable[str], most: int = 4) -> str:
    """Join the first few names in sorted order for a message, and say how many more there are."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest
