"""Reads an adapter's LoRA on the experts and routers of a mixture, where these are not linear layers.

peft saves such an adapter in one of two forms. Under transformers 4 most experts are linear layers, and each has its
own pair of factors. Under transformers 5 a layer's experts are stacked in one parameter, which `target_parameters`
names, and one pair of factors holds them all. Both forms become the same `ParameterLora`.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint import versions
from handrail.checkpoint.adapter import Adapter, Lora, check_lora, find_loras
from handrail.checkpoint.adapter_config import FILE, AdapterConfig
from handrail.checkpoint.layout import Layout, described_layout
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError, OutdatedError
from handrail.models import ModelConfig
from handrail.repo.folder import some
from handrail.repo.stored import as_float32

_EXPERT = re.compile(r"(.+\.experts\.)(\d+)\.(\w+)")
# Where an expert's own matrix lies in a stacked gate_up_proj, by its name.
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


@dataclass(frozen=True, slots=True)
class ParameterLora:
    """A LoRA on a router or on stacked experts.

    It adds `b[expert] @ a[expert] @ x` to the parameter's outputs, from the output `start` on.
    """

    parameter: str
    a: NDArray[np.float32]  # [experts, rank, in]. A router counts as one expert.
    b: NDArray[np.float32]  # [experts, out, rank], with the scale in it
    start: int
    older_layout: bool  # `b @ a` is then the transpose of the change to the stored matrix, whichever way that lies

    def factors(self, transposed: bool) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return `a` and `b` the right way round, given whether the parameter is stored as [expert, in, out]."""
        return (
            (self.b.swapaxes(1, 2), self.a.swapaxes(1, 2)) if self.older_layout and not transposed else (self.a, self.b)
        )


class _Target(NamedTuple):
    """The weights that one saved pair of factors changes."""

    layer: str  # the factors' names start with this
    parameter: str
    rank: int
    scale: float
    experts: range  # the experts whose factors the pair holds
    start: int = 0
    older_layout: bool = False


@dataclass(frozen=True)
class MixtureAdapter(Adapter):
    """A plain adapter that also changes routers or stacked experts. `lora` has only its linear layers."""

    targets: tuple[_Target, ...] = ()

    @cached_property
    def lora(self) -> Mapping[str, Lora]:
        return self.on_linear_layers().lora

    def on_linear_layers(self) -> Adapter:
        """Return the part of this adapter that changes linear layers, as a plain adapter."""
        others = {name for target in self.targets for name in _factor_names(target.layer)}
        weights = Weights({name: stored for name, stored in self.weights.stored.items() if name not in others})
        return Adapter(self.file, self.base, self.config, weights, None)

    def on_parameters(self) -> Iterator[ParameterLora]:
        """Return the LoRA of each router and each stacked parameter that this adapter changes."""
        groups = defaultdict[tuple[str, int], list[_Target]](list)
        for target in self.targets:
            groups[target.parameter, target.start].append(target)
        return map(self._stacked, groups.values())

    def digest(self) -> str:
        places = [(target.parameter, target.scale, target.older_layout) for target in self.targets]
        return hashlib.sha256(f"{super().digest()} {places}".encode()).hexdigest()

    def _stacked(self, targets: Sequence[_Target]) -> ParameterLora:
        """Join the factors of one parameter's experts. Zeros fill in for a lower rank, or an expert without any."""
        first, count, rank = targets[0], max(it.experts.stop for it in targets), max(it.rank for it in targets)
        (_, inputs), (outputs, _) = map(self.weights.shape, _factor_names(first.layer))
        a, b = np.zeros((count, rank, inputs), np.float32), np.zeros((count, outputs, rank), np.float32)
        for target in targets:
            saved_a, saved_b = (as_float32(self.weights.read(name)) for name in _factor_names(target.layer))
            experts = slice(target.experts.start, target.experts.stop)
            # A's rows go expert by expert, and B's columns rank by rank.
            a[experts, : target.rank] = saved_a.reshape(-1, target.rank, inputs)
            b[experts, :, : target.rank] = target.scale * saved_b.reshape(outputs, target.rank, -1).transpose(2, 0, 1)
        return ParameterLora(first.parameter, a, b, first.start, first.older_layout)


def read_mixture_adapter(adapter: Adapter, layout: Layout) -> MixtureAdapter | None:
    """Return the adapter, checked against its base, if it is only LoRA on linear layers, routers and experts.

    Return None for any other adapter.
    """
    values = adapter.config.model_dump(exclude_unset=True)
    wanted = values.pop("target_parameters", None) or ()
    config = AdapterConfig.model_validate(values)
    if config.needs_peft:
        return None
    if wanted and not versions.IS_5:
        raise OutdatedError(
            f"{adapter.file} adapts stacked experts (target_parameters), which transformers {versions.VERSION} "
            "cannot run. Install transformers 5."
        )
    named = list(_named_parameters(adapter, wanted, layout)) if wanted else []
    saved = {module for module, lora in find_loras(adapter.weights).items() if "lora_A" in lora.names}
    once_linear = (_once_linear(layer, adapter, layout) for layer in sorted(saved - {it.layer for it in named}))
    targets = (*named, *filter(None, once_linear))
    mixture = MixtureAdapter(adapter.file, adapter.base, config, adapter.weights, None, targets=targets)
    linear = mixture.on_linear_layers()
    if not targets or not all(map(layout.linear_of, linear.weights)):
        return None
    if config.use_dora:
        raise LoadError(
            f"{adapter.file} cannot share a base, as it has DoRA on experts or routers. Serve it as a model of its own."
        )
    _check_targets(mixture, layout)
    adapted = {target.parameter for target in targets}
    rest = replace(layout, shapes={name: shape for name, shape in layout.shapes.items() if name not in adapted})
    if linear.weights:
        check_lora(linear, rest)
    elif lacking := [
        name for name in rest.shapes if name.endswith(".weight") and config.targets(name.rpartition(".")[0])
    ]:
        raise _lacks(adapter, lacking)
    return mixture


def as_plain_lora(adapter: Adapter, model: ModelConfig) -> Adapter | None:
    """Return an adapter of a described model as only LoRA or DoRA, or None if it is more than that or does not fit.

    The result is a `MixtureAdapter` if it changes routers or experts, whichever transformers is installed.
    """
    if model.mixtures and not isinstance(adapter, MixtureAdapter):
        try:
            adapter = read_mixture_adapter(adapter, described_layout(model)) or adapter
        except LoadError:
            return None
    return adapter if adapter.plain else None


def _factor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def _named_parameters(adapter: Adapter, wanted: Sequence[str], layout: Layout) -> Iterator[_Target]:
    """Yield a target for each of the model's parameters that `wanted`, the config's `target_parameters`, names."""
    config = adapter.config
    older = versions.has_older_expert_layout(config.model_dump().get("peft_version"), adapter.file.with_name(FILE))
    endings = tuple(f".{name}" for name in wanted)
    modules = defaultdict[str, list[str]](list)
    for name, shape in layout.shapes.items():
        if len(shape) in (2, 3) and f".{name}".endswith(endings):
            modules[name.rpartition(".")[0]].append(name)
    for module, names in modules.items():
        # peft wraps a module once for each of its parameters, so the first of them lies deepest.
        for depth, name in enumerate(reversed(names)):
            stacked = len(layout.shapes[name]) == 3
            experts = range(layout.shapes[name][0] if stacked else 1)
            layer = module + ".base_layer" * depth
            yield _Target(layer, name, config.rank(name), config.scale(name), experts, 0, older and stacked)


def _once_linear(layer: str, adapter: Adapter, layout: Layout) -> _Target | None:
    """Return the weights that a LoRA on `layer` changes, if that was a linear layer in training and is now a parameter.

    That happens to routers and experts. For any other layer, return None.
    """
    parameter = layout.place(layout.loadable(f"{layer}.weight"))
    if layer in layout.linears or parameter not in layout.shapes:
        return None
    shape, rank, scale = layout.shapes[parameter], adapter.config.rank(layer), adapter.config.scale(layer)
    if len(shape) == 2:
        return _Target(layer, parameter, rank, scale, range(1))
    if len(shape) != 3 or not (expert := _EXPERT.fullmatch(layer)):
        return None
    start = _HALVES.get(expert[3], 0) * shape[1] // 2 if parameter.endswith(".gate_up_proj") else 0
    return _Target(layer, parameter, rank, scale, range(int(expert[2]), int(expert[2]) + 1), start)


def _check_targets(adapter: MixtureAdapter, layout: Layout) -> None:
    """Raise LoadError if the factors of a router or an expert are missing or have the wrong shapes."""
    layers = {target.layer for target in adapter.targets}
    kinds = {
        (expert[1], expert[3], layout.shapes[target.parameter][0])
        for target in adapter.targets
        if (expert := _EXPERT.fullmatch(target.layer))
    }
    siblings = (f"{start}{number}.{leaf}" for start, leaf, count in kinds for number in range(count))
    layers.update(filter(adapter.config.targets, siblings))
    if lacking := [name for layer in layers for name in _factor_names(layer) if name not in adapter.weights]:
        raise _lacks(adapter, lacking)
    for target in adapter.targets:
        *count, rows, columns = layout.shapes[target.parameter]
        if expert := _EXPERT.fullmatch(target.layer):
            sides = [(rows // 2 if expert[3] in _HALVES and "gate_up" in target.parameter else rows, columns)]
        else:  # only the loaded model tells which way its stacked matrices lie
            sides = [(rows, columns), (columns, rows)] if count else [(rows, columns)]
        a, b = map(adapter.weights.shape, _factor_names(target.layer))
        size = target.rank * len(target.experts)
        fits = any((a, b) == ((size, inputs), (outputs, size)) for outputs, inputs in sides)
        if not fits or target.experts.stop > max(count, default=1):
            raise LoadError(
                f"The adapter {adapter.file} has the shapes {list(a)} and {list(b)} for {target.layer}, which at rank "
                f"{target.rank} do not fit {target.parameter} of {adapter.base}. Serve the model that it was trained "
                f"on, with the {FILE} that was saved with it."
            )


def _lacks(adapter: Adapter, names: Sequence[str]) -> LoadError:
    return LoadError(f"{adapter.file} lacks tensors that {FILE} calls for: {some(names)}. Save the adapter again.")
