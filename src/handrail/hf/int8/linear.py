"""The 8-bit linear layer, and the check that lets it use the Triton kernel."""

import logging
from collections.abc import Callable, Sequence
from typing import Self

import torch

from handrail.core.faults import describe

# (inputs, weight, scale, bias) to outputs. Inputs and outputs are [rows, features].
Int8Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

KERNEL_ROWS = 64  # with more, arithmetic and not memory sets the pace, and cuBLAS is better at it
LARGEST = 127
_WIDENED_AT_ONCE = 1 << 25
_CHECKED_ROWS = (1, 3, 24, KERNEL_ROWS)  # one for each form of the kernel

logger = logging.getLogger(__name__)


class Int8Linear(torch.nn.Linear):
    """A linear layer with an int8 `weight` and a float32 `scale` for each output.

    It is a subclass of `Linear`, so that peft can put adapters on it.
    """

    scale: torch.Tensor
    kernel: Int8Product | None = None

    def __init__(self, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None) -> None:
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
        self.register_buffer("scale", scale)
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias, requires_grad=False))

    @classmethod
    def rounded(cls, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Self:
        return cls(*round_rows(weight), bias)

    @classmethod
    def joined(cls, layers: Sequence[Self]) -> Self:
        """Return one layer that gives the outputs of all `layers` side by side.

        Their weights become views of the new layer's, so it takes no more memory.
        """
        biases = [layer.bias for layer in layers if layer.bias is not None]
        bias = None
        if biases:
            bias = torch.cat([biases[0].new_zeros(it.out_features) if it.bias is None else it.bias for it in layers])
        whole = cls(torch.cat([it.weight for it in layers]), torch.cat([it.scale for it in layers]), bias)
        whole.kernel = layers[0].kernel
        for layer, part in zip(layers, torch.split(whole.weight, [it.out_features for it in layers]), strict=True):
            layer.weight.data = part
        return whole

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, self.in_features)
        product = self.kernel if self.kernel and 0 < len(rows) <= KERNEL_ROWS else dense_product
        return product(rows, self.weight, self.scale, self.bias).view(*input.shape[:-1], self.out_features)

    @property
    def W_q(self) -> torch.Tensor:
        """The int8 weight. DoRA, in peft and in `hf/lora.py`, calls `dequantize` on a layer with this attribute."""
        return self.weight

    def dequantize(self) -> torch.Tensor:
        return self.weight * self.scale[:, None]


def round_rows(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round each row to the nearest of 255 even steps, as LLM.int8 does. Return the integers and each row's scale."""
    scale = weight.abs().amax(1).float().clamp_min(1e-30) / LARGEST
    return (weight / scale[:, None]).round_().to(torch.int8), scale


def dense_product(
    inputs: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Return the layer's output in plain torch, converting a slab of the weights to the inputs' type at a time.

    The weights are scaled before the product, as sums of the bare integers would overflow float16.
    """
    parts, step = [], max(1, _WIDENED_AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        own = slice(first, first + step)
        wide = torch.mul(weight[own], scale[own, None], out=inputs.new_empty(weight[own].shape))
        parts.append(torch.nn.functional.linear(inputs, wide, None if bias is None else bias[own]))
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def use_kernel(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Give the model's 8-bit layers the Triton kernel, if it agrees with the dense product on each of their shapes."""
    layers = [module for module in model.modules() if isinstance(module, Int8Linear)]
    try:
        from handrail.hf.int8.kernel import int8_product

        for layer in {(it.weight.shape, it.weight.device, it.bias is None): it for it in layers}.values():
            _check(int8_product, layer, dtype)
    except Exception as error:
        logger.warning(
            "8-bit weights are widened at every step, which is several times slower, as their Triton kernel is "
            "unusable: %s",
            describe(error),
        )
    else:
        for layer in layers:
            layer.kernel = int8_product


@torch.no_grad()
def _check(kernel: Int8Product, layer: Int8Linear, dtype: torch.dtype) -> None:
    for rows in _CHECKED_ROWS:
        inputs = torch.randn(rows, layer.in_features, generator=torch.Generator().manual_seed(0))
        arguments = (inputs.to(layer.weight.device, dtype), layer.weight, layer.scale, layer.bias)
        require_same_rows(kernel(*arguments), dense_product(*arguments))


def require_same_rows(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise ArithmeticError unless each row of a kernel's result is within a few roundings of the dense product's."""
    errors, sizes = (found.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    # The least allowance is for a host that lets torch multiply float32 in TensorFloat-32.
    if not (errors <= sizes * max(4 * torch.finfo(found.dtype).eps, 2e-3)).all():
        raise ArithmeticError(f"it differs from the dense product by {(errors / sizes).max():.1%}")
