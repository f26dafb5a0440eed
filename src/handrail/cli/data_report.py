"""The lines in which `check --data` and `bundle --data` show their comparison with the training rows."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handrail.check.training.findings import DataReport


def data_lines(report: "DataReport", is_mended: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the title and the text of each line. `is_mended` says that the report's fix has been made since."""
    from handrail.check.training.setting_text import as_toml
    from handrail.data.layouts import CAPTURES

    yield "Data", f"{report.path}: {report.layout}" + (f", trained with {report.trainer}" if report.trainer else "")
    get, fix_title = ("got", "Now set") if is_mended and report.fix else ("get", "Set")
    outcome = "are accepted" if report.layout == CAPTURES.name else f"{get} the token ids of training"
    yield "Data", f"{report.matching:,} of {report.rows:,} sampled questions {outcome}"
    for text in report.mismatches:
        yield "Mended" if is_mended and text not in report.unmended else "Mismatch", text
    if found := report.first_difference:
        place = f"after {_quoted(found['before'])}" if found["token"] else "from its first token"
        yield "Difference", f"Row {found['row']:,}, {place}"
        yield "Difference", f"in training   {_quoted(found['trained'])}"
        yield "Difference", f"for a caller  {found['error'] or _quoted(found['served'])}"
        if found["trained"] == found["served"]:
            yield "Difference", f"as token ids  {found['trained_ids']} and {found['served_ids']}"
    for name, value in report.fix.items():
        yield (fix_title, f"no {name}") if value is None else (fix_title, as_toml(name, value))
    yield from (("Loss", text) for text in _loss_lines(report.loss or {}))
    yield from (("Warning", text) for text in report.warnings)
    yield from (("Suggestion", text) for text in report.suggestions)


def _loss_lines(loss: dict[str, Any]) -> Iterator[str]:
    if loss:
        yield f"{loss['trained']:.3f} after the prompts of training, on {loss['rows']} rows"
        yield f"{loss['served']:.3f} after the prompts that callers get"
        if loss["base"] is not None:
            yield f"{loss['base']:.3f} after the prompts of training, without the adapter"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
