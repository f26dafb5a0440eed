"""Text files, however an editor saved them, and writes that leave no half of a file."""

import json
import uuid
from pathlib import Path


def decode_text(data: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark, and any line endings. Raises UnicodeDecodeError.

    Code pages cannot be told apart, and a wrong guess would change a template or a token.
    """
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(file: Path, data: bytes) -> None:
    draft = file.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
