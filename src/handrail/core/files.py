"""Helpers that read text and JSON files however an editor saved them, and that write a file atomically."""

import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonc


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, drop any byte-order mark, and turn every line ending into a line feed.

    Anything else raises UnicodeDecodeError. Legacy code pages cannot be told apart, and a wrong guess would change a
    template or a token.
    """
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse JSON that may have comments, trailing commas and line breaks in strings, or raise ValueError.

    This is several times slower than `json.loads`, which matters from a few megabytes up.
    """
    try:
        # Some tools pad a file with zeros, or end it with Ctrl-Z.
        return jsonc.loads(text.rstrip("\0\x1a \t\n"), object_hook=object_hook, strict=False)
    except RecursionError as error:
        raise ValueError(str(error)) from None
    except json.JSONDecodeError as error:
        if error.doc.strip() == text.strip():
            raise
        # The parser counts lines after it has removed the comments, so quote the text beside the line number.
        raise ValueError(f"{error} without the comments, at {error.doc[error.pos :][:30]!r}") from None


def write_atomically(file: Path, data: bytes, durable: bool = False) -> None:
    """Replace a file in one step. With `durable`, even a loss of power leaves either the old file or the new one."""
    draft = file.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        if durable:
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
