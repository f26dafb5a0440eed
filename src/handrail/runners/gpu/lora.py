"""LoRA and DoRA on a transformers model's linear layers, held beside the model so that many adapters can share it."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from handrail.checkpoint.adapter import Adapter, Lora
from handrail.checkpoint.expert_lora import MixtureAdapter, ParameterLora
from handrail.checkpoint.layout import TOWER
from handrail.core.errors import LoadError
from handrail.repo.folder import some
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.expert_lora import PLAIN_TYPES, MixtureWeights, is_router, mixture_parameters, read_mixture

_VALUES_AT_ONCE = 1 << 23


class Factors(NamedTuple):
    """One layer's adapter, in the model's type. DoRA's scales stay in float32, as they lie too near 1 for 16 bits."""

    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [rank, out], with every scale in it
    dora: torch.Tensor | None = None  # [2, out]: the scale of the base's output, and what undoes its effect on the bias

    def add(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        """Turns the base layer's outputs into the adapted layer's. Both have a row for each token."""
        if self.dora is not None:
            torch.addcmul(self.dora[1], outputs, self.dora[0], out=outputs)
        outputs.addmm_((inputs.to(self.a) @ self.a.T).to(outputs.dtype), self.b.to(outputs.dtype))


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    factors: Mapping[str, Factors]  # by the layer's name
    mixture: MixtureWeights | None = field(default=None, kw_only=True)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for factors in self.factors.values() for part in factors if part is not None)


class Layer(NamedTuple):
    module: Any  # what the model calls: peft's wrapper, where the checkpoint's own adapter has one
    base: Any
    in_features: int
    out_features: int
    dtype: torch.dtype
    device: torch.device

    def hold(self, a: torch.Tensor, b: torch.Tensor, scale: float, gain: torch.Tensor | None = None) -> Factors:
        """A copy of factors in peft's shapes. `gain` is DoRA's scale of each output."""
        b, dora = b.T.float() * scale, None
        if gain is not None:
            gain, bias = gain.to(self.device, torch.float32), getattr(self.base, "bias", None)
            b, dora = b.to(self.device) * gain, torch.stack([gain, (1 - gain) * (0 if bias is None else bias)])
        a, b = (part.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format) for part in (a, b))
        return Factors(a, b, dora)


class AdaptableModel:
    """A model's linear layers, under the names that they have without peft."""

    def __init__(self, model: hf.Model) -> None:
        base, home = hf.unwrapped(model), hf.devices(model)[0]
        self._model = base
        self._weights = mixture_parameters(base)  # taken now, as a step may swap a router's while an adapter loads
        self.layers = dict(_linear_layers(base, "", base.dtype, home))
        self._changed_base = _changed_base(model, self.layers)

    @torch.no_grad()
    def read(self, adapter: Adapter) -> AdapterWeights:
        """Safe while steps run: it only reads weights, and its copies take their turn on the steps' own CUDA stream."""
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
        """Return what gives every row of a pass this adapter, in place of the checkpoint's own.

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
        """Return the LoRA of plain linear layers, and that of routers and stacked experts.

        The files cannot tell them apart: a router may be a `Linear`, and `target_parameters` may name a plain one.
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


def _linear_layers(parent: Module, prefix: str, dtype: torch.dtype, home: torch.device) -> Iterator[tuple[str, Layer]]:
    for name, module in parent.named_children():
        base: Any = module._modules.get("base_layer", module)
        if type(base).__name__ == "Conv1D":  # GPT-2's linear layer
            sizes = tuple(base.weight.shape)
        else:
            sizes = getattr(base, "in_features", None), getattr(base, "out_features", None)
        held = [tensor.device for tensor in (*base.parameters(False), *base.buffers(False))] if all(sizes) else []
        if held:
            device = home if held[0].type == "meta" else held[0]
            yield prefix + name, Layer(module, base, sizes[0], sizes[1], dtype, device)
        else:
            yield from _linear_layers(module, f"{prefix}{name}.", dtype, home)


def _changed_base(model: hf.Model, layers: Mapping[str, Layer]) -> str | None:
    """Why the bare base is not what is left when peft's linear layers are passed by."""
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
    a, b, gain = torch.tensor(lora.a), torch.tensor(lora.b), None
    if lora.magnitude is not None:
        a, b = a.to(layer.device), b.to(layer.device)
        gain = torch.tensor(lora.magnitude, device=layer.device) / _row_norms(_weight(layer), a, b * lora.scale)
    return layer.hold(a, b, lora.scale, gain)


def _weight(layer: Layer) -> torch.Tensor:
    """[out, in]. peft knows how to read a quantised one."""
    from peft.utils.integrations import dequantize_module_weight

    kind, stored = type(layer.base).__name__, getattr(layer.base, "weight", None)
    # On a CPU with AVX-512's bfloat16, bitsandbytes rearranges a weight at its first use, and then misreads it.
    if stored is not None and not getattr(getattr(stored, "quant_state", None), "packing_format_for_cpu", False):
        weight: torch.Tensor = dequantize_module_weight(layer.base)
        weight = weight.T if kind == "Conv1D" else weight
        if weight.shape == (layer.out_features, layer.in_features) and weight.dtype in PLAIN_TYPES:
            return weight
    raise LoadError(
        f"DoRA needs the base's weights, and those of a {kind} cannot be read here. Serve a base that is not stored "
        "quantised."
    )


def _row_norms(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Of `weight + b @ a`, a slab at a time."""
    rows = max(1, _VALUES_AT_ONCE // weight.shape[1])
    slabs = zip(torch.split(weight, rows), torch.split(b, rows), strict=True)
    return torch.cat([torch.addmm(slab.float(), part, a).norm(dim=1) for slab, part in slabs])
