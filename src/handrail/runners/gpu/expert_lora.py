"""Runs a named adapter's LoRA on a mixture's stacked experts and routers. The base's weights stay as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import Module, functional

from handrail.checkpoint.expert_lora import ParameterLora
from handrail.core.errors import LoadError
from handrail.hf.experts.forward import ExpertFactors, ExpertsLora, computes_as_usual, is_experts, oriented, run_experts
from handrail.hf.lora import PLAIN_TYPES, is_router
from handrail.planning.memory import STACKED_MATRICES
from handrail.runners.gpu import transformers_model as hf


@dataclass(frozen=True)
class MixtureWeights:
    """What one adapter changes in a mixture, by the module's name."""

    routers: Mapping[str, torch.Tensor]  # the whole adapted weight, as a router is small
    experts: Mapping[str, ExpertsLora]

    def swaps(self, model: Module) -> list[hf.Swap]:
        routers = [(model.get_submodule(name)._parameters, "weight", it) for name, it in self.routers.items()]
        modules = ((model.get_submodule(name), lora) for name, lora in self.experts.items())
        return [*routers, *hf.forward_swaps({it: partial(run_experts, it, lora) for it, lora in modules})]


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
        elif weight.ndim == 3 and leaf in STACKED_MATRICES and is_experts(module):
            if not experts and not computes_as_usual(module):
                raise _cannot_run(part.parameter, "is in experts that compute in a way of their own")
            experts.setdefault(name, {}).setdefault(leaf, []).append(_factors(part, module, weight))
        else:
            raise _cannot_run(part.parameter, "is in a router or experts of an unknown kind")
    return MixtureWeights(routers, experts)


def _factors(part: ParameterLora, module: Any, weight: torch.Tensor) -> ExpertFactors:
    a, b = torch.tensor(part.a), torch.tensor(part.b)
    if part.older_layout and not module.is_transposed:
        a, b = b.mT, a.mT
    count, outputs, inputs = oriented(module, weight).shape
    if a.shape[2] != inputs or part.start + b.shape[1] > outputs:
        raise _cannot_run(part.parameter, "has its inputs and outputs the other way round here")
    a, b = (functional.pad(each, (0, 0, 0, 0, 0, count - len(each))).to(weight).contiguous() for each in (a, b))
    return ExpertFactors(a, b, part.start)


def _cannot_run(parameter: str, cause: str) -> LoadError:
    return LoadError(
        f"The adapter cannot share a base, as it adapts {parameter}, which {cause}. Serve it as a model of its own."
    )
