"""Turns the bytes of a text file, which may be gzipped, into lines."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, cast

from handrail.core.errors import BatchError
from handrail.data.files.base import DataFile

MAX_ROW = 16_000_000  # characters
# Matches a byte that `open_text` could not decode.
UNDECODED = re.compile("[\udc80-\udcff]")
# The code pages in which Excel on Windows saves plain CSV.
_CODE_PAGES = (*(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))), "gb18030", "big5")
_BLOCK = 1 << 16


@contextmanager
def open_bytes(file: DataFile) -> Iterator[IO[bytes]]:
    """Open the file's unpacked bytes. Raise BatchError if it cannot be read, even part of the way through."""
    try:
        with gzip.open(file.path) if file.is_gzip else file.path.open("rb") as stream:
            yield cast(IO[bytes], stream)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BatchError(f"{file} is a damaged gzip file ({error}). Copy or download it again.") from None
    except OSError as error:
        raise BatchError(f"The input {file} cannot be read: {error.strerror}.") from None


@contextmanager
def open_text(file: DataFile) -> Iterator[IO[str]]:
    """Open the file as text. Bad bytes are let through as surrogates, so that a reader can say which line has them."""
    errors = "strict" if file.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with open_bytes(file) as stream, io.TextIOWrapper(stream, file.encoding, errors) as text:
        try:
            yield text
        except UnicodeError:
            raise BatchError(f"{file} starts as {file.encoding.upper()} and is not. Save it as UTF-8.") from None


def read_lines(file: DataFile) -> Iterator[str]:
    """Yield the file's lines. Every line ending becomes a line feed, inside quotes too."""
    with open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise BatchError(f"Line {number:,} of {file} is over the limit of {MAX_ROW:,} characters.")
            # Concatenated files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
            yield line.removeprefix("\ufeff").removesuffix("\x1a")


def unicode_encoding(file: DataFile) -> str:
    """Return which of UTF-8, UTF-16 and UTF-32 the file starts as."""
    with open_bytes(file) as stream:
        return json.detect_encoding(stream.read(4))


def code_page(file: DataFile, max_bytes: int | None) -> str | None:
    """Return the Windows code page of a file whose first text beyond ASCII is not UTF-8, and otherwise None."""
    with open_bytes(file) as stream:
        blocks = iter(lambda: stream.read(_BLOCK) + stream.readline(MAX_ROW), b"")
        searched = islice(blocks, max_bytes and max_bytes // _BLOCK)
        first = next((block for block in searched if not block.isascii()), b"")
        lines = [line for line in first.splitlines() if not line.isascii()]
        if not lines or not UNDECODED.search(lines[0].decode(errors="surrogateescape")):
            return None
        lines += (line for block in islice(blocks, 64) for line in block.splitlines() if not line.isascii())
    import chardet

    return chardet.detect(b"\n".join(lines), include_encodings=_CODE_PAGES)["encoding"]
