"""Fewer launches for a layer. Each piece replaces the forward passes of the modules that compute what it does.

No piece knows a family's name. It finds its modules in a trace of the model and by probing them, checks its kernel
against them, and is kept only if the whole model then still gives transformers' logits.
"""

import logging
from collections.abc import Callable

import torch

from handrail.loading.faults import describe
from handrail.runners import transformers_model as hf
from handrail.runners.packed.fusion.linear import fuse_lora, join_projections
from handrail.runners.packed.fusion.trace import Trace
from handrail.runners.packed.graphs import EagerRunner
from handrail.runners.packed.model import Forwards
from handrail.runners.packed.self_check import check
from handrail.runners.reference import LENGTHS, Reference

# Takes what the earlier pieces have replaced, and returns what it replaces.
Piece = Callable[[Trace, Forwards], Forwards]

logger = logging.getLogger(__name__)


def fuse(model: hf.Model, eager: EagerRunner, reference: Reference, context_length: int, on_gpu: bool) -> None:
    """Sets `eager.model.fused`. A CPU gets only the LoRA piece, as launches cost it little."""
    packed, kept = eager.model, []
    pieces = _gpu_pieces() if on_gpu else {"LoRA": fuse_lora} if hasattr(model, "peft_config") else {}
    if not pieces:
        return
    try:
        trace = Trace.of(model, packed, context_length)
    except Exception as error:
        hf.require_working(packed.devices)
        logger.warning("Stepping down from fused layers, as the model cannot be traced: %s", describe(error))
        return
    for name, piece in pieces.items():
        before = packed.fused
        try:
            with torch.no_grad(), packed.engaged(fused=False):
                forwards = piece(trace, before)
            if forwards:
                packed.fused = before | forwards
                check(reference, eager.logits, 2 * max(LENGTHS))
                kept.append(name)
        except Exception as error:
            packed.fused = before
            hf.require_working(packed.devices)
            logger.warning("Stepping down from fused %s: %s", name, describe(error))
    logger.info("Fused: %s.", ", ".join(kept) or "nothing")


def _gpu_pieces() -> dict[str, Piece]:
    pieces: dict[str, Piece] = {"projections": join_projections, "LoRA": fuse_lora}
    try:
        from handrail.runners.packed.fusion import activation, norm, rope
    except Exception as error:
        logger.warning("Stepping down from fused norms, activations and RoPE, which need Triton: %s", describe(error))
        return pieces
    return pieces | {
        "norms": norm.fuse_norms,
        "activations": activation.fuse_activations,
        "RoPE and cache writes": rope.fuse_rope,
        "residuals": norm.fuse_residuals,  # last, as it wraps what the others have made
    }
