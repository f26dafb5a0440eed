"""`handrail batch`."""

import importlib.util
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.options import Model, with_settings
from handrail.cli.terminal import note
from handrail.core.settings import HandlerSettings, ServerSettings, resolve_settings

if TYPE_CHECKING:
    from handrail.batch.job import Progress
    from handrail.batch.output import Tally

_LOG_SECONDS = 30


@with_settings(ServerSettings, HandlerSettings)
def batch(
    model: Model,
    source: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines, CSV or Parquet.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="A .jsonl or .csv file. If begun, it is resumed.")],
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The prompt's column. Unset: inputs, messages or prompt.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Makes the prompt from columns: 'Summarise: {text}'.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the draws of rows that sample and have no seed.")] = 0,
    ray: Annotated[bool, typer.Option("--ray", help="Spread the job over a Ray cluster.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="With --ray: copies of the model. Unset: one a GPU, or one a machine.")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Answer a file of prompts. If the job is stopped, the same command resumes it."""
    from handrail.batch.job import Order, here, run_job
    from handrail.batch.rows import BatchError, Recipe
    from handrail.batch.source import Source

    resolve_settings(settings)
    if workers and not ray:
        raise BatchError("--workers goes with --ray. Without Ray, one copy of the model uses the whole machine.")
    if ray and not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise BatchError("--ray needs Ray Data: pip install 'handrail[ray]'.")
    order = Order(model, settings, Source.survey(source, Recipe(column, template)), seed)
    began = time.monotonic()
    with _progress(order.source.count) as progress:
        if ray:
            from handrail.deploy.ray_data import on_ray

            summary = run_job(order, output, partial(on_ray, workers=workers), progress)
        else:
            summary = run_job(order, output, here, progress)
    tally = summary.tally
    errors = f"{tally.errors:,} with an error" + (f" (the first is row {tally.first_error:,})" if tally.errors else "")
    typer.echo(f"{output}: {tally.rows:,} rows, {errors}.")
    if summary.resumed_after:
        note(f"Resumed after row {summary.resumed_after:,}.")
    note(f"Generated {summary.generated_tokens:,} tokens in {time.monotonic() - began:,.1f} s, loading included.")


@contextmanager
def _progress(total: int) -> Iterator["Progress"]:
    """A bar on a terminal, and a line now and then in a log. It starts at the first report, after the load."""
    from rich import progress
    from rich.console import Console

    console, logged = Console(stderr=True), time.monotonic()
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)

    def report(tally: "Tally") -> None:
        nonlocal logged
        if not bar.task_ids:
            bar.add_task("", total=total, completed=tally.rows)
            bar.start()
        bar.update(bar.task_ids[0], completed=tally.rows, description=f"rows, {tally.errors:,} with an error")
        if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            note(f"{tally.rows:,} of {total:,} rows, {tally.errors:,} with an error.")

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
