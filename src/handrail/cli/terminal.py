"""Replies go to standard output and everything else to standard error, so that a pipe gets the text alone."""

import re
import sys
from contextlib import closing
from typing import TYPE_CHECKING

import typer

from handrail.core.events import Delta
from handrail.core.query import Query

if TYPE_CHECKING:
    from handrail.service import Service

# A terminal would obey these.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(text: str) -> None:
    typer.secho(text, err=True, dim=True)


def print_reply(service: "Service", query: Query) -> str:
    """Print a reply as it is made, and return it."""
    with closing(service.events(service.prepare([query]))) as events:
        try:
            for event in events:
                if isinstance(event, Delta):
                    text = event.piece.text
                    print(_CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
                else:
                    completion = event.completion
        finally:
            print(flush=True)
    if completion.finish_reason == "length":
        note(f"Cut off at token {len(completion.tokens)}, by --max-new-tokens or the model's context.")
    return completion.text
