"""The steps of an export, in order. Whatever can be refused is refused before any weights are downloaded."""

from pathlib import Path

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import HandrailError
from handrail.deploy.standalone import new_folder
from handrail.export import folder
from handrail.export.gguf import model as gguf_model
from handrail.export.left_behind import left_behind
from handrail.export.measure import measure
from handrail.export.report import ExportReport
from handrail.export.samples import Sample, data_samples, general_samples
from handrail.export.served import ServedModel
from handrail.models import facts_of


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
    except HandrailError as error:  # the export is kept, as its files are whole
        return [f"It was not measured, as the model could not be run here with its weights as they are. {error}"]
    source = f"The prompts are rows of {data}." if data else "The prompts are general. Give --data to use your own."
    lines = [str(difference), source]
    if difference.same_replies < difference.replies and not written.config.quantization:
        is_coarse = any(written.weights.dtype(name) == "bfloat16" for name in written.weights)
        is_safe = not facts_of(written.config.model_type).overflows_float16
        lines += (
            ["With --dtype float16, the weights keep three more bits in the same size."]
            if is_coarse and is_safe
            else []
        )
    return lines
