"""`handrail bench`: a model's speed and memory on this machine, or a load test of a running server."""

import json
import math
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.batch import SOURCE_HELP
from handrail.cli.options import note, with_settings
from handrail.cli.progress import show_bar
from handrail.cli.results import ModelOrUrl, check_report_file, print_results, write_report
from handrail.client.address import Address, is_url
from handrail.core.errors import BatchError
from handrail.core.files import parse_json
from handrail.core.json_values import Json
from handrail.core.settings import (
    GenerationSettings,
    HandlerSettings,
    LimitSettings,
    PromptSettings,
    ServerSettings,
    Settings,
)

if TYPE_CHECKING:
    from handrail.bench.load.run import LoadSpec
    from handrail.data.mapping import ColumnMapping

_LARGEST = 1_000_000  # of any rate, count or number of seconds


def _option(flag: str, metavar: str, help: str, **options: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, **options)


def _number(flag: str, metavar: str, help: str) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not (math.isfinite(value) and 1 / _LARGEST <= value <= _LARGEST):
            raise typer.BadParameter(f"should be above 0, and at most {_LARGEST:,}.")
        return value

    return _option(flag, metavar, help, callback=check)


@with_settings(ServerSettings, HandlerSettings, LimitSettings, PromptSettings, GenerationSettings)
def bench(
    context: typer.Context,
    model: ModelOrUrl,
    rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Times to run each short workload. The median is shown.")
    ] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    data: Annotated[str | None, _option("--data", "DATA", f"The rows to send: {SOURCE_HELP}")] = None,
    rate: Annotated[
        float | None, _number("--rate", "N", "Requests a second. Unset: find the highest that keeps the limits.")
    ] = None,
    max_latency: Annotated[
        float | None, _number("--max-latency", "SECONDS", "The limit on p95 of a whole reply.")
    ] = None,
    max_first_token: Annotated[
        float | None, _number("--max-first-token", "SECONDS", "The limit on p95 of the time to the first token.")
    ] = None,
    duration: Annotated[float, _number("--duration", "SECONDS", "How long requests arrive, at each rate.")] = 30,
    requests: Annotated[int, _number("--requests", "N", "The most requests, at each rate.")] = 1000,
    timeout: Annotated[float, _number("--timeout", "SECONDS", "A request that takes longer has failed.")] = 60,
    key: Annotated[str | None, _option("--api-key", "KEY", "The server's key.")] = None,
    max_tokens: Annotated[
        int | None, _number("--max-new-tokens", "N", "The most tokens of a reply. Unset: as the server decides.")
    ] = None,
    extra_body: Annotated[
        str | None, _option("--extra-body", "JSON", 'Fields for every request: {"temperature": 0}.')
    ] = None,
    column: Annotated[str | None, _option("--column", "NAME", "The prompt's column, as for batch.")] = None,
    template: Annotated[str | None, _option("--template", "TEXT", "Makes the prompt, as for batch.")] = None,
    image_column: Annotated[
        str | None, _option("--image-column", "NAME", "The column of image files, as for batch.")
    ] = None,
    seed: Annotated[int, _option("--seed", "N", "Decides the order of the rows and when they arrive.")] = 0,
    html: Annotated[Path | None, _option("--html", "FILE", "Also write a report with a chart to this file.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure the model's speed and memory on this machine, or load-test a running server.

    For a model, speculation and the prefix cache are off. Last, speculation is timed on a GPU, and so is a
    --draft-model. The options from --data to --html are for a URL.

    \b
    Examples:
      handrail bench ./my-model --quantize int8
      handrail bench http://localhost:8080 --data test.jsonl --rate 5
      handrail bench http://localhost:8080 --data test.jsonl --max-latency 2
    """
    _check_flags(context, is_url(model))
    if not is_url(model):
        _measure_model(model, settings, rounds, as_json)
        return
    from handrail.bench.load.latency import Limits
    from handrail.bench.load.run import LoadSpec
    from handrail.data.mapping import ColumnMapping

    address, limits = Address.parse(model), Limits(max_latency, max_first_token)
    if data is None:
        raise BatchError("A load test sends your rows. Give them with --data FILE.")
    if not (rate or limits):
        raise BatchError("Give --rate N to test one rate, or --max-latency SECONDS to find the highest that keeps it.")
    if max(limits.by_figure.values(), default=0) >= timeout:
        raise BatchError(f"A limit should be below --timeout, which is {timeout:g} seconds.")
    parameters = {"max_new_tokens": max_tokens} if max_tokens else {}
    spec = LoadSpec(rate, limits, duration, requests, timeout, seed, parameters, _parse_body(extra_body))
    _load_test(address, key, data, ColumnMapping(column, template), image_column, spec, as_json, html)


def _check_flags(context: typer.Context, for_server: bool) -> None:
    """Raise BatchError if a flag for a model was given with a URL, or one for a URL with a model."""
    for each in context.command.params:
        source = context.get_parameter_source(str(each.name))
        is_given = source and source.name == "COMMANDLINE" and each.name not in ("model", "as_json")
        if is_given and (each.name == "rounds" or each.name in Settings.model_fields) == for_server:
            if for_server:
                raise BatchError(f"{each.opts[0]} is for a model's files, and cannot change a running server.")
            raise BatchError(f"{each.opts[0]} is for a load test. Start `handrail serve`, and give its URL as MODEL.")


def _parse_body(text: str | None) -> Json:
    try:
        if isinstance(body := parse_json(text or "{}"), dict) and body.get("n", 1) == 1:
            return body
    except ValueError:
        pass
    raise BatchError("""--extra-body should be a JSON object that asks for one reply, such as '{"temperature": 0}'.""")


def _load_test(
    address: Address,
    key: str | None,
    data: str,
    mapping: "ColumnMapping",
    image_column: str | None,
    spec: "LoadSpec",
    as_json: bool,
    html: Path | None,
) -> None:
    from handrail.bench.load.report import print_report, to_html, verdict
    from handrail.bench.load.run import load_test
    from handrail.client.bodies import open_source
    from handrail.client.server import Server

    if html:
        check_report_file(html, Path(data))
    source = open_source(data, mapping, image_column)
    note(source.describe(expected=()))
    note("Warming the server up. If its replies are long, --max-new-tokens shortens them.")

    def progress(rate: float, ended: int, total: int) -> None:
        show(ended, total, f"requests at {rate:g} a second", f"{ended:,} of {total:,} requests at {rate:g} a second.")

    with closing(Server(address, key)) as server, show_bar() as show:
        results = load_test(server, source, spec, progress)
    problems = [write_report(to_html(results), html) if html else None, print_results(results, as_json, print_report)]
    problems += [None if results["highest_rate"] else verdict(results), results["stopped"]]
    if any(problems):
        raise BatchError("\n".join(filter(None, problems)))


def _measure_model(model: str, settings: dict[str, Any], rounds: int, as_json: bool) -> None:
    from handrail.bench.local import Figure, measure

    figures = {}

    def show(figure: Figure) -> None:
        figures[figure.name] = {"value": figure.value, "unit": figure.unit, "error": figure.error}
        if not as_json:
            print(figure, flush=True)

    about = measure(model, settings, rounds, show)
    summary = "{model}: {plan}; runner {runner}, {threads} threads\n\nFor a bug report:\n{report}".format(**about)
    print(json.dumps(about | {"figures": figures}, indent=2) if as_json else summary)
    if any(figure["error"] for figure in figures.values()):
        raise typer.Exit(1)
