"""Text files, however an editor saved them, and writes that leave no half of a file."""

import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonc


def decode_text(data: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark, and any line endings. Raises UnicodeDecodeError.

    Code pages cannot be told apart, and a wrong guess would change a template or a token.
    """
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """JSON as people edit it: with comments, trailing commas, and line breaks in strings. Raises ValueError.

    Several times slower than `json.loads`, which matters from a few megabytes up.
    """
    try:
        # Some tools pad a file with zeros, or end it with Ctrl-Z.
        return jsonc.loads(text.rstrip("\0\x1a \t\n"), object_hook=object_hook, strict=False)
    except RecursionError as error:
        raise ValueError(str(error)) from None
    except json.JSONDecodeError as error:
        if error.doc.strip() == text.strip():
            raise
        # The parser counts lines once the comments are out, so the number alone could mislead.
        raise ValueError(f"{error} without the comments, at {error.doc[error.pos :][:30]!r}") from None


def write_atomically(file: Path, data: bytes) -> None:
    draft = file.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
