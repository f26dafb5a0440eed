"""Text and JSON files, as editors, shells and training tools save them."""

import codecs
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from handrail.core.errors import LoadError

_POINTER = b"version https://git-lfs"
_STRING = r'("(?:[^"\\]|\\.)*+")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)


def read_start(file: Path, count: int = -1) -> bytes:
    """The first bytes of a file, or all. Refuses what stands in for a file that was not really uploaded."""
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
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Code pages cannot be told apart, and a wrong guess would change a template or a token.
        line = data.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{file} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(file: Path) -> dict[str, Any]:
    """A JSON object. Comments and trailing commas, which editors allow, are passed over."""
    text = read_text(file)
    if not text.strip():
        raise LoadError(f"{file} is empty. Upload it again.")
    try:
        try:
            value = json.loads(text, object_hook=_special_float)
        except ValueError:
            value = json.loads(_strict(text), object_hook=_special_float, strict=False)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file} is not valid JSON: {error}. Correct it, or upload it again.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{file} is not valid JSON for its purpose: it must hold one object, in braces.")
    return value


def _strict(text: str) -> str:
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return _TRAILING_COMMA.sub(lambda found: found[1] or " ", text).rstrip("\0\x1a \t\n")


def _special_float(value: dict[str, Any]) -> Any:
    # How transformers 5 writes an infinity.
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def some(names: Iterable[str], most: int = 4) -> str:
    """A few of the names, for a message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest
