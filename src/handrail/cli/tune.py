"""`handrail tune`: a faster or lighter copy of a model, made from its training rows."""

import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.batch import Column, Template
from handrail.cli.check import TrainerConfig, print_lines
from handrail.cli.data_report import data_lines
from handrail.cli.eval import Expected, Match, parse_fraction, parse_rule
from handrail.cli.options import AdapterId, Model, with_settings
from handrail.cli.progress import show_stages
from handrail.core.settings import ServerSettings
from handrail.core.settings_format import FILE_NAME

if TYPE_CHECKING:
    from handrail.check.training.findings import DataReport
    from handrail.tuning.measurement import Measurement
    from handrail.tuning.tune import TuneResult

_DATA = "The training rows, as a file, a folder or a Hub data set. Rows without replies get the model's."
_MOST_LOST = "Round to the lightest format that loses at most this share of the held-out rows, such as 1%."


@with_settings(ServerSettings)
def tune(
    model: Model,
    data: Annotated[str, typer.Option(metavar="TRAIN", help=_DATA, show_default=False)],
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The new folder for the tuned model.", show_default=False)
    ],
    max_accuracy_loss: Annotated[str | None, typer.Option(metavar="SHARE", help=_MOST_LOST, show_default=False)] = None,
    match: Match = "exact",
    expected: Expected = None,
    column: Column = None,
    template: Template = None,
    adapter_id: AdapterId = None,
    trainer_config: TrainerConfig = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Make a faster copy of a model from its training rows. With --quantize, also round it to suit them.

    \b
    Examples:
      handrail tune ./my-model --data train.jsonl --out ./my-model-tuned
      handrail tune ./my-model --data train.jsonl --out ./my-model-int4 --quantize int4
    """
    from handrail.check.training.run import TrainingData
    from handrail.data.mapping import ColumnMapping
    from handrail.tuning import tune as tuning

    options = tuning.TuneOptions(
        model,
        TrainingData(data, trainer_config),
        out.expanduser(),
        settings,
        None if max_accuracy_loss is None else parse_fraction("--max-accuracy-loss", max_accuracy_loss),
        adapter_id,
        ColumnMapping(column, template),
        expected or (),
        parse_rule(match),
    )
    if not logging.getLogger("handrail").isEnabledFor(logging.DEBUG):
        for module in ("assembly", "adapters"):  # each load would be announced, and the last under a passing name
            logging.getLogger(f"handrail.service.{module}").setLevel(logging.WARNING)
    stdout, has_mismatch = sys.stdout, False

    def show_comparison(report: "DataReport | str") -> None:
        nonlocal has_mismatch
        with redirect_stdout(stdout):
            if isinstance(report, str):
                print_lines([("Data", f"The prompts were not compared with those of training. {report}")])
            else:
                has_mismatch = bool(report.mismatches)
                print_lines(data_lines(report))

    with redirect_stdout(sys.stderr), show_stages() as progress:  # libraries and a repo's own code print
        result = tuning.tune(options, show_comparison, progress)
    typer.echo("\n" + "".join(f"{title:<30}{before:>12}{after:>12}\n" for title, before, after in _table(result)))
    print_lines(_outcome(result, out))
    if has_mismatch:
        fix = f"Put any lines under Set into {out / FILE_NAME}."
        print_lines([("Warning", f"Callers still do not get the prompt of training. {fix}")])


def _table(result: "TuneResult") -> Iterator[tuple[str, str, str]]:
    from handrail.planning.option import size

    before, after = sides = result.before, result.after
    yield f"On {len(before.answers):,} held-out rows", "Before", "After"
    yield "Tokens a second, one caller", f"{before.tokens_per_second:,.1f}", f"{after.tokens_per_second:,.1f}"
    yield "Weights in memory", size(before.weight_bytes), size(after.weight_bytes)
    if result.has_expected:
        yield "Accuracy", _accuracy(before), _accuracy(after)
    same = sum(one.text == other.text for one, other in zip(*(side.answers for side in sides), strict=True))
    yield "The same reply", "", f"{same:,} of {len(after.answers):,}"


def _accuracy(measurement: "Measurement") -> str:
    return f"{sum(measurement.right) / len(measurement.right):.1%}"


def _outcome(result: "TuneResult", out: Path) -> Iterator[tuple[str, str]]:
    from handrail.checkpoint.draft_file import DRAFT_FILE
    from handrail.tuning.learning import SHARED_BY

    learnt = result.learnt
    written = f", of which the model answered {learnt.written:,}" if learnt.written else ""
    yield "Drafts", f"{result.ngrams:,} n-grams from {len(learnt.rows):,} different rows{written}."
    yield "Drafts", f"{DRAFT_FILE} holds pieces of their replies: those that {SHARED_BY} or more of the rows share."
    for name, rejected in result.rejected.items():
        yield "Rounding", f"{name} loses too much: {_accuracy(rejected)} against {_accuracy(result.before)}."
    if result.rounded:
        yield "Rounding", f"The weights are rounded to {result.rounded}, which changes some answers."
    elif result.rejected:
        yield "Rounding", "No format is within the limit, so the weights are as they were."
    if result.before.plan != result.after.plan:
        yield "Loaded as", f"Before: {result.before.plan}\nAfter: {result.after.plan}"
    if learnt.faults:
        yield "Warning", f"{len(learnt.faults):,} of the rows were left out. The first is {learnt.faults[0]}"
    if failed := [each.error for each in result.after.answers if each.error]:
        yield "Warning", f"{len(failed):,} of the held-out rows failed, and count as wrong. The first: {failed[0]}"
    yield "Result", f"Wrote {out}. Serve, evaluate or bundle it as any other model."
