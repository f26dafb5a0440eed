"""Which models, and which of their layers, calibrated rounding covers. It reads no weights and imports no torch."""

from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.merge import MERGE_WITH_PEFT, MergedWeights
from handrail.checkpoint.tower import tower_test
from handrail.checkpoint.weights import read_headers
from handrail.core.errors import ExportError
from handrail.models import ModelConfig, facts_of
from handrail.models.config import ExpertLinear, Linear, Router
from handrail.repo.quantized import INTEGER_GROUP as GROUP
from handrail.repo.stored import FLOATS
from handrail.repo.weight_files import adapter_file

_INSTEAD = "Leave out --quantize, and set quantize to round the weights as they load."
_TEXT_ONLY = "Or set images to false, for a folder that serves only text."


def is_rounded(config: ModelConfig, linear: Linear) -> bool:
    """Return whether a layer is stored as integers. The others keep the type that they were saved in."""
    is_gate = isinstance(linear, Router) or linear.out_features == 1
    return not (is_gate or linear.sensitive or linear.name == config.lm_head.name or linear.in_features % GROUP)


def why_not_rounded(checkpoint: Checkpoint) -> str | None:
    """Return why a model cannot be rounded with calibration and what to do instead, in whole sentences, or None."""
    config = checkpoint.model_config
    if checkpoint.classifier:
        return f"Calibrated rounding does not cover classifiers. {_INSTEAD}"
    if config is None or config.unsupported:
        family = checkpoint.config.model_type
        cause = config.unsupported if config else f"this {family} model, which the runner fused does not run"
        return f"Calibrated rounding does not cover {cause}. {_INSTEAD}"
    if reason := _why_not_experts(checkpoint, config):
        return f"{reason} {_INSTEAD}"
    if not any(is_rounded(config, linear) for linear in config.projections):
        return f"Calibrated rounding needs layers whose inputs divide into groups of {GROUP}. {_INSTEAD}"
    try:
        MergedWeights(checkpoint)
    except ExportError as error:
        return str(error)
    return _why_not_tower(checkpoint)


def _why_not_experts(checkpoint: Checkpoint, config: ModelConfig) -> str | None:
    if not config.mixtures:
        return None
    if not facts_of(checkpoint.config.text_model_type).loads_experts_apart:
        return (
            f"Calibrated rounding does not cover the experts of {checkpoint.config.model_type}: compressed-tensors "
            "stores each expert by itself, and transformers loads this family's only in stacks."
        )
    if not versions.IS_5:
        return f"Calibrated rounding of a mixture of experts needs transformers 5, and this is {versions.VERSION}."
    if any(linear.in_features % GROUP for linear in config.projections if isinstance(linear, ExpertLinear)):
        return f"Calibrated rounding needs experts whose inputs divide into groups of {GROUP}."
    return None


def _why_not_tower(checkpoint: Checkpoint) -> str | None:
    """Return why the vision tower cannot be copied as it is stored, or None."""
    if not checkpoint.tower:
        return None
    if any(stored.dtype not in FLOATS for name, stored in checkpoint.tower.stored.items() if name.endswith("weight")):
        return f"The base's vision tower is quantised. Give the unquantised base with --base-model. {_TEXT_ONLY}"
    files, settings = checkpoint.files, checkpoint.settings
    if files.adapter_config and (file := adapter_file(files.folder)):
        saved = read_headers(files.folder, [file], settings.trust_remote_code)[0]
        if any(map(tower_test(checkpoint.config, checkpoint.layout, settings), saved)):
            return (
                f"The adapter changes the vision tower, which rounding does not merge. {MERGE_WITH_PEFT} {_TEXT_ONLY}"
            )
    return None
