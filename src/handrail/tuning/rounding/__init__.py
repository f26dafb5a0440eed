"""Calibrated rounding: writes a model in 4 or 8 bits, rounded so that it changes least on its owner's rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import ExportError
from handrail.tuning.rounding.coverage import why_not_rounded
from handrail.tuning.rounding.report import RoundingReport

__all__ = ["RoundingReport", "why_not_rounded", "write_rounded"]


def write_rounded(
    checkpoint: Checkpoint,
    rows: Sequence[Sequence[int]],
    quantize: Literal["int4", "int8"],
    out: Path,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> RoundingReport:
    """Write the model, with its adapter merged and its matrices rounded, into the folder `out`.

    `rows` has the token ids of whole training rows, in random order. `on_progress` is given the number of matrices that
    are done, and their total. The caller adds handrail.toml, and removes the folder after a failure.
    """
    if reason := why_not_rounded(checkpoint):
        raise ExportError(reason)
    if not (rows := [row for row in rows if len(row)]):
        raise ExportError("There are no rows to calibrate on. Give a data set that has some.")
    if (last := max(map(max, rows))) >= checkpoint.vocab_size:
        raise ExportError(f"A row has the token {last}, which the model has no embedding for. Leave that row out.")
    from handrail.tuning.rounding.writer import calibrate_and_write  # imports torch, which takes seconds

    out.mkdir(parents=True, exist_ok=True)
    return calibrate_and_write(checkpoint.download(), rows, int(quantize.removeprefix("int")), out, on_progress)
