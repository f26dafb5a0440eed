"""`handrail.evaluate`, which is `handrail eval` for Python code."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from handrail.core.errors import InputError
from handrail.handler.endpoint import EndpointHandler

if TYPE_CHECKING:
    from pydantic import BaseModel

_REPORT_WIDTH = 120


@dataclass(frozen=True)
class Evaluation:
    """The figures of one evaluation. `print` shows the report that `handrail eval` shows."""

    accuracy: float | None  # None if models were compared on rows without labels
    interval: tuple[float, float] | None  # the 95% interval of the accuracy
    rows: int
    correct: int
    failed: int
    loss: float | None
    results: dict[str, Any] = field(repr=False)  # all that `handrail eval --json` prints

    def __str__(self) -> str:
        from rich.console import Console

        from handrail.evaluation.report import print_report

        text = io.StringIO()
        print_report(self.results, Console(file=text, width=_REPORT_WIDTH, force_jupyter=False, force_terminal=False))
        return text.getvalue().strip("\n")

    def to_html(self) -> str:
        """Return the page that `handrail eval --html` writes."""
        from handrail.evaluation.report import to_html

        return to_html(self.results)


def evaluate(
    model: EndpointHandler | str | os.PathLike[str],
    data: Iterable[Any] | str | os.PathLike[str],
    *,
    expected: str | Sequence[str] = (),
    against: str | Sequence[str] = (),
    match: Literal["exact", "loose", "contains", "number"] = "exact",
    limit: int | None = None,
    loss: bool = True,
    as_written: bool = False,
    adapter_id: str | None = None,
    column: str | None = None,
    template: str | None = None,
    schema: "type[BaseModel] | Mapping[str, Any] | None" = None,
    image_root: str | os.PathLike[str] | None = None,
    seed: int = 0,
    api_key: str | Sequence[str] = (),
    progress: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Measure how often a model gives the expected reply. The keywords are the flags of `handrail eval`.

    `model` is a handler, a folder or Hub id to load, or a server's URL. `data` is rows as for `EndpointHandler.map`, or
    the name of a data set. `options` are the settings of a model to load, or else the parameters of every request.
    """
    # These are imported here to keep `import handrail` fast.
    from handrail.batch.spec import JobSpec, make_job_spec
    from handrail.bulk import reading
    from handrail.bulk.answers import check_not_in_call
    from handrail.bulk.parameters import SharedParameters
    from handrail.bulk.progress import with_progress
    from handrail.bulk.schema import ReplySchema
    from handrail.client.address import is_url
    from handrail.data.dataset import open_dataset
    from handrail.data.mapping import ColumnMapping
    from handrail.data.source import Source
    from handrail.evaluation import evaluate as run
    from handrail.evaluation.loaded import LoadedModels
    from handrail.evaluation.matching import Rule
    from handrail.evaluation.servers import WithServers, request_parameters, server_job_spec
    from handrail.evaluation.trial import Models, check_one_reply

    if not isinstance(model, EndpointHandler | str | os.PathLike):
        raise InputError("model", f"should be an EndpointHandler, a folder or a Hub id; got a {type(model).__name__}.")
    if match not in list(Rule):
        raise InputError("match", f"should be one of {', '.join(Rule)}; got {match!r}.")
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise InputError("limit", f"should be a number of rows, from 1 up; got {limit!r}.")
    check_one_reply(options.get("num_return_sequences"))
    columns, others = _names("expected", expected), _names("against", against)
    reply_schema = None if schema is None else ReplySchema(schema)
    with reading.as_input_errors("data"):
        mapping = ColumnMapping(column, template)
        rows = os.fspath(data) if isinstance(data, str | os.PathLike) else reading.open_objects(data, mapping, limit)
        models: Models = run.StoredModels(has_handler=False)
        if isinstance(model, EndpointHandler):
            (service := model._service).check_health()
            check_not_in_call(service)
            shared = SharedParameters(service, options, reply_schema)
            models, parameters = LoadedModels(service, shared, seed), shared.values
            mapping = reading.mapping_for(service, mapping, adapter_id)
            dataset = open_dataset(rows, mapping) if isinstance(rows, str) else rows
            source = Source.survey(dataset, mapping, reading.image_files(service, dataset, image_root))
            job_spec = JobSpec(service.info.name, {}, source, seed)
        else:
            root = None if image_root is None else Path(image_root)
            shape = reply_schema.json_schema if reply_schema else None
            if isinstance(model, str) and is_url(model):
                job_spec = server_job_spec(model, options, rows, mapping, seed, image_root=root, schema=shape)
            else:
                job_spec = make_job_spec(
                    os.fspath(model), options, rows, mapping, seed, image_root=root, schema=shape, adapter_id=adapter_id
                )
            parameters = request_parameters(job_spec.settings)
        results = run.evaluate(
            job_spec,
            columns,
            others,
            adapter_id=adapter_id,
            rule=Rule(match),
            limit=limit,
            with_loss=loss,
            as_written=as_written,
            watch=lambda name, answers, total: with_progress(answers, total, progress, name),
            models=WithServers(models, parameters, _names("api_key", api_key)),
        )
    figures = {name: results[name] for name in ("accuracy", "rows", "correct", "failed", "loss")}
    return Evaluation(interval=results["interval"] and tuple(results["interval"]), results=results, **figures)


def _names(argument: str, given: object) -> list[str]:
    if isinstance(given, str):
        return [given]
    if not (isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)):
        raise InputError(argument, f"should be a name or a list of names; got a {type(given).__name__}.")
    return list(given)
