"""The forward pass of stacked experts that are rounded, or have a LoRA, or both.

It serves the modules that follow transformers' `use_experts_implementation`, which keep their biases and activation.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from handrail.hf.experts.stack import GroupedProduct, Routing, Stack, looped_product
from handrail.planning.memory import STACKED_MATRICES

# With more rows for each expert, arithmetic and not memory or launches sets the pace, and cuBLAS is better at it.
_KERNEL_ROWS = 256
_TRIAL_TOKENS, _TRIAL_TOLERANCE = 4, 0.05


@dataclass
class RoundedExperts:
    """The rounded matrices of a module of experts, which holds this as its attribute `rounded`.

    The module's own parameters are then zeros that take no memory. They still show peft the shapes to adapt.
    """

    stacks: dict[str, Stack] = field(default_factory=dict)  # by the parameter's name, such as "down_proj"
    kernel: GroupedProduct | None = None
    stepped_down: str | None = None  # why there is no kernel, if one was tried


class ExpertFactors(NamedTuple):
    """The factors of each expert in one stacked parameter, for its outputs from `start` on. Both are contiguous."""

    a: torch.Tensor  # [experts, rank, in]
    b: torch.Tensor  # [experts, out, rank]
    start: int


# By the parameter's name within its module.
ExpertsLora = Mapping[str, Sequence[ExpertFactors]]


class LoraExperts(Module):
    """Rounded experts with the checkpoint's own LoRA. It takes their place in the model."""

    def __init__(self, base_layer: Module, lora: ExpertsLora) -> None:
        super().__init__()
        self.base_layer, self.lora = base_layer, lora

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return run_experts(self.base_layer, self.lora, *inputs)


def is_experts(module: Module) -> bool:
    """Return whether the module holds stacked experts behind transformers' common interface."""
    return hasattr(module, "has_gate") and hasattr(module, "config")


def rounded_of(module: Module) -> RoundedExperts | None:
    rounded = getattr(module, "rounded", None)
    return rounded if isinstance(rounded, RoundedExperts) else None


def oriented(module: Any, weights: torch.Tensor) -> torch.Tensor:
    """Turn matrices from the way that the module stores them to [out, in], or back."""
    return weights.mT if module.is_transposed else weights


def run_experts(
    module: Any, lora: ExpertsLora, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted sum of each token's experts. Only the chosen experts' weights and factors are read.

    With the kernel the host does not wait for the GPU, unless the step is large. Otherwise it waits once.
    """
    like, rounded = module.down_proj, rounded_of(module)
    routing = Routing(top_k_index.to(like.device), len(like))
    kernel = rounded.kernel if rounded and top_k_index.numel() <= _KERNEL_ROWS * len(like) else None
    product = kernel or looped_product

    def project(name: str, inputs: torch.Tensor) -> torch.Tensor:
        outputs = product(inputs, _stack_of(module, name), routing)
        if rounded and parametrize.is_parametrized(module, name):  # peft has added its LoRA to the zeros
            outputs += looped_product(inputs, Stack.plain(oriented(module, getattr(module, name))), routing)
        if module.has_bias:
            outputs += getattr(module, f"{name}_bias")[routing.experts]
        for a, b, start in lora.get(name, ()):
            narrow = product(inputs, Stack.plain(a), routing)
            outputs[:, start : start + b.shape[1]] += product(narrow, Stack.plain(b), routing)
        return outputs

    rows = hidden_states.to(like)[routing.order // top_k_index.shape[-1]]
    rows = (
        module._apply_gate(project("gate_up_proj", rows))
        if module.has_gate
        else module.act_fn(project("up_proj", rows))
    )
    rows = project("down_proj", rows)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, routing.experts)
    by_token = torch.empty_like(rows).index_copy_(0, routing.order, rows).view(*top_k_index.shape, -1)
    return (by_token * top_k_weights.to(like.device, torch.float32)[..., None]).sum(-2).to(hidden_states)


def _stack_of(module: Any, name: str) -> Stack:
    rounded = rounded_of(module)
    return rounded.stacks[name] if rounded else Stack.plain(oriented(module, getattr(module, name)))


@torch.no_grad()
def computes_as_usual(module: Any) -> bool:
    """Return whether `run_experts` gives what the module's class does, on a few tokens that go to its last expert."""
    like = module.down_proj
    last, twin = len(like) - 1, copy.copy(module)
    twin.config, twin._parameters = copy.copy(module.config), dict(module._parameters)
    twin.config._experts_implementation_internal = "eager"
    for name in twin._parameters.keys() & STACKED_MATRICES:
        matrix = oriented(module, _stack_of(module, name).matrix(last, like.dtype))
        twin._parameters[name] = matrix.expand(len(like), -1, -1)
    width = oriented(module, like).shape[1]
    inputs = torch.randn(_TRIAL_TOKENS, width, generator=torch.Generator().manual_seed(0)).to(like)
    given = inputs, torch.full((_TRIAL_TOKENS, 1), last, device=like.device), torch.full_like(inputs[:, :1], 0.5)
    expected, found = type(module).forward(twin, *given).float(), run_experts(module, {}, *given).float()
    return bool((found - expected).norm() <= _TRIAL_TOLERANCE * expected.norm())
