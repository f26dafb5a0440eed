"""Calibrates a model, and writes the folder of its rounded weights. Importing this imports torch."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.expert_names import renamed
from handrail.checkpoint.merge import MergedWeights
from handrail.checkpoint.merge_towers import merged_towers
from handrail.deploy.standalone import write_descriptions, write_weights
from handrail.hf.layerwise import LayerwiseModel, uses_eager_attention
from handrail.models import ModelConfig
from handrail.models.config import ExpertLinear, Linear
from handrail.repo.stored import Stored, from_float32
from handrail.runners.fused.support import description_of
from handrail.tuning.rounding.batch import calibration_batch, general_rows
from handrail.tuning.rounding.calibration import Calibration
from handrail.tuning.rounding.coverage import is_rounded, spared_layers
from handrail.tuning.rounding.device import choose_device, computing_on, working_bytes
from handrail.tuning.rounding.gptq import Rounded
from handrail.tuning.rounding.report import RoundingReport
from handrail.tuning.rounding.storage import RoundedTensors, quantization_config


def calibrate_and_write(
    checkpoint: Checkpoint, rows: Sequence[Sequence[int]], bits: int, out: Path, on_progress: Callable[[int, int], None]
) -> RoundingReport:
    config, weights = description_of(checkpoint), MergedWeights(checkpoint)
    general = general_rows(checkpoint.tokenizer, config.vocab_size)
    batch = calibration_batch(config, rows, general, uses_eager_attention(checkpoint.layout))
    device = choose_device(checkpoint.settings, working_bytes(config, batch.ids.size))
    model, saved_as = LayerwiseModel(weights, checkpoint.layout, device), _saved_names(config, weights)
    unrounded = [each.name for each in config.projections if not is_rounded(config, each)]
    quantization = quantization_config(bits, [*unrounded, *spared_layers(config, bits)], model.towers)
    write_descriptions(out, checkpoint, weights.config, quantization)
    done: list[str] = []
    with tempfile.TemporaryDirectory(prefix=".rounding", dir=out) as scratch:
        rounded = RoundedTensors(Path(scratch, "tensors"))

        def keep(layer: str, matrix: Rounded | Tensor) -> None:
            rounded.add(saved_as[layer], matrix)
            done.append(layer)
            on_progress(len(done), len(saved_as))

        on_progress(0, len(saved_as))
        with computing_on(device):
            Calibration(model, config, weights, bits, keep).run(batch, device)
        write_weights(out, [*_other_tensors(checkpoint, config, weights), *rounded])
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    return RoundingReport(batch.task_rows, int((batch.importance > 0).sum()), len(done), size, str(device))


def _saved_names(config: ModelConfig, weights: MergedWeights) -> dict[str, str]:
    """Return the name to save each rounded layer under. Each expert's layers are saved apart."""
    layers: list[Linear] = []
    for linear in (each for each in config.projections if is_rounded(config, each)):
        layers += map(linear.of_expert, range(linear.num_experts)) if isinstance(linear, ExpertLinear) else [linear]
    saved = {renamed(config, name): name for name in weights}
    return {each.name: saved.get(each.weight_name, each.weight_name).removesuffix(".weight") for each in layers}


def _other_tensors(
    checkpoint: Checkpoint, config: ModelConfig, weights: MergedWeights
) -> Iterator[tuple[str, NDArray[Any] | Stored]]:
    """Yield the tensors that are not rounded, which include those of the towers for images and sound."""
    linears = [each for each in config.projections if is_rounded(config, each)]
    rounded = {each.weight_name for each in linears} | {f"{name}.weight" for name in _saved_names(config, weights)}
    for name in weights:
        if renamed(config, name) in rounded:
            continue
        if weights.is_adapted(name) or weights.quantized(name):
            yield name, from_float32(weights.read(name), weights.dtype(name))
        else:
            yield from weights.stored(name).items()
    yield from merged_towers(checkpoint).items()
