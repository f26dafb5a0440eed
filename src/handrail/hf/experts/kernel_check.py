"""The check that lets rounded experts use the Triton kernel."""

import logging

import torch

from handrail.core.faults import describe
from handrail.core.parts import Part
from handrail.hf.experts.forward import RoundedExperts, rounded_of
from handrail.hf.experts.stack import GroupedProduct, Routing, Stack, looped_product
from handrail.hf.int8.linear import require_same_rows

_CHECKED_ROWS = (1, 3, 40)  # the mean for each expert, with one for each form of the kernel
_CHECKED_RANK = 8

logger = logging.getLogger(__name__)


def use_experts_kernel(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Give any rounded experts the Triton kernel, if it agrees with plain torch on their shapes and on a LoRA's."""
    layers = _layers(model)
    stacks = {(it.weights.shape, it.weights.device): it for layer in layers for it in layer.stacks.values()}
    if not stacks:
        return
    try:
        from handrail.hf.experts.kernel import grouped_product

        for stack in stacks.values():
            _check(grouped_product, stack, dtype)
        factors = _noise(len(stack.weights), _CHECKED_RANK, stack.in_features).to(stack.weights.device, dtype)
        _check(grouped_product, Stack.plain(factors), dtype)
    except Exception as error:
        logger.warning(
            "Rounded experts run one at a time, which is several times slower, as their Triton kernel is unusable: %s",
            describe(error),
        )
        for layer in layers:
            layer.stepped_down = describe(error)
    else:
        for layer in layers:
            layer.kernel = grouped_product


def experts_parts(model: torch.nn.Module) -> list[Part]:
    """Return what multiplies the model's rounded experts, if it has any. All of its layers have the same."""
    return [
        Part("rounded experts", "Triton" if it.kernel else "plain torch", it.stepped_down) for it in _layers(model)[:1]
    ]


def _layers(model: torch.nn.Module) -> list[RoundedExperts]:
    return list(filter(None, map(rounded_of, model.modules())))


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _check(kernel: GroupedProduct, stack: Stack, dtype: torch.dtype) -> None:
    count, device = len(stack.weights), stack.weights.device
    for mean in _CHECKED_ROWS:
        choices = torch.randint(count, (mean * count,), generator=torch.Generator().manual_seed(0))
        rows = _noise(len(choices), stack.in_features).to(device, dtype)
        arguments = rows, stack, Routing(choices.to(device), count)
        require_same_rows(kernel(*arguments), looped_product(*arguments))
