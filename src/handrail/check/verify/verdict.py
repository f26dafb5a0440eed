"""Compares the served model with the reference, and decides whether they agree."""

from dataclasses import dataclass
from typing import Any

import torch

from handrail.check.verify.forward import differences
from handrail.check.verify.reference import best_reference
from handrail.check.verify.samples import Served
from handrail.check.verify.token_ids import compare_token_ids
from handrail.checkpoint.checkpoint import Checkpoint

FLOAT32_TOLERANCE = 0.01
# In 16 bits, how many times the reference's own rounding noise the mean and the largest difference may be.
MEAN_NOISE_FACTOR, LARGEST_NOISE_FACTOR = 3, 5
# transformers lacks `fused`'s 8-bit and 4-bit formats, so the mean difference includes their rounding error.
LOSSY_MEAN_TOLERANCES = {"int8": 0.15, "int4": 1.0}


@dataclass(frozen=True, slots=True)
class Verification:
    """The result of comparing the served model with the reference. Differences are between logprobs, in nats."""

    agrees: bool
    reference: str
    prompt_tokens: tuple[int, ...]
    token_ids: int  # how many token ids were compared
    token_difference: str | None
    logprobs: int
    largest_difference: float
    mean_difference: float
    largest_tolerance: float | None
    mean_tolerance: float | None
    lossy: bool
    reference_faults: tuple[str, ...]  # what the libraries left out or misread
    warnings: tuple[str, ...]
    plan: dict[str, Any]  # how the served model was loaded, with the parts that it used

    @property
    def fault(self) -> str | None:
        if self.agrees:
            return None
        if self.token_difference:
            return (
                f"The served model gets other token ids than the reference. {self.token_difference} Save the "
                "tokenizer that training used beside the model, with tokenizer.save_pretrained(folder)."
            )
        if self.reference_faults:
            return (
                "Not verified: the logprobs differ, but the reference did not load these files in full, so it may be "
                "the one that is wrong. Save the model again with the installed libraries, and verify that."
            )
        if self.lossy:
            return (
                "The served model differs from the reference by more than its weights should lose. Unset quantize, and "
                "kv_cache_dtype if it is set."
            )
        return "The served model disagrees with the reference. Try --runner sequential, or --dtype float32."


def compare(checkpoint: Checkpoint, served: Served) -> Verification:
    """Load the reference and compare the served results with it. Raise LoadError if the libraries cannot run it.

    Close and drop the service first, so that the reference has its memory.
    """
    plan, reference = served.plan, best_reference(checkpoint, served)
    found = torch.tensor([logprob for sample in served.samples for _, _, logprob in sample.scores])
    gaps = differences(found, reference.logprobs)
    largest, mean = float(gaps.max()), float(gaps.mean())
    largest_tolerance: float | None = FLOAT32_TOLERANCE
    ids = compare_token_ids(checkpoint, served.tokenized)
    mean_tolerance, warnings = None, [*served.warnings, *ids.warnings]
    rounds_cache = checkpoint.settings.kv_cache_dtype in ("float16", "int8")
    if plan["fused"] and plan["quantize"] != "none":
        largest_tolerance, mean_tolerance = None, LOSSY_MEAN_TOLERANCES[plan["quantize"]]
        warnings.append(
            f"The weights are lossy ({plan['quantize']}) and the reference's are not, so only a gross fault would "
            "show. For a strict test, add --quantize none."
        )
    elif rounds_cache:
        largest_tolerance, mean_tolerance = None, LOSSY_MEAN_TOLERANCES["int8"]
        warnings.append("The KV cache is lossy, so only a gross fault would show. For a strict test, unset its type.")
    else:
        if reference.noise is not None:
            largest_tolerance = max(FLOAT32_TOLERANCE, LARGEST_NOISE_FACTOR * float(reference.noise.max()))
            mean_tolerance = max(FLOAT32_TOLERANCE / 10, MEAN_NOISE_FACTOR * float(reference.noise.mean()))
        if plan["quantize"] != "none":
            warnings.append(
                f"The weights are lossy ({plan['quantize']}). The reference's are quantised in the same way, so what "
                "that loses is not measured."
            )
    limits = ((largest, largest_tolerance), (mean, mean_tolerance))
    return Verification(
        agrees=ids.difference is None and all(limit is None or difference <= limit for difference, limit in limits),
        reference=reference.name,
        prompt_tokens=served.prompt_tokens,
        token_ids=ids.count,
        token_difference=ids.difference,
        logprobs=len(found),
        largest_difference=largest,
        mean_difference=mean,
        largest_tolerance=largest_tolerance,
        mean_tolerance=mean_tolerance,
        lossy=plan["quantize"] != "none" or rounds_cache,
        reference_faults=reference.faults,
        warnings=tuple(warnings),
        plan=dict(plan),
    )
