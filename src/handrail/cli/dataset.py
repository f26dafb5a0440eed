"""`handrail dataset`: training rows for the next version, made of captures and their feedback."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from handrail.cli.check import print_lines
from handrail.cli.options import Handler, Model, with_settings
from handrail.cli.progress import show_stages
from handrail.core.errors import BatchError
from handrail.core.settings import ServerSettings

_CAPTURES = "The server's folder of captures, with :NAME if several models answered; or one of its files."
_EXCLUDE = "Leave out the questions of this data set, such as your test file. May be repeated."
_ADD = "Also write these earlier training rows, unless a correction replaces them. May be repeated."


@with_settings(ServerSettings)
def dataset(
    model: Model,
    captures: Annotated[str, typer.Argument(metavar="CAPTURES", help=_CAPTURES)],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new .jsonl file.")],
    add: Annotated[list[str] | None, typer.Option(metavar="TRAIN", help=_ADD, show_default=False)] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="TEST", help=_EXCLUDE, show_default=False)] = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The prompt's column in --exclude.")] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Makes the prompt from the columns of --exclude.")
    ] = None,
    unrated: Annotated[bool, typer.Option("--unrated", help="Also keep the replies that nobody has rated.")] = False,
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Turn captured requests with their corrections into rows for TRL, with the prompt that the model is served.

    \b
    Examples:
      handrail dataset ./my-model captures new.jsonl
      handrail dataset ./my-model captures train-2.jsonl --add train.jsonl --exclude test.jsonl
    """
    from handrail.data.mapping import ColumnMapping
    from handrail.tuning.dataset.build import DatasetOptions, build_dataset
    from handrail.tuning.dataset.store import Trust

    if (column or template) and not exclude:
        raise BatchError("--column and --template say where the prompts of --exclude are. Give that too.")
    mapping = ColumnMapping(column, template)
    options = DatasetOptions(model, captures, out, settings, exclude or (), mapping, add or (), unrated, handler)
    with redirect_stdout(sys.stderr), show_stages() as progress:  # a handler's own code may print
        result = build_dataset(options, progress)
    names = {Trust.CORRECTED: "corrected", Trust.GOOD: "rated good", Trust.UNRATED: "unrated", Trust.ADDED: "added"}
    kinds = ", ".join(f"{result.written[trust]:,} {name}" for trust, name in names.items() if result.written[trust])
    form = "chats" if result.are_chats else "text, with the model's template written out"
    print_lines(
        [
            ("Rows", f"{result.written.total():,}: {kinds}"),
            *(("Left out", sentence) for sentence in result.left_out),
            ("Result", f"Wrote {out}, whose prompts and completions are {form}."),
        ]
    )
