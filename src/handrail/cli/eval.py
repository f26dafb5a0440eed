"""`handrail eval`: a model's accuracy on a file of examples."""

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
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
from handrail.cli.options import AdapterId, Handler, note, with_settings
from handrail.cli.results import Html, ModelOrUrl, check_report_file, print_results, write_report
from handrail.client.address import is_url
from handrail.core.errors import BatchError
from handrail.core.settings import HandlerSettings, ServerSettings

if TYPE_CHECKING:
    from handrail.evaluation.matching import Rule
    from handrail.evaluation.trial import Answer

_AGAINST = (
    "Compare with a folder, Hub id or URL, folders inside MODEL ('checkpoint-*'), an adapter's name, base, int8, int4 "
    "or SETTING=VALUE. May be repeated."
)
_EXPECTED = (
    "The column of right replies. Repeated, the columns are the fields of one JSON object. "
    "Unset: expected, completion, or the answer in the data's layout."
)
Expected = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help=_EXPECTED, show_default=False)]
Match = Annotated[str, typer.Option(metavar="RULE", help="What counts as right: exact, loose, contains or number.")]


@with_settings(ServerSettings, HandlerSettings)
def eval(
    model: ModelOrUrl,
    data: Annotated[str, typer.Argument(metavar="DATA", help=SOURCE_HELP)],
    expected: Expected = None,
    against: Annotated[list[str] | None, typer.Option(metavar="OTHER", help=_AGAINST, show_default=False)] = None,
    match: Match = "exact",
    fail_under: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Exit with 1 if MODEL's accuracy is below this: 0.9 or 90%.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Html = None,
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
    keys: Annotated[
        list[str] | None,
        typer.Option("--api-key", metavar="KEY", help="The key for a URL. With several servers, once for each."),
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure how often the model gives the expected reply, alone or against others.

    If the rows have no expected replies, --against reports how often the models agree.

    \b
    Examples:
      handrail eval ./my-model test.csv --expected label
      handrail eval ./my-run test.jsonl --against 'checkpoint-*' --against base --html report.html
      handrail eval ./my-model-v2 questions.jsonl --against http://localhost:8080
    """
    from handrail.batch.spec import make_job_spec
    from handrail.data.mapping import ColumnMapping
    from handrail.evaluation.evaluate import StoredModels, evaluate
    from handrail.evaluation.report import print_report, to_html
    from handrail.evaluation.sections import no_verdict
    from handrail.evaluation.servers import WithServers, request_parameters, server_job_spec

    rule = parse_rule(match)
    least = None if fail_under is None else parse_fraction("--fail-under", fail_under)
    if html:
        check_report_file(html, Path(data))
    mapping, shape = ColumnMapping(column, template, prompt=prompt), read_schema(schema)
    with redirect_stdout(sys.stderr):  # a handler's own prints would spoil the JSON
        reading: dict[str, Any] = {"image_column": image_column, "image_root": image_root, "schema": shape}
        if not is_url(model):
            job_spec = make_job_spec(model, settings, data, mapping, seed, handler, adapter_id=adapter_id, **reading)
        elif handler:
            raise BatchError("--handler is for a model's files. A server runs the handler that it was started with.")
        else:
            job_spec = server_job_spec(model, settings, data, mapping, seed, **reading)
        models = WithServers(StoredModels(handler is not None), request_parameters(job_spec.settings), keys or ())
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
            models=models,
        )
    # The file comes first, because a closed pipe ends the command while it prints.
    problems = [write_report(to_html(results), html) if html else None, print_results(results, as_json, print_report)]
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
