"""Redirects the two operations of transformers' recurrent layers that read earlier tokens to Handrail's state cache.

transformers has no interface for that, as it has for attention. But every such layer calls the same two functions of
its Python module, a convolution and a delta rule. So each layer runs a copy of its forward pass in which those two
names are bound anew, which leaves other models as they are.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import torch
from transformers.activations import ACT2FN

_KINDS = ("GatedDeltaNet", "ShortConv")
_DELTA_RULE = "torch_chunk_gated_delta_rule"
# The first takes a module. Earlier releases, such as the one that runs on torch 2.5, call the second with its tensors.
_MODULE_CONVOLUTION, _CONVOLUTION = "causal_conv1d_forward", "causal_conv1d_fn"

# transformers' delta rule for one sequence, in chunks. It is flash-linear-attention's on a GPU that has that.
ChunkRule = Callable[..., tuple[torch.Tensor, torch.Tensor]]


class DeltaInputs(NamedTuple):
    """The inputs of the gated delta rule, for some tokens."""

    query: torch.Tensor  # [tokens, key heads, key size], not yet normalised
    key: torch.Tensor
    value: torch.Tensor  # [tokens, heads, value size]
    g: torch.Tensor  # [tokens, heads]: the logarithm of what is kept of the state
    beta: torch.Tensor  # [tokens, heads]: how much of the correction is written

    def part(self, first: int, stop: int) -> "DeltaInputs":
        return DeltaInputs(*(each[first:stop] for each in self))


class Recurrence(Protocol):
    """The recurrent operations of one forward pass, which each layer calls in turn. Tensors are [tokens, ...]."""

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return the causal convolution of each channel by itself. `weight` is [channels, width]."""

    def delta_rule(self, inputs: DeltaInputs, chunk_rule: ChunkRule) -> torch.Tensor:
        """Return the gated delta rule's output for each token, in the shape of `inputs.value`."""


def recurrent_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the model's Gated DeltaNet and short-convolution layers that `packed_forward` can redirect."""
    kinds = (module for module in model.modules() if type(module).__name__.endswith(_KINDS))
    return [layer for layer in kinds if {_MODULE_CONVOLUTION, _CONVOLUTION} & {*_own_forward(layer).__code__.co_names}]


def packed_forward(layer: torch.nn.Module, current: Callable[[], Recurrence]) -> Callable[..., Any]:
    """Return the layer's forward pass, with its convolution and delta rule redirected to `current()`."""
    forward = _own_forward(layer)
    chunk_rule = forward.__globals__.get(_DELTA_RULE)

    def convolve(inputs: torch.Tensor, weight: torch.Tensor, bias: Any = None, activation: str = "", **_: Any) -> Any:
        outputs = current().convolve(inputs[0].T.to(weight.dtype), weight)
        outputs = outputs if bias is None else outputs + bias
        return (ACT2FN[activation](outputs) if activation else outputs).to(inputs.dtype).T[None]

    def convolve_by(conv: Any, inputs: torch.Tensor, cache: None, index: int, activation: str = "", **_: Any) -> Any:
        return convolve(inputs, conv.weight[:, 0], conv.bias, activation)

    def delta_rule(query: Any, key: Any, value: Any, g: Any, beta: Any, **_: Any) -> tuple[torch.Tensor, None]:
        assert chunk_rule is not None
        return current().delta_rule(DeltaInputs(query[0], key[0], value[0], g[0], beta[0]), chunk_rule)[None], None

    names = {**forward.__globals__, _MODULE_CONVOLUTION: convolve_by, _CONVOLUTION: convolve, _DELTA_RULE: delta_rule}
    del names["__name__"]  # or torch.compile would look the names up in that module
    return MethodType(FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__), layer)


def _own_forward(layer: torch.nn.Module) -> FunctionType:
    forward: FunctionType = inspect.unwrap(type(layer).forward)
    return forward
