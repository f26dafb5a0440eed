"""Which models, and which of their layers, calibrated rounding covers. It reads no weights and imports no torch."""

from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.merge import MergedWeights
from handrail.checkpoint.merge_towers import merged_towers
from handrail.core.errors import ExportError
from handrail.models import ModelConfig, facts_of
from handrail.models.config import MLP, ExpertLinear, Linear, Router
from handrail.repo.quantized import INTEGER_GROUP as GROUP

_EIGHT_BIT_SHARE = 0.02  # with more of its weights in 8 bits, a 4-bit model would be noticeably slower
_INSTEAD = "Leave out --quantize, and set quantize to round the weights as they load."


def is_rounded(config: ModelConfig, linear: Linear) -> bool:
    """Return whether a layer is stored as integers. The others keep the type that they were saved in."""
    is_gate = isinstance(linear, Router) or linear.out_features == 1
    return not (is_gate or linear.sensitive or linear.name == config.lm_head.name or linear.in_features % GROUP)


def spared_layers(config: ModelConfig, bits: int) -> list[str]:
    """Return the layers of a 4-bit model that are refitted and then stored in bfloat16. `fused` runs them in 8 bits.

    No later layer can correct the error of the last down projection, so it adds far more than any other. It is not
    stored in 8 bits, because transformers' `dequantize=True` would silently unpack it as 4.
    """
    last, rounded = config.layers[-1].mlp, [each for each in config.projections if is_rounded(config, each)]
    if bits != 4 or not isinstance(last, MLP) or last.down_proj not in rounded:
        return []
    total = sum(each.num_matrices * each.in_features * len(each.outputs) for each in rounded)
    return [last.down_proj.name] if last.hidden_size * last.intermediate_size <= _EIGHT_BIT_SHARE * total else []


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
        merged_towers(checkpoint)
    except ExportError as error:
        return str(error)
    return None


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
