"""Joins the linear layers that share an input into one product, and applies adapters to each product.

A linear layer needs `in_features`, `out_features`, and a forward pass that returns a new tensor. To be joined, it must
be a plain `Linear`, or its class must have `joined(layers)`, which returns one layer with their outputs side by side
and leaves their weights as views of its own.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Linear, Module, ModuleDict, Parameter

from handrail.hf.lora import LoraLinear
from handrail.runners.gpu.transformers_model import Forwards
from handrail.runners.packed.adapters import Adapted, Adapters, Product
from handrail.runners.packed.fusion.trace import TOKENS, Call, Trace, require_near, sample

_ALIGNMENT = 16  # of each layer's outputs within a row, or the kernels that read them could not use wide loads
_MOST_STRANDED_BYTES = 512 << 20

logger = logging.getLogger(__name__)


class Joined:
    """Linear layers that share one product. The first layer to be called with an input computes for all of them."""

    def __init__(self, layers: Sequence[Any], product: Product) -> None:
        self.layers, self.product = layers, product
        self._widths = [layer.out_features for layer in layers]
        self._input: torch.Tensor | None = None
        self._waiting: dict[int, torch.Tensor] = {}

    def output(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        if inputs is not self._input or index not in self._waiting:
            self._waiting = dict(enumerate(torch.split(self.product(inputs), self._widths, dim=-1)))
        output = self._waiting.pop(index)
        self._input = inputs if self._waiting else None
        return output


@dataclass(frozen=True, slots=True)
class JoinedPart:
    """The forward pass of one layer, which takes its own part of the joined product."""

    joined: Joined
    place: int

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.joined.output(self.place, inputs)


def join_projections(trace: Trace, _: Forwards) -> Forwards:
    """Return forward passes that compute layers with the same input in one product: Q, K and V, or gate and up.

    Weights are moved a group at a time, so the model is never held twice. The card gets an old weight's memory back
    only if no other tensor shares its allocation, which depends on how the model was loaded. So joining stops once it
    has cost `_MOST_STRANDED_BYTES`.
    """
    factors = _peft_factors(trace)
    groups = defaultdict[Any, list[Any]](list)
    for layer, call in trace.calls.items():
        joinable = type(layer) is Linear or hasattr(layer, "joined")
        if joinable and call.input is not None and layer not in factors and call.output.shape[-1] % _ALIGNMENT == 0:
            groups[id(call.input), type(layer)].append(layer)
    forwards: Forwards = {}
    limit = _held_bytes() + _MOST_STRANDED_BYTES
    for layers in (layers for layers in groups.values() if len(layers) > 1):
        if _held_bytes() > limit:
            logger.warning("Some projections stay apart, as joining them would take memory from the KV cache.")
            break
        whole = _joined_linear(layers) if type(layers[0]) is Linear else layers[0].joined(layers)
        forwards |= _checked_forwards(trace, layers, whole)
    return forwards


def _held_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _joined_linear(layers: Sequence[Linear]) -> Linear:
    widths = [layer.out_features for layer in layers]
    whole = Linear(layers[0].in_features, sum(widths), bias=False, device="meta")
    whole.weight = Parameter(torch.cat([layer.weight for layer in layers]), requires_grad=False)
    if any(layer.bias is not None for layer in layers):
        whole.bias = Parameter(torch.cat([_bias(layer, layer.weight) for layer in layers]), requires_grad=False)
    for layer, part in zip(layers, torch.split(whole.weight, widths), strict=True):
        layer.weight.data = part
    return whole


def _bias(layer: Any, like: torch.Tensor) -> torch.Tensor:
    bias = getattr(layer, "bias", None)
    return like.new_zeros(like.shape[:1]) if bias is None else bias


def _checked_forwards(trace: Trace, layers: Sequence[Module], product: Product) -> Forwards:
    """Return a forward pass for each layer through `product`. Raise if that differs from the layers on a sample."""
    inputs = sample(trace.calls[layers[0]].args[0])
    for rows in (inputs, inputs[..., :1, :]):  # one row may have a kernel of its own
        require_near(product(rows), torch.cat([layer(rows) for layer in layers], dim=-1))
    return _layer_forwards(layers, product)


def _layer_forwards(layers: Sequence[Module], product: Product) -> Forwards:
    """Return a forward pass for each layer, which takes that layer's columns of `product`."""
    if len(layers) == 1:
        return {layers[0]: product}
    joined = Joined(layers, product)
    return {layer: JoinedPart(joined, place) for place, layer in enumerate(layers)}


def fuse_lora(adapters: Adapters, trace: Trace, fused: Forwards) -> Forwards:
    """Return forward passes that give each row its own adapter, for the linear layers that get a row for each token.

    This also sets `adapters.own` to the checkpoint's own adapter in the model's type, and fills `adapters.served`.
    """
    layers = {name: it for name, it in adapters.layers.items() if _is_by_token(name, trace.calls.get(it.base))}
    own = {name: it.module.factors.to(it.device, it.dtype) for name, it in layers.items() if _has_own(it.module, trace)}
    adapters.own = adapters.tabled(own) if own else None
    names = {layer.base: name for name, layer in layers.items()}
    forwards: Forwards = {}
    for base in list(names):
        part = fused.get(base)
        bases, product = (part.joined.layers, part.joined.product) if isinstance(part, JoinedPart) else ([base], None)
        if base is not bases[0] or not all(each in names for each in bases):
            continue
        group = [names[each] for each in bases]
        modules = [layers[name].module if name in own else layers[name].base for name in group]
        adapted = Adapted(adapters, product or base.forward, adapters.columns(group))
        forwards |= (
            _checked_forwards(trace, modules, adapted) if own.keys() & group else _layer_forwards(modules, adapted)
        )
        adapters.served |= {name: adapted.columns for name in group if layers[name].module in modules}
    return forwards


def _is_by_token(name: str, call: Call | None) -> bool:
    """Return whether a layer gets exactly one row for each token of the batch.

    Experts never count: an expert gets only the tokens that are routed to it, which in a trace may happen to be all.
    """
    if call is None or call.input is None or "experts" in name.split("."):
        return False
    return call.input.shape[:-1] in ((TOKENS,), (1, TOKENS))


def _peft_factors(trace: Trace) -> set[Module]:
    """Return the factors of the LoRA variants that peft runs. They are `Linear` layers too, and must not be joined."""
    layers: list[Any] = [module for module in trace.calls if isinstance(getattr(module, "lora_A", None), ModuleDict)]
    return {part for layer in layers for part in (*layer.lora_A.values(), *layer.lora_B.values())}


def _has_own(module: Module, trace: Trace) -> bool:
    """Return whether the module holds the checkpoint's own LoRA, and is called in a way that `Adapted` can replace."""
    if not isinstance(module, LoraLinear) or (call := trace.calls.get(module)) is None:
        return False
    return call.input is not None and call.input.dtype == call.output.dtype
