"""DoRA at nearly LoRA's cost. peft works out each layer's scale at every step, from the whole weight matrix."""

from typing import Any

import torch
from peft.tuners.lora.dora import DoraLinearLayer


class FrozenDora(torch.nn.Module):
    """Stands in for peft's `DoraLinearLayer`, which returns what to add to the base layer's output."""

    excess: torch.Tensor  # the scale of each output, less 1
    gain: torch.Tensor

    def __init__(self, excess: torch.Tensor, scaling: float) -> None:
        super().__init__()
        self.register_buffer("excess", excess)
        self.register_buffer("gain", (excess + 1) * scaling)

    def forward(
        self, x: torch.Tensor, *, lora_A: Any, lora_B: Any, base_layer: Any, base_result: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        product = base_result if base_layer.bias is None else base_result - base_layer.bias
        return torch.addcmul(self.excess * product, self.gain, lora_B(lora_A(x)))


@torch.no_grad()
def freeze_dora(model: torch.nn.Module) -> None:
    layers: list[Any] = [layer for layer in model.modules() if getattr(layer, "lora_magnitude_vector", None)]
    for layer in layers:
        for name, dora in list(layer.lora_magnitude_vector.items()):
            if type(dora) is DoraLinearLayer:  # its subclasses are for embeddings and convolutions
                layer.lora_magnitude_vector[name] = FrozenDora(_excess(dora, layer, name), layer.scaling[name])


def _excess(dora: DoraLinearLayer, layer: Any, name: str) -> torch.Tensor:
    """What peft adds for an input of zeros and a base product of ones. It knows how to read a quantised weight."""
    a, b, base = layer.lora_A[name], layer.lora_B[name], layer.get_base_layer()
    ones = b.weight.new_ones(1, b.out_features)
    excess: torch.Tensor = dora(
        a.weight.new_zeros(1, a.in_features),
        lora_A=a,
        lora_B=b,
        scaling=layer.scaling[name],
        base_layer=base,
        base_result=ones if base.bias is None else ones + base.bias,
    )
    return excess[0]
