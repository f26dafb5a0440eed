"""The choice of each kernel of `packed`: the Triton one if it passes its check, and otherwise plain torch."""

import logging
from collections.abc import Callable

import torch

from handrail.core.faults import describe
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.graphs import SIZES, EagerRunner
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import PORTABLE, StateSurvey, StepKernel
from handrail.runners.packed.self_check import (
    Logits,
    check,
    check_kernel,
    check_lora_kernel,
    check_step_kernel,
)

logger = logging.getLogger(__name__)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def best_kernel(packed: PackedModel, cache: KVCache, checks: Callable[[Logits], None]) -> EagerRunner:
    """Return an eager runner with the best attention kernel that passes `checks`. Raise if neither kernel does."""
    layers = cache.layers
    if all(runs_triton(layer.device) for layer in layers):
        try:
            from handrail.runners.packed.triton_kernel import TritonKernel

            eager = EagerRunner(packed, cache, TritonKernel.on(layers[0].device, layers[0].dtype))
            check_kernel(eager.kernel, layers)
            checks(eager.logits)
            return eager
        except Exception as error:
            logger.warning("Using the portable attention kernel, as the Triton one is unusable: %s", describe(error))
    eager = EagerRunner(packed, cache, TileKernel)
    checks(lambda works: eager.logits(works, [work.size == 1 for work in works]))
    return eager


def best_step_kernel(recurrent: StateSurvey) -> StepKernel:
    """Return the Triton kernel for the delta rule if it passes its check, and otherwise the portable kernel."""
    if not recurrent.delta_inputs:
        return PORTABLE._replace(longest=SIZES[-1])  # it is never called, and a convolution takes steps of any length
    if all(runs_triton(layer.device) for layer in recurrent.layers):
        try:
            from handrail.runners.packed.delta_rule_kernel import TRITON

            check_step_kernel(TRITON, recurrent.delta_inputs[0])
            return TRITON
        except Exception as error:
            logger.warning("Using the portable delta rule, as the Triton one is unusable: %s", describe(error))
    return PORTABLE


def use_lora_kernel(eager: EagerRunner, reference: Reference | None = None) -> None:
    """Switch the adapters to the Triton kernel if it passes its checks, and otherwise log why not.

    Without a `reference` this runs no step of the model, so it may be called while steps are running.
    """
    adapters = eager.model.adapters
    try:
        from handrail.runners.packed.lora_kernel import add_tiles

        check_lora_kernel(add_tiles, adapters)
        adapters.kernel = add_tiles
        if reference and adapters.own:
            check(reference, eager.logits)
    except Exception as error:
        adapters.kernel = None
        hf.require_working(eager.model.devices)
        logger.warning("Adapters use plain torch, as their Triton kernel is unusable: %s", describe(error))
