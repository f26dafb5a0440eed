"""What `eval` and `bench` share: they take a model or a URL, and give results on standard output and as HTML."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from handrail.cli.options import note
from handrail.core.errors import BatchError
from handrail.core.files import write_atomically
from handrail.core.json_values import Json

if TYPE_CHECKING:
    from rich.console import Console

ModelOrUrl = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a Hub id, or the URL of a running server.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report to this .html file.")]
_PIPED_WIDTH = 140


def check_report_file(file: Path, data: Path) -> None:
    """Raise BatchError unless `file` is an .html file in a writable folder.

    Requiring that suffix keeps a slip from overwriting the data or one of the model's files.
    """
    if file.suffix.lower() not in (".html", ".htm") or (file.exists() and not file.is_file()) or file == data:
        raise BatchError(f"--html {file} should name a file of its own that ends in .html.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise BatchError(f"--html {file} cannot be written: {file.parent} is not a folder that you may write to.")


def write_report(page: str, file: Path) -> str | None:
    """Write the HTML report, and return the cause if that fails."""
    try:
        write_atomically(file, page.encode())
    except OSError as error:
        return f"Cannot write to {file}: {error.strerror}."
    note(f"Wrote {file}.")
    return None


def print_results(results: Json, as_json: bool, print_report: Callable[[Json, "Console"], None]) -> str | None:
    """Print the results, and return the cause if standard output does not take all of them."""
    from rich.console import Console

    try:
        if as_json:
            print(json.dumps(results, indent=2), flush=True)
        else:
            print_report(results, Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH))
    except BrokenPipeError:  # A reader such as `head` has seen enough, and the command ends quietly.
        raise
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Otherwise Python tries the same write again as it exits, and prints a traceback.
        return f"Cannot write the results to standard output: {error.strerror}."
    return None
