"""The choice of each kernel of `packed`: the Triton one if it passes its check, and otherwise plain torch."""

import logging
from collections.abc import Callable, Sequence

import torch

from handrail.core.faults import describe
from handrail.core.parts import Part
from handrail.hf.experts.kernel_check import experts_parts
from handrail.hf.int8.linear import int8_parts
from handrail.runners import UnsupportedError
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.attention import AttentionKernel
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.graphs import SIZES
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, KVCache
from handrail.runners.packed.mixed_kernel import LayerKind, MixedKernel
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import PORTABLE, StateSurvey, StepKernel
from handrail.runners.packed.self_check import (
    Logits,
    check,
    check_kernel,
    check_lora_kernel,
    check_step_kernel,
)

_TRITON, _PLAIN = "Triton", "plain torch"

logger = logging.getLogger(__name__)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def parts(model: hf.Model, eager: EagerRunner) -> list[Part]:
    """Return the form in use of each part that has a kernel or is fused. Parts that the model lacks are left out."""
    return [*eager.model.parts.values(), *int8_parts(model), *experts_parts(model)]


def best_kernel(packed: PackedModel, cache: KVCache, checks: Callable[[Logits], None]) -> EagerRunner:
    """Return an eager runner with the best attention kernel for each kind of layer, which together pass `checks`.

    Raise if not even the portable kernel does.
    """
    reason = None
    if all(runs_triton(layer.device) for layer in cache.layers):
        try:
            kernel, part = _triton_where_it_passes(cache.layers)
            eager = _checked(EagerRunner(packed, cache, kernel), checks)
            packed.record(part)
            return eager
        except Exception as error:
            reason = describe(error)
            logger.warning("Using the portable attention kernel, as the Triton one is unusable: %s", reason)
    packed.record(Part("attention", _PLAIN, reason))
    return _checked(EagerRunner(packed, cache, TileKernel), checks)


def _triton_where_it_passes(layers: Sequence[AttentionLayer]) -> tuple[AttentionKernel, Part]:
    """Return a kernel that uses Triton for each kind of layer on which it passes its check. Raise if there is none."""
    from handrail.runners.packed.triton_kernel import TritonKernel

    kernel, kinds = TritonKernel.on(layers[0].device, layers[0].dtype), list(map(LayerKind.of, layers))
    failures: dict[LayerKind, str] = {}
    for kind in dict.fromkeys(kinds):
        try:
            check_kernel(kernel, [layer for layer, its in zip(layers, kinds, strict=True) if its == kind])
        except Exception as error:
            failures[kind] = describe(error)
    if not failures:
        return kernel, Part("attention", _TRITON)
    passed = sum(kind not in failures for kind in kinds)
    if not passed:
        raise UnsupportedError(failures[kinds[0]])
    reason = "; ".join(f"in {kind}, {failure}" for kind, failure in failures.items())
    logger.warning("Some layers use the portable attention kernel, as the Triton one is unusable: %s", reason)
    in_use = f"{_TRITON} in {passed} of {len(layers)} layers, otherwise {_PLAIN}"
    return MixedKernel(kernel, frozenset(failures)), Part("attention", in_use, reason)


def _checked(eager: EagerRunner, checks: Callable[[Logits], None]) -> EagerRunner:
    if eager.kernel.needs_tiles:  # on a CPU it would otherwise leave all of so small a step to torch's own attention
        checks(lambda works: eager.logits(works, [work.size == 1 for work in works]))
    else:
        checks(eager.logits)
    return eager


def best_step_kernel(packed: PackedModel, recurrent: StateSurvey) -> StepKernel:
    """Return the Triton kernel for the delta rule if it passes its check, and otherwise the portable kernel."""
    if not recurrent.delta_inputs:
        return PORTABLE._replace(longest=SIZES[-1])  # it is never called, and a convolution takes steps of any length
    kernel, in_use, reason = PORTABLE, _PLAIN, None
    if all(runs_triton(layer.device) for layer in recurrent.layers):
        try:
            from handrail.runners.packed.delta_rule_kernel import TRITON

            check_step_kernel(TRITON, recurrent.delta_inputs[0])
            kernel, in_use = TRITON, _TRITON
        except Exception as error:
            reason = describe(error)
            logger.warning("Using the portable delta rule, as the Triton one is unusable: %s", reason)
    packed.record(Part("delta rule", in_use, reason))
    return kernel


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
        eager.model.record(Part("LoRA", _TRITON))
    except Exception as error:
        adapters.kernel = None
        hf.require_working(eager.model.devices)
        eager.model.record(Part("LoRA", _PLAIN, describe(error)))
        logger.warning("Adapters use plain torch, as their Triton kernel is unusable: %s", describe(error))
