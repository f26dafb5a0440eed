"""`handrail eval`: a model's accuracy on a file of examples."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.batch import (
    SOURCE_HELP,
    Column,
    ImageColumn,
    ImageRoot,
    Prompt,
    Schema,
    Seed,
    Template,
    read_schema,
    show_progress,
)
from handrail.cli.options import AdapterId, Handler, Model, note, with_settings
from handrail.core.errors import BatchError
from handrail.core.files import write_atomically
from handrail.core.settings import HandlerSettings, ServerSettings

if TYPE_CHECKING:
    from handrail.evaluation.matching import Rule
    from handrail.evaluation.trial import Answer

_AGAINST = (
    "Compare with a folder or Hub id, folders inside MODEL ('checkpoint-*'), an adapter's name, base, int8, int4 or "
    "SETTING=VALUE. May be repeated."
)
_EXPECTED = (
    "The column of right replies. Repeated, the columns are the fields of one JSON object. "
    "Unset: expected, completion, or the answer in the data's layout."
)
_PIPED_WIDTH = 140
Expected = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help=_EXPECTED, show_default=False)]
Match = Annotated[str, typer.Option(metavar="RULE", help="What counts as right: exact, loose, contains or number.")]


@with_settings(ServerSettings, HandlerSettings)
def eval(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help=SOURCE_HELP)],
    expected: Expected = None,
    against: Annotated[list[str] | None, typer.Option(metavar="OTHER", help=_AGAINST, show_default=False)] = None,
    match: Match = "exact",
    fail_under: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Exit with 1 if MODEL's accuracy is below this: 0.9 or 90%.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report to this .html file.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="Take only the first N rows.")] = None,
    loss: Annotated[bool, typer.Option(help="Also measure the loss on the expected text.")] = True,
    as_written: Annotated[
        bool, typer.Option("--as-written", help="Keep the rows' system prompt and markup, as your callers send them.")
    ] = False,
    adapter_id: AdapterId = None,
    column: Column = None,
    template: Template = None,
    prompt: Prompt = None,
    image_column: ImageColumn = None,
    image_root: ImageRoot = None,
    schema: Schema = None,
    seed: Seed = 0,
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure how often the model gives the expected reply, alone or against others.

    If the rows have no expected replies, --against reports how often the models agree.

    \b
    Examples:
      handrail eval ./my-model test.csv --expected label
      handrail eval ./my-run test.jsonl --against 'checkpoint-*' --against base --html report.html
    """
    from handrail.batch.spec import make_job_spec
    from handrail.data.mapping import ColumnMapping
    from handrail.evaluation.evaluate import evaluate
    from handrail.evaluation.sections import no_verdict

    rule = parse_rule(match)
    least = None if fail_under is None else parse_fraction("--fail-under", fail_under)
    if html:
        _check_report_file(html, Path(data))
    mapping, shape = ColumnMapping(column, template, prompt=prompt), read_schema(schema)
    with redirect_stdout(sys.stderr):  # a handler's own prints would spoil the JSON
        job_spec = make_job_spec(
            model,
            settings,
            data,
            mapping,
            seed,
            handler,
            adapter_id=adapter_id,
            image_column=image_column,
            image_root=image_root,
            schema=shape,
        )
        results = evaluate(
            job_spec,
            expected or (),
            against or (),
            adapter_id=adapter_id,
            rule=rule,
            limit=limit,
            with_loss=loss,
            as_written=as_written,
            needs_accuracy=least is not None,
            watch=_watch,
        )
    # The file comes first, because a closed pipe ends the command while it prints.
    problems = [_write_report(results, html) if html else None, _print_results(results, as_json)]
    if results["failed"] == results["rows"]:
        problems.append("Every row failed, so nothing was measured. The report has the errors.")
    elif least is not None and results["accuracy"] < least:
        right = f"{results['correct']:,} of {results['scored']:,} rows are right"
        problems.append(f"{right} ({results['accuracy']:.2%}), which is below --fail-under {fail_under}.")
    problems += [f"--against {name} was not measured. {error}" for name, error in results["not_measured"].items()]
    problems += [
        f"--against {no_verdict(each)}"
        for each in results["comparisons"]
        if not each["scored" if results["scored"] else "rows"]
    ]
    if any(problems):
        raise BatchError("\n".join(filter(None, problems)))


def _write_report(results: dict[str, Any], file: Path) -> str | None:
    """Write the HTML report, and return the cause if that fails."""
    from handrail.evaluation.report import to_html

    try:
        write_atomically(file, to_html(results).encode())
    except OSError as error:
        return f"Cannot write to {file}: {error.strerror}."
    note(f"Wrote {file}.")
    return None


def _print_results(results: dict[str, Any], as_json: bool) -> str | None:
    """Print the results, and return the cause if standard output does not take all of them."""
    from rich.console import Console

    from handrail.evaluation.report import print_report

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


def parse_rule(match: str) -> "Rule":
    from handrail.evaluation.matching import Rule

    if match not in list(Rule):
        raise BatchError(f"--match should be one of {', '.join(Rule)}; got {match!r}.")
    return Rule(match)


def parse_fraction(flag: str, text: str) -> float:
    """Parse a flag's value, such as "0.9" or "90%", into a number from 0 to 1."""
    found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", text.strip())
    if not found or (share := float(found[1] + ("e-2" if found[2] else ""))) > 1:
        raise BatchError(f"{flag} should be from 0 to 1, or a percentage such as 90%; got {text!r}.")
    return share


def _check_report_file(file: Path, data: Path) -> None:
    """Raise BatchError unless `file` is an .html file in a writable folder.

    Requiring that suffix keeps a slip from overwriting the data or one of the model's files.
    """
    if file.suffix.lower() not in (".html", ".htm") or (file.exists() and not file.is_file()) or file == data:
        raise BatchError(f"--html {file} should name a file of its own that ends in .html.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise BatchError(f"--html {file} cannot be written: {file.parent} is not a folder that you may write to.")


def _watch(name: str, answers: Iterator["Answer"], total: int) -> Iterator["Answer"]:
    from handrail.batch.output import RowCounts

    counts = RowCounts()
    note(f"Evaluating {name}.")
    with show_progress(total) as progress:
        progress(counts)
        for answer in answers:
            counts.count(bool(answer.error))
            progress(counts)
            yield answer
