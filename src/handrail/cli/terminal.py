"""Replies go to standard output and everything else to standard error, so that a pipe gets the text alone."""

import re
import sys
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from handrail.core.output import join_outputs
from handrail.core.request import Request

if TYPE_CHECKING:
    from handrail.service import Service

# A terminal would obey these.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(text: str) -> None:
    typer.secho(text, err=True, dim=True)


def print_reply(service: "Service", query: Request) -> str:
    """Print a reply as it is made, and return it."""
    parts = []
    with closing(service.outputs(service.prepare([replace(query, stream=True)]))) as outputs:
        try:
            for output in outputs:
                parts.append(output)
                print(
                    _CONTROL_CHARACTERS.sub("", output.text) if sys.stdout.isatty() else output.text, end="", flush=True
                )
        finally:
            print(flush=True)
    reply = join_outputs(parts)
    if reply.finish_reason == "length":
        note(f"Cut off at token {len(reply.tokens)}, by --max-new-tokens or the model's context.")
    return reply.text
