"""`handrail export`: the served model, for transformers and vLLM or for llama.cpp and Ollama."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.check import print_lines
from handrail.cli.options import Model, with_settings
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings

if TYPE_CHECKING:
    from handrail.export.report import ExportReport

_FORMAT = "transformers, which vLLM also reads, or gguf, for llama.cpp and Ollama."
_DATA = "Rows of the task, on which to compare the prompts and measure the rounding. None is written."
_ADAPTER = "Export this one of --adapters, and not the model itself."


class ExportFormat(StrEnum):
    TRANSFORMERS = "transformers"
    GGUF = "gguf"


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The new folder to write.", show_default=False)],
    format: Annotated[ExportFormat, typer.Option(metavar="NAME", help=_FORMAT)] = ExportFormat.TRANSFORMERS,
    data: Annotated[str | None, typer.Option(metavar="FILE", help=_DATA, show_default=False)] = None,
    adapter_id: Annotated[str | None, typer.Option(metavar="NAME", help=_ADAPTER, show_default=False)] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Write the model for other programs, with its adapter merged and its prompt and defaults built in.

    \b
    Example:
      handrail export ./my-model --format gguf --out ./for-ollama --data test.jsonl
    """
    from handrail.export.job import export_model
    from handrail.opening.checkpoint import open_checkpoint

    out, as_gguf = out.expanduser(), format is ExportFormat.GGUF
    with redirect_stdout(sys.stderr):  # libraries and a repo's own code print
        report = export_model(open_checkpoint(model, settings), out, as_gguf, adapter_id, data)
    print_lines(_lines(report, out, as_gguf))
    if report.mismatches:
        raise typer.Exit(1)


def _lines(report: "ExportReport", out: Path, as_gguf: bool) -> Iterator[tuple[str, str]]:
    from handrail.planning.option import size

    yield "Wrote", f"{out} ({size(sum(file.stat().st_size for file in out.rglob('*')))})"
    sections = {
        "Weights": report.written,
        "Rounding": report.rounding,
        "Prompts": report.checked,
        "Mismatch": report.mismatches,
        "Left out": report.left_behind,
        "Warning": report.warnings,
    }
    yield from ((title, text) for title, texts in sections.items() for text in texts)
    if as_gguf:
        yield "Next", f"llama-server --model {shlex.quote(str(out / 'model.gguf'))}"
        yield "Next", f"ollama create my-model --file {shlex.quote(str(out / 'Modelfile'))}"
    else:
        yield "Next", f"vllm serve {shlex.quote(str(out))}"
