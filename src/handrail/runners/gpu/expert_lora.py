"""Runs a named adapter's LoRA on a mixture's stacked experts and routers. The base's weights stay as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module, functional

from handrail.checkpoint.expert_lora import ParameterLora
from handrail.core.errors import LoadError
from handrail.hf.lora import PLAIN_TYPES, is_router
from handrail.runners.gpu import transformers_model as hf

_TRIAL_TOKENS, _TRIAL_TOLERANCE = 4, 0.05


class ExpertFactors(NamedTuple):
    """The factors of each expert in one stacked parameter, for its outputs from `start` on."""

    a: torch.Tensor  # [experts, rank, in]
    b: torch.Tensor  # [experts, out, rank]
    start: int


# By the parameter's name within its module, such as "down_proj".
ExpertsLora = Mapping[str, Sequence[ExpertFactors]]


@dataclass(frozen=True)
class MixtureWeights:
    """What one adapter changes in a mixture, by the module's name."""

    routers: Mapping[str, torch.Tensor]  # the whole adapted weight, as a router is small
    experts: Mapping[str, ExpertsLora]

    def swaps(self, model: Module) -> list[hf.Swap]:
        routers = [(model.get_submodule(name)._parameters, "weight", it) for name, it in self.routers.items()]
        modules = ((model.get_submodule(name), lora) for name, lora in self.experts.items())
        return [*routers, *hf.forward_swaps({it: partial(_run_experts, it, lora) for it, lora in modules})]


def mixture_parameters(model: Module) -> dict[str, torch.Tensor]:
    """Return the routers' weights and the stacked experts, by name."""
    return {
        f"{name}.{leaf}": parameter
        for name, module in model.named_modules()
        for leaf, parameter in module.named_parameters(recurse=False)
        if is_router(module) or parameter.ndim == 3
    }


def read_mixture(weights: Mapping[str, torch.Tensor], model: Module, parts: Sequence[ParameterLora]) -> MixtureWeights:
    """Return an adapter's changes to routers and experts, on the devices and in the types of their weights.

    `weights` is the result of `mixture_parameters`. Raise LoadError for a change that cannot be run.
    """
    routers: dict[str, torch.Tensor] = {}
    experts: dict[str, dict[str, list[ExpertFactors]]] = {}
    for part in parts:
        name, _, leaf = part.parameter.rpartition(".")
        module, weight = model.get_submodule(name), weights.get(part.parameter)
        if weight is None or weight.dtype not in PLAIN_TYPES:
            raise _cannot_run(part.parameter, "is quantised, or belongs to no router or expert")
        if weight.ndim == 2 and leaf == "weight" and is_router(module):
            routers[name] = (weight.float() + torch.tensor(part.b[0] @ part.a[0], device=weight.device)).to(weight)
        elif weight.ndim == 3 and leaf in ("gate_up_proj", "up_proj", "down_proj") and hasattr(module, "has_gate"):
            if not experts:
                _check_experts(module, part.parameter)
            experts.setdefault(name, {}).setdefault(leaf, []).append(_factors(part, module, weight))
        else:
            raise _cannot_run(part.parameter, "is in a router or experts of an unknown kind")
    return MixtureWeights(routers, experts)


def _factors(part: ParameterLora, module: Any, weight: torch.Tensor) -> ExpertFactors:
    a, b = torch.tensor(part.a), torch.tensor(part.b)
    if part.older_layout and not module.is_transposed:
        a, b = b.mT, a.mT
    count, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
    if a.shape[2] != inputs or part.start + b.shape[1] > outputs:
        raise _cannot_run(part.parameter, "has its inputs and outputs the other way round here")
    a, b = (functional.pad(each, (0, 0, 0, 0, 0, count - len(each))).to(weight).contiguous() for each in (a, b))
    return ExpertFactors(a, b, part.start)


def _run_experts(
    module: Any, lora: ExpertsLora, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Stand in for the forward pass of transformers' stacked experts. Only the chosen experts' factors are read."""

    def project(name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        weight = getattr(module, name)[expert]
        bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
        outputs = functional.linear(inputs, weight.T if module.is_transposed else weight, bias)
        for a, b, start in lora.get(name, ()):
            outputs[:, start : start + b.shape[1]] += inputs @ a[expert].T @ b[expert].T
        return outputs

    device, home = module.down_proj.device, hidden_states.device
    inputs, choices, shares = hidden_states.to(module.down_proj), top_k_index.to(device), top_k_weights.to(device)
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in sorted(set(choices.flatten().tolist())):
        tokens, slots = torch.where(choices == expert)
        if module.has_gate:
            hidden = module._apply_gate(project("gate_up_proj", expert, inputs[tokens]))
        else:
            hidden = module.act_fn(project("up_proj", expert, inputs[tokens]))
        total.index_add_(0, tokens, project("down_proj", expert, hidden).float() * shares[tokens, slots, None])
    return total.to(home, hidden_states.dtype)


def _check_experts(module: Any, name: str) -> None:
    """Refuse experts that compute more than `_run_experts` does, by comparing the two without an adapter."""
    weight = module.down_proj
    width = weight.shape[2 if module.is_transposed else 1]
    inputs = torch.randn(_TRIAL_TOKENS, width, generator=torch.Generator().manual_seed(0)).to(weight)
    choices = torch.arange(_TRIAL_TOKENS, device=weight.device)[:, None] % len(weight)
    given = inputs, choices, torch.full_like(inputs[:, :1], 0.5)
    expected, found = type(module).forward(module, *given).float(), _run_experts(module, {}, *given).float()
    if not (found - expected).norm() <= _TRIAL_TOLERANCE * expected.norm():
        raise _cannot_run(name, "is in experts that compute in a way of their own")


def _cannot_run(parameter: str, cause: str) -> LoadError:
    return LoadError(
        f"The adapter cannot share a base, as it adapts {parameter}, which {cause}. Serve it as a model of its own."
    )
