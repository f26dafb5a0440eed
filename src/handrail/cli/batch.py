"""`handrail batch`: a file of prompts. `eval` shares its options and its progress bar."""

import importlib.util
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.options import Handler, Model, note, with_settings
from handrail.cli.progress import show_bar
from handrail.core.errors import BatchError
from handrail.core.files import decode_text, parse_json
from handrail.core.settings import (
    HandlerSettings,
    ServerSettings,
)

if TYPE_CHECKING:
    from handrail.batch.job import Progress
    from handrail.batch.output import RowCounts


# What `batch` and `eval` share.
SOURCE_HELP = "JSON, CSV, Parquet or Excel; a saved or Hub data set, with :SPLIT if needed; or a folder of images."
Column = Annotated[
    str | None, typer.Option(metavar="NAME", help="The prompt's column. Unset: found from the data's layout.")
]
Template = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Makes the prompt from columns: 'Summarise: {text}'.")
]
Prompt = Annotated[str | None, typer.Option(metavar="TEXT", help="What to ask about every image.")]
ImageColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of image files. Unset: image or images. '': none.")
]
ImageRoot = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Images may be here, as well as in the input's folder.")
]
Schema = Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON Schema, which every reply then follows.")]
Seed = Annotated[int, typer.Option(metavar="N", help="Decides the draws of rows that sample and have no seed.")]


@with_settings(ServerSettings, HandlerSettings)
def batch(
    model: Model,
    source: Annotated[str, typer.Argument(metavar="IN", help=SOURCE_HELP)],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="A .jsonl or .csv file. If begun, it is resumed.")],
    column: Column = None,
    template: Template = None,
    prompt: Prompt = None,
    image_column: ImageColumn = None,
    image_root: ImageRoot = None,
    schema: Schema = None,
    continue_final_message: Annotated[
        bool, typer.Option("--continue-final-message", help="Go on with a chat's last answer, instead of replacing it.")
    ] = False,
    seed: Seed = 0,
    ray: Annotated[bool, typer.Option("--ray", help="Spread the job over a Ray cluster.")] = False,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="With --ray: copies of the model. Unset: one a GPU, or one a machine."),
    ] = None,
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Answer a file of prompts. If the job is stopped, the same command resumes it.

    \b
    Examples:
      handrail batch ./my-model prompts.csv replies.csv
      handrail batch ./my-model receipts/ totals.jsonl --prompt 'Read this.' --schema receipt.json
    """
    from handrail.batch.job import here, run_job
    from handrail.batch.spec import make_job_spec
    from handrail.data.mapping import ColumnMapping

    if workers and not ray:
        raise BatchError("--workers goes with --ray. Without Ray, one copy of the model uses the whole machine.")
    if ray and not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise BatchError("--ray needs Ray Data: pip install 'handrail[ray]'.")
    job_spec = make_job_spec(
        model,
        settings,
        source,
        ColumnMapping(column, template, prompt=prompt, continue_final_message=continue_final_message),
        seed,
        handler,
        image_column=image_column,
        image_root=image_root,
        schema=read_schema(schema),
        output=output,
    )
    note(job_spec.source.describe())
    began = time.monotonic()
    with show_progress(job_spec.source.count) as progress:
        if ray:
            from handrail.deploy.ray_data import on_ray

            summary = run_job(job_spec, output, partial(on_ray, workers=workers), progress)
        else:
            summary = run_job(job_spec, output, here, progress)
    counts = summary.counts
    errors = f"{counts.errors:,} with an error" + (
        f" (the first is row {counts.first_error:,})" if counts.errors else ""
    )
    typer.echo(f"{output}: {counts.rows:,} rows, {errors}.")
    if summary.resumed_after:
        note(f"Resumed after row {summary.resumed_after:,}.")
    work = f"Generated {summary.generated_tokens:,} tokens" if summary.generated_tokens else "Finished"
    note(f"{work} in {time.monotonic() - began:,.1f} s, loading included.")


def read_schema(file: Path | None) -> dict[str, Any] | None:
    if file is None:
        return None
    try:
        schema = parse_json(decode_text(file.read_bytes()))
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise BatchError(f"--schema {file} cannot be read as a file of JSON: {why}.") from None
    if not isinstance(schema, dict):
        raise BatchError(f"--schema {file} should hold a JSON Schema, which is an object.")
    return schema


@contextmanager
def show_progress(total: int) -> Iterator["Progress"]:
    """Yield a callback that reports how many rows are done, and how many of them failed."""

    def report(counts: "RowCounts") -> None:
        caption = f"rows, {counts.errors:,} with an error"
        show(counts.rows, total, caption, f"{counts.rows:,} of {total:,} {caption}.")

    with show_bar() as show:
        yield report
