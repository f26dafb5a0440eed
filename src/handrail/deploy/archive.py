"""Handrail's own code as one importable file.

One file, unlike a folder, passes the host's download filter whatever its members are called, costs one request at each
start, and leaves nothing stale behind an upgrade.
"""

import io
import zipfile
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from handrail.core.version import VERSION

ARCHIVE = "handrail.zip"
_STAMP = b"Written by `handrail bundle`, version "


def build_archive() -> bytes:
    """The same code gives the same bytes, so a second run that changes nothing uploads nothing."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _STAMP + VERSION.encode()
        for name, data in sorted(_members(files("handrail"), "handrail")):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def is_our_archive(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.comment.startswith(_STAMP)
    except (OSError, zipfile.BadZipFile):
        return False


def _members(folder: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            yield from _members(entry, f"{prefix}/{entry.name}")
        else:
            yield f"{prefix}/{entry.name}", entry.read_bytes()
