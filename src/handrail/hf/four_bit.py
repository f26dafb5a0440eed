"""Works around the shapes that bitsandbytes' 4-bit kernels for AVX-512 fail on or misread."""

import copy
from types import MethodType
from typing import Any

import torch


def dequantize(weight: Any) -> torch.Tensor:
    """Return the values of a `Params4bit`. They are read as one row, as blocks that run across rows are misread."""
    from bitsandbytes.functional import dequantize_4bit

    state = copy.copy(weight.quant_state)
    shape, state.shape = state.shape, torch.Size((1, state.shape.numel()))
    values: torch.Tensor = dequantize_4bit(weight.data, state)
    return values.reshape(shape)


def avoid_unfit_cpu_kernel(model: Any) -> None:
    """Keep each 4-bit layer on the CPU from the kernels that its shape does not suit."""
    for layer in model.modules():
        state = getattr(getattr(layer, "weight", None), "quant_state", None)
        if not (state and hasattr(layer, "support_avx512bf16_for_cpu") and layer.weight.device.type == "cpu"):
            continue
        if layer.in_features % state.blocksize:
            layer.forward = MethodType(_plain_forward, layer)
        elif layer.out_features % 32:
            layer.support_avx512bf16_for_cpu = False


def _plain_forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
    return torch.nn.functional.linear(inputs, dequantize(layer.weight).to(inputs.dtype), bias)
