"""A faster order of operands for a CPU's float32 linear layers, at the sizes that decoding a batch has."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

_FEW_ROWS = range(6, 65)


def few_row_forwards(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, Callable[..., torch.Tensor]]]:
    """Plain layers alone: a subclass or a hook of accelerate's has a forward pass of its own."""
    for module in model.modules():
        if type(module) is not torch.nn.Linear or "forward" in vars(module):
            continue
        if module.weight.device.type == "cpu" and module.weight.dtype == torch.float32:
            yield module, partial(_forward, module)


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.numel() // inputs.shape[-1] not in _FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    # MKL is up to half as fast again with the large matrix on the left.
    outputs = (layer.weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
