"""The steps of `handrail tune`. One model is in memory at a time."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from handrail.batch.model import without_settings_warnings
from handrail.batch.spec import make_job_spec
from handrail.check.training.findings import DataReport
from handrail.check.training.run import TrainingCheck, TrainingData
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import BatchError, InputError, TuneError
from handrail.core.faults import free_memory
from handrail.data.layouts import CAPTURES
from handrail.data.mapping import ColumnMapping
from handrail.deploy.standalone import new_folder
from handrail.evaluation.candidates import find_candidates
from handrail.evaluation.matching import Rule
from handrail.evaluation.statistics import LEVEL, mcnemar_p_value
from handrail.opening.checkpoint import open_checkpoint
from handrail.service.assembly import start
from handrail.tuning import folder
from handrail.tuning.learning import Learnt, learn
from handrail.tuning.measurement import Measurement, measure
from handrail.tuning.progress import Progress
from handrail.tuning.rounding import why_not_rounded, write_rounded
from handrail.tuning.rows import LEAST_ROWS, TuningRows

Format = Literal["int4", "int8"]
_FORMATS: tuple[Format, ...] = ("int4", "int8")  # the lightest first
_NOT_TRAINING = "Captures show what callers sent, and not what training saw."
_HELD_OUT, _HELD_OUT_FOR_A_LIMIT = 100, 500


@dataclass(frozen=True, slots=True)
class TuneOptions:
    model: str
    data: TrainingData
    out: Path
    flags: Mapping[str, Any] = field(default_factory=dict)  # settings; `quantize` asks for calibrated rounding
    most_lost: float | None = None  # the share of the rows by which rounding may lower the accuracy
    adapter_id: str | None = None
    mapping: ColumnMapping = field(default_factory=ColumnMapping)
    expected: Sequence[str] = ()
    rule: Rule = Rule.EXACT


@dataclass(frozen=True, slots=True)
class TuneResult:
    before: Measurement
    after: Measurement
    rounded: Format | None
    rejected: dict[Format, Measurement]  # the formats that lost too much
    learnt: Learnt
    ngrams: int
    has_expected: bool  # whether any held-out row has a reply of its own


def tune(options: TuneOptions, on_comparison: Callable[[DataReport | str], None], progress: Progress) -> TuneResult:
    """Write the tuned folder, or nothing. `on_comparison` gets `check --data`'s report, or why there is none."""
    flags = dict(options.flags)
    formats = _FORMATS if options.most_lost is not None else ()
    if flags.get("quantize") in _FORMATS:
        formats = (flags.pop("quantize"),)
    checkpoint = open_checkpoint(options.model, flags)
    _check_model(checkpoint, rounds=bool(formats))
    with new_folder(options.out, checkpoint) as out, without_settings_warnings():
        job_spec = make_job_spec(
            options.model, flags, options.data.path, options.mapping, adapter_id=options.adapter_id
        )
        [candidate] = find_candidates(job_spec, options.adapter_id, ())
        rows = TuningRows(
            candidate, options.expected, _HELD_OUT if options.most_lost is None else _HELD_OUT_FOR_A_LIMIT
        )
        on_comparison(_NOT_TRAINING if job_spec.source.layout == CAPTURES.name else _compare(checkpoint, options))

        checkpoint = checkpoint.download()
        with closing(start(checkpoint)) as service:
            before = measure(service, candidate, rows.held_out, options.rule, None, progress)
            if options.most_lost is not None:
                _check_can_tell(before, options.rule)
            learnt = learn(service, rows, progress)
        del service
        tables = ({None: checkpoint.drafts.table} if checkpoint.drafts else {}) | (new := learnt.tables())
        # The folder's file has the other flags, and a file may not set some of these.
        arguments = {name: value for name, value in flags.items() if name not in (*folder.NAMES_FILES, "quantize")}
        rejected: dict[Format, Measurement] = {}
        for rounded in (*formats, None):
            free_memory()
            if rounded:
                ids = [each for _, each in sorted(learnt.calibration.items())]
                write_rounded(checkpoint, ids, rounded, out, partial(progress, f"Rounding to {rounded}"))
                folder.complete_rounded(checkpoint, flags, rounded, out)
                free_memory()
            else:
                folder.copy_model(checkpoint, flags, out)
            folder.write_tables(open_checkpoint(str(out), arguments), tables)
            with closing(start(open_checkpoint(str(out), arguments))) as service:
                after = measure(service, candidate, rows.held_out, options.rule, before, progress)
            del service
            if not rounded or options.most_lost is None or _is_within(before, after, options.most_lost):
                break
            rejected[rounded] = after
            shutil.rmtree(out)
            out.mkdir()
    ngrams = sum(len(table.followers) for table in new.values())
    has_expected = any(example.expected is not None for _, example in rows.held_out)
    return TuneResult(before, after, rounded, rejected, learnt, ngrams, has_expected)


def _check_model(checkpoint: Checkpoint, rounds: bool) -> None:
    if checkpoint.classifier:
        raise TuneError(f"{checkpoint.name} is a classifier. It writes no text, so there is nothing to draft.")
    if rounds and checkpoint.adapter and checkpoint.adapters:
        raise TuneError(
            "Rounding merges the model's own adapter into its base, on which the named adapters could then not run. "
            "Give the base as MODEL, with every adapter in --adapters, or tune each adapter by itself."
        )
    if rounds and checkpoint.config.quantization and not checkpoint.adapter:
        raise TuneError(f"{checkpoint.name} is quantised already, and would lose more. Give the unrounded model.")
    if rounds and (reason := why_not_rounded(checkpoint)):
        raise TuneError(reason)


def _compare(checkpoint: Checkpoint, options: TuneOptions) -> DataReport | str:
    try:
        return TrainingCheck(checkpoint, options.data, options.adapter_id).compare()
    except (InputError, BatchError) as error:
        if options.data.trainer_config:
            raise
        return str(error)


def _check_can_tell(before: Measurement, rule: Rule) -> None:
    """Raise TuneError if so few answers are right that any format would pass the limit."""
    if (right := sum(before.right)) < LEAST_ROWS:
        raise TuneError(
            f"{right} of the {len(before.right):,} held-out rows are right by --match {rule}, and it takes "
            f"{LEAST_ROWS} to show a loss. Give more rows or another --match, or use --quantize alone."
        )


def _is_within(before: Measurement, after: Measurement, most_lost: float) -> bool:
    """Return whether the accuracy fell by no more than the limit, and by too little for `eval` to call it worse."""
    pairs = list(zip(before.right, after.right, strict=True))
    gained, lost = pairs.count((False, True)), pairs.count((True, False))
    return lost <= gained or ((lost - gained) / len(pairs) <= most_lost and mcnemar_p_value(gained, lost) >= LEVEL)
