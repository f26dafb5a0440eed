"""Cuts the kernel launches of a layer. Each *fusion* replaces the forward passes of modules that compute what it does.

No fusion knows a family's name. Each finds its modules in a trace of the model and by probing them, checks its kernel
against them, and is kept only if the whole model then still gives transformers' logits. So `int4` and stored
quantised formats get only some of the fusions.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch

from handrail.core.faults import describe
from handrail.core.parts import Part
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import LENGTHS, Reference
from handrail.runners.gpu.transformers_model import Forwards
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.fusion.linear import fuse_lora, join_projections
from handrail.runners.packed.fusion.trace import Trace
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.self_check import check

# A fusion takes the forward passes that the earlier fusions have made, and returns its own.
Fusion = Callable[[Trace, Forwards], Forwards]

# The residuals come last, as their fusion wraps what the others have made.
_TRITON_FUSIONS = ("norms", "activations", "RoPE and cache writes", "residuals")
_FUSED, _PLAIN = "fused", "transformers' own"

logger = logging.getLogger(__name__)


def fuse(model: hf.Model, eager: EagerRunner, reference: Reference, context_length: int, on_gpu: bool) -> None:
    """Try each fusion in turn, and put those that pass the self-check into `eager.model.fused`.

    Without Triton only the LoRA fusion is tried, which named adapters need.
    """
    packed, kept = eager.model, []
    lora = partial(fuse_lora, packed.adapters)
    fusions: dict[str, Fusion] = _gpu_fusions(packed, lora) if on_gpu else {"LoRA": lora}
    try:
        trace = Trace.of(model, packed, context_length)
    except Exception as error:
        hf.require_working(packed.devices)
        logger.warning("Stepping down from fused layers, as the model cannot be traced: %s", describe(error))
        for name in fusions:
            packed.record(Part(_part_name(name), _PLAIN, f"the model cannot be traced: {describe(error)}"))
        return
    for name, fusion in fusions.items():
        before = packed.fused
        try:
            with torch.no_grad(), packed.engaged(eager=True, fused=False):
                forwards = fusion(trace, before)
            packed.fused = before | forwards
            if forwards and (fusion is not lora or packed.adapters.own):  # without an adapter, it changes nothing
                check(reference, eager.logits, 2 * max(LENGTHS))
                kept.append(name)
            if on_gpu or forwards:
                packed.record(Part(_part_name(name), _FUSED if forwards else _PLAIN))
        except Exception as error:
            packed.fused = before
            if fusion is lora:
                packed.adapters.own, packed.adapters.served = None, {}
            hf.require_working(packed.devices)
            logger.warning("Stepping down from fused %s: %s", name, describe(error))
            packed.record(Part(_part_name(name), _PLAIN, describe(error)))
    if on_gpu or kept:
        logger.info("Fused: %s.", ", ".join(kept) or "nothing")


def _part_name(fusion: str) -> str:
    """Return a fusion's name among the runner's parts, where "LoRA" alone is the kernel that applies adapters."""
    return "linear layers that can take adapters" if fusion == "LoRA" else fusion


def _gpu_fusions(packed: PackedModel, lora: Fusion) -> dict[str, Fusion]:
    fusions: dict[str, Fusion] = {"projections": join_projections, "LoRA": lora}
    try:
        from handrail.runners.packed.fusion import activation, norm, rope
    except Exception as error:
        logger.warning("Stepping down from fused norms, activations and RoPE, which need Triton: %s", describe(error))
        for name in _TRITON_FUSIONS:
            packed.record(Part(name, _PLAIN, describe(error)))
        return fusions
    functions = (norm.fuse_norms, activation.fuse_activations, rope.fuse_rope, norm.fuse_residuals)
    return fusions | dict(zip(_TRITON_FUSIONS, functions, strict=True))
