"""The steps of an export, in order. Whatever can be refused is refused before any weights are downloaded."""

from pathlib import Path

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import LoadError
from handrail.deploy.standalone import new_folder
from handrail.export import folder
from handrail.export.gguf import model as gguf_model
from handrail.export.left_behind import left_behind
from handrail.export.measure import measure
from handrail.export.report import ExportReport
from handrail.export.samples import Sample, data_samples, general_samples
from handrail.export.served import ServedModel


def export_model(
    checkpoint: Checkpoint, out: Path, as_gguf: bool = False, adapter_id: str | None = None, data: str | None = None
) -> ExportReport:
    """Write the model, or its adapter `adapter_id`, into the new folder `out`, and check it on the rows of `data`."""
    report, served = ExportReport(), ServedModel.of(checkpoint, adapter_id)
    if as_gguf:
        gguf_model.check_possible(served)
    rows = data_samples(served, data, report) if data else []
    general = general_samples(served)
    with new_folder(out, checkpoint) as draft:
        if (downloaded := checkpoint.download()) is not checkpoint:  # the config may have changed
            checkpoint, served = downloaded, ServedModel.of(downloaded, adapter_id)
        write, carried = (
            (gguf_model.write_model, gguf_model.CARRIED) if as_gguf else (folder.write_folder, folder.CARRIED)
        )
        written = write(draft, served, [*general, *rows], report)
        report.left_behind += left_behind(checkpoint, served, adapter_id, carried)
        if written:
            report.rounding += _measured(checkpoint, adapter_id, written, rows or general, data)
    return report


def _measured(
    checkpoint: Checkpoint, adapter_id: str | None, written: Checkpoint, samples: list[Sample], data: str | None
) -> list[str]:
    if not samples:
        return ["It was not measured, as no sample chat fits the model's prompt. Give some rows to --data."]
    try:
        difference = measure(checkpoint, adapter_id, written, samples)
    except LoadError as error:
        return [f"It was not measured, as the model cannot be loaded here without further rounding. {error}"]
    source = f"The prompts are rows of {data}." if data else "The prompts are general. Give --data to use your own."
    return [str(difference), source]
