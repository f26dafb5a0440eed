"""The 8-bit linear layer, and the check that lets it use the Triton kernel."""

import logging
from collections.abc import Sequence
from typing import Self

import torch

from handrail.core.faults import describe
from handrail.core.parts import Part
from handrail.hf.device_time import Timer, device_seconds
from handrail.hf.int8.timing import Int8Product, RowRanges, in_words, random_rows, winning_rows

LARGEST = 127
_WIDENED_AT_ONCE = 1 << 25
_CHECKED_ROWS = (1, 2, 3, 24, 70)  # at least one for each form of the kernel
_UNTIMED_ROWS = ((1, 64),)

logger = logging.getLogger(__name__)


class Int8Linear(torch.nn.Linear):
    """A linear layer with an int8 `weight` and a float32 `scale` for each output.

    It is a subclass of `Linear`, so that peft can put adapters on it.
    """

    scale: torch.Tensor
    kernel: Int8Product | None = None
    kernel_rows: RowRanges = ()  # any other number of rows gets the dense product
    stepped_down: str | None = None  # why the kernel is not used, or was not timed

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
        whole.kernel, whole.kernel_rows = layers[0].kernel, layers[0].kernel_rows
        for layer, part in zip(layers, torch.split(whole.weight, [it.out_features for it in layers]), strict=True):
            layer.weight.data = part
        return whole

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, self.in_features)
        product: Int8Product = dense_product
        for fewest, most in self.kernel_rows:
            if self.kernel and fewest <= len(rows) <= most:
                product = self.kernel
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


def use_kernel(model: torch.nn.Module, dtype: torch.dtype, timer: Timer = device_seconds) -> None:
    """Give the model's 8-bit layers the Triton kernel, if it agrees with the dense product on each of their shapes.

    They use it for those numbers of rows at which `timer` finds it the faster of the two on their device.
    """
    layers = _layers(model)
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
        for layer in layers:
            layer.stepped_down = describe(error)
        return
    for device in {layer.weight.device for layer in layers}:
        own, reason = [layer for layer in layers if layer.weight.device == device], None
        operands = [(layer.weight, layer.scale, layer.bias) for layer in own]
        try:
            rows = winning_rows(int8_product, dense_product, operands, dtype, timer)
        except Exception as error:
            rows, reason = _UNTIMED_ROWS, f"it could not be timed against the dense product: {describe(error)}"
            logger.warning("8-bit weights use their Triton kernel for %s, though %s", in_words(rows), reason)
        for layer in own:
            layer.kernel, layer.kernel_rows, layer.stepped_down = int8_product, rows, reason


def int8_parts(model: torch.nn.Module) -> list[Part]:
    """Return what multiplies the model's 8-bit weights. There are several answers only if its GPUs differ."""
    choices = dict.fromkeys((layer.kernel_rows, layer.stepped_down) for layer in _layers(model))
    return [
        Part("int8 product", f"Triton for {in_words(rows)}, otherwise plain torch" if rows else "plain torch", reason)
        for rows, reason in choices
    ]


def _layers(model: torch.nn.Module) -> list[Int8Linear]:
    return [module for module in model.modules() if isinstance(module, Int8Linear)]


@torch.no_grad()
def _check(kernel: Int8Product, layer: Int8Linear, dtype: torch.dtype) -> None:
    for rows in _CHECKED_ROWS:
        arguments = (random_rows(rows, layer.weight, dtype), layer.weight, layer.scale, layer.bias)
        require_same_rows(kernel(*arguments), dense_product(*arguments))


def require_same_rows(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise ArithmeticError unless each row of a kernel's result is within a few roundings of the dense product's."""
    errors, sizes = (found.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    # The least allowance is for a host that lets torch multiply float32 in TensorFloat-32.
    if not (errors <= sizes * max(4 * torch.finfo(found.dtype).eps, 2e-3)).all():
        raise ArithmeticError(f"it differs from the dense product by {(errors / sizes).max():.1%}")
