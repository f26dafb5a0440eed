"""The commands, and how their logs and errors are shown."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

from handrail.cli.admin import load, promote, rollback, unload, versions
from handrail.cli.batch import batch
from handrail.cli.bench import bench
from handrail.cli.bundle import bundle
from handrail.cli.chat import chat
from handrail.cli.check import check
from handrail.cli.dataset import dataset
from handrail.cli.eval import eval
from handrail.cli.export import export
from handrail.cli.generate import generate
from handrail.cli.options import HelpByGroup
from handrail.cli.serve import serve
from handrail.cli.tune import tune
from handrail.core.errors import HandrailError
from handrail.core.garbage import collect_less_often
from handrail.core.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, chat, check, tune, bundle, export, batch, eval, dataset, bench):
    app.command(cls=HelpByGroup, no_args_is_help=True)(command)
app.command(cls=HelpByGroup)(serve)  # hosts start it with no arguments
for command in (versions, load, promote, rollback, unload):
    app.command(cls=HelpByGroup, no_args_is_help=True)(command)


@app.callback(invoke_without_command=True)
def _start(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show every log line, and tracebacks.")] = False,
) -> None:
    """Serve a fine-tuned language model as it was uploaded."""
    if version:
        print(f"handrail {VERSION}")
        raise typer.Exit
    logger = logging.getLogger("handrail")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def main() -> None:
    # Importing torch and transformers makes 300,000 lasting objects. Searching them for cycles again and again, and
    # once more at exit, would add about a second to every command.
    collect_less_often()
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write more than the console's encoding holds
    logger = logging.getLogger("handrail")
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    try:
        app(prog_name="handrail")
    except Exception as error:
        logger.debug("The command failed.", exc_info=True)
        unforeseen = f"{type(error).__name__}: {error}\n`handrail --debug ...` shows where."
        typer.secho(f"Error: {error if isinstance(error, HandrailError) else unforeseen}", err=True, fg="red")
        sys.exit(1)
