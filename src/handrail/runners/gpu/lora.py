"""Named adapters for a transformers model. Their weights are held beside the model, so that many can share it."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from handrail.checkpoint.adapter import Adapter, Lora
from handrail.checkpoint.expert_lora import MixtureAdapter, ParameterLora
from handrail.checkpoint.layout import TOWER
from handrail.core.errors import LoadError
from handrail.hf.lora import Factors, Layer, is_router, linear_layers, tensors_of
from handrail.repo.folder import some
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.expert_lora import MixtureWeights, mixture_parameters, read_mixture


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """One adapter's tensors, on the model's devices and in its type."""

    factors: Mapping[str, Factors]  # by the layer's name
    mixture: MixtureWeights | None = field(default=None, kw_only=True)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for factors in self.factors.values() for part in factors if part is not None)


class AdaptableModel:
    """A model's linear layers, by the names that they have without an adapter, ready to take named adapters."""

    def __init__(self, model: hf.Model) -> None:
        base, home = hf.unwrapped(model), hf.devices(model)[0]
        self._model = base
        self._weights = mixture_parameters(base)  # taken now, as a step may swap a router's while an adapter loads
        self.layers = linear_layers(base, home)
        self._changed_base = _changed_base(model, self.layers)

    @torch.no_grad()
    def read(self, adapter: Adapter) -> AdapterWeights:
        """Copy an adapter's tensors to the model's devices. Raise LoadError if the adapter cannot share this model.

        This is safe while steps run: it only reads the model's weights, and its copies queue on the steps' CUDA stream.
        """
        if self._changed_base:
            raise _cannot_share(self._changed_base)
        strays = (name for name in adapter.lora if name not in self.layers)
        if strays_in_text := [name for name in strays if not any(map(TOWER.search, name.split(".")))]:
            raise LoadError(
                f"The adapter {adapter.file} adapts {some(strays_in_text, 2)}, which is no linear layer of the loaded "
                "model. Serve it as a model of its own."
            )
        loras, parts = self._divide(adapter)
        factors = {name: _factors(lora, self.layers[name]) for name, lora in loras.items()}
        return AdapterWeights(factors, mixture=read_mixture(self._weights, self._model, parts) if parts else None)

    def swaps(self, weights: AdapterWeights, skipped: Container[str] = ()) -> list[hf.Swap]:
        """Return the swaps that give every row of a forward pass this adapter, in place of the checkpoint's own.

        The linear layers in `skipped` are left to the caller.
        """
        forwards: hf.Forwards = {}
        for name, layer in self.layers.items():
            if name in skipped:
                continue
            if factors := weights.factors.get(name):
                forwards[layer.module] = partial(_adapted, layer.base.forward, factors)
            elif layer.module is not layer.base:
                forwards[layer.module] = layer.base.forward
        return hf.forward_swaps(forwards) + (weights.mixture.swaps(self._model) if weights.mixture else [])

    def _divide(self, adapter: Adapter) -> tuple[dict[str, Lora], list[ParameterLora]]:
        """Return the adapter's LoRA on plain linear layers, and its LoRA on routers and stacked experts.

        The files cannot tell them apart: a router may be a `Linear`, and `target_parameters` may name a plain layer.
        """
        loras = {name: lora for name, lora in adapter.lora.items() if name in self.layers}
        parts = []
        for name in [name for name in loras if is_router(self.layers[name].base)]:
            if (lora := loras.pop(name)).magnitude is not None:
                raise LoadError(f"{adapter.file} has DoRA on the router {name}. Serve it as a model of its own.")
            parts.append(ParameterLora(f"{name}.weight", lora.a[None], lora.scale * lora.b[None], 0, False))
        for part in adapter.on_parameters() if isinstance(adapter, MixtureAdapter) else ():
            if (layer := self.layers.get(name := part.parameter.removesuffix(".weight"))) and not is_router(layer.base):
                loras[name] = Lora(part.a[0], part.b[0], 1.0)
            else:
                parts.append(part)
        return loras, parts


def _adapted(product: Callable[[torch.Tensor], torch.Tensor], factors: Factors, inputs: torch.Tensor) -> torch.Tensor:
    outputs = product(inputs).contiguous()
    factors.add(inputs.reshape(-1, inputs.shape[-1]), outputs.view(-1, outputs.shape[-1]))
    return outputs


def _cannot_share(reason: str) -> LoadError:
    return LoadError(
        f"No named adapter can take the place of the checkpoint's own, as that {reason}. Serve its base, and name the "
        "adapters in the setting adapters."
    )


def _changed_base(model: hf.Model, layers: Mapping[str, Layer]) -> str | None:
    """Return why skipping the own adapter's linear layers would not give the bare base, or None if it would."""
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            return "is no LoRA"
        if config.init_lora_weights not in (True, False, "gaussian") or config.layer_replication:
            return "changes the base"
        wrappers = {module for module in model.modules() if {"base_layer", "original_module"} & module._modules.keys()}
        if wrappers - {layer.module for layer in layers.values()}:
            return "adapts more than linear layers"
    return None


def _factors(lora: Lora, layer: Layer) -> Factors:
    return layer.factors(*tensors_of(lora)).to(layer.device, layer.dtype)
