"""LoRA and DoRA in plain torch, for a checkpoint's own adapter, for named adapters and for the vision tower.

An adapter is never merged into the weights, as 16-bit or quantised weights would round much of it away.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch.nn import Module

from handrail.checkpoint.adapter import Adapter, Lora
from handrail.core.errors import LoadError
from handrail.hf.four_bit import dequantize
from handrail.hf.int8.linear import LARGEST

PLAIN_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # an FP8 weight, say, has its scales elsewhere
_ROUTER = re.compile("Router|Gate")
_VALUES_AT_ONCE = 1 << 23


class Factors(NamedTuple):
    """One linear layer's LoRA or DoRA, ready to apply.

    DoRA's scales always stay in float32, as they lie too near 1 for 16 bits.
    """

    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [rank, out], already multiplied by the LoRA's scale and by DoRA's
    dora: torch.Tensor | None = None  # [2, out]: the scale of the base's output, and what undoes its effect on the bias

    @classmethod
    def of(
        cls, a: torch.Tensor, b: torch.Tensor, gain: torch.Tensor | None = None, bias: torch.Tensor | None = None
    ) -> Self:
        """Build float32 factors from `a`, which is [rank, in], and `b`, which is [out, rank] and has the LoRA's scale.

        For DoRA, `gain` is the result of `dora_gain`, and `bias` is the base layer's, which DoRA must not scale.
        """
        a, b, dora = a.float(), b.T.float(), None
        if gain is not None:
            b, dora = b * gain, torch.stack([gain, (1 - gain) * (0 if bias is None else bias)])
        return cls(a.contiguous(), b.contiguous(), dora)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Factors":
        """Return the factors on `device`, with `a` and `b` in `dtype`."""
        dora = None if self.dora is None else self.dora.to(device)
        return Factors(self.a.to(device, dtype), self.b.to(device, dtype), dora)

    def add(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        """Turn the base layer's outputs into the adapted layer's, in place. Both tensors have a row for each token."""
        if self.dora is not None:
            torch.addcmul(self.dora[1], outputs, self.dora[0], out=outputs)
        outputs.addmm_((inputs.to(self.a) @ self.a.T).to(outputs.dtype), self.b.to(outputs.dtype))

    def adapted(self, inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """Return the adapted layer's outputs, given the base layer's. As in peft, the sum is taken in float32."""
        rows = outputs.reshape(-1, outputs.shape[-1]).to(torch.float32, copy=True)
        self.add(inputs.reshape(-1, inputs.shape[-1]), rows)
        return rows.to(outputs.dtype).reshape(outputs.shape)


class Layer(NamedTuple):
    """A linear layer of a transformers model, plain or quantised."""

    module: Any  # what the model calls: `base` itself, or the wrapper of the checkpoint's own adapter
    base: Any
    in_features: int
    out_features: int
    dtype: torch.dtype  # the model's
    device: torch.device

    def factors(self, a: torch.Tensor, b: torch.Tensor, magnitude: torch.Tensor | None = None) -> Factors:
        """Return float32 factors for this layer, as `Factors.of` does. A `magnitude` makes them a DoRA."""
        if magnitude is None:
            return Factors.of(a, b)
        a, b, magnitude = (part.to(self.device, torch.float32) for part in (a, b, magnitude))
        return Factors.of(a, b, dora_gain(self._weight(), a, b, magnitude), getattr(self.base, "bias", None))

    def _weight(self) -> torch.Tensor:
        """Return the base layer's weight as [out, in] floats, or raise UnreadableWeightError."""
        kind = type(self.base).__name__
        if (weight := _dequantized(self.base)) is not None:
            weight = weight.T if kind == "Conv1D" else weight
            if weight.shape == (self.out_features, self.in_features) and weight.dtype in PLAIN_TYPES:
                return weight
        raise UnreadableWeightError(
            f"DoRA needs the base's weights, and those of a {kind} cannot be read here. Serve a base that is not "
            "stored quantised."
        )


class UnreadableWeightError(LoadError):
    """DoRA needs a layer's weight, which is quantised in a format that is not read here."""


class LoraLinear(Module):
    """A linear layer with the checkpoint's own LoRA or DoRA. It takes the layer's place in the model."""

    a: torch.Tensor
    b: torch.Tensor
    dora: torch.Tensor | None

    def __init__(self, layer: Layer, factors: Factors) -> None:
        super().__init__()
        self.base_layer = layer.base  # peft's wrappers use the same name, so `linear_layers` sees through both
        self.in_features, self.out_features = layer.in_features, layer.out_features
        for name, tensor in factors.to(layer.device, torch.float32)._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def factors(self) -> Factors:
        return Factors(self.a, self.b, self.dora)

    # Some models read these two from their layers, mostly for the type or the device.

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    @property
    def bias(self) -> Any:
        return self.base_layer.bias

    def forward(self, inputs: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        return self.factors.adapted(inputs, self.base_layer(inputs, *arguments, **options))


@torch.no_grad()
def put_lora(model: Any, adapter: Adapter) -> bool:
    """Wrap each layer that the adapter changes in a `LoraLinear`, and return True.

    Return False, with the model unchanged, if the adapter needs peft. A plain adapter must have passed `check_lora`,
    which makes sure that each of its tensors belongs to one of its `lora_modules` and has the right shape.
    """
    layers, names = linear_layers(model, model.device), adapter.lora_modules
    if not names or any(name not in layers or is_router(layers[name].base) for name in names):
        return False
    # Where the config leaves the choice of layers to peft, only peft can tell if the file lacks some of them.
    bare = (name for name in layers.keys() - names if layers[name].module is not model.get_output_embeddings())
    if any(adapter.config.targets(name) is None for name in bare):
        return False
    try:
        factors = {name: layers[name].factors(*tensors_of(adapter.read_lora(name))) for name in names}
    except UnreadableWeightError:
        return False
    for name in names:
        model.set_submodule(name, LoraLinear(layers[name], factors[name]).eval())
    return True


def tensors_of(lora: Lora) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return copies of a LoRA's `a`, its `b` multiplied by its scale, and its magnitude if it is a DoRA."""
    magnitude = None if lora.magnitude is None else torch.tensor(lora.magnitude)
    return torch.tensor(lora.a), torch.tensor(lora.b) * lora.scale, magnitude


def dora_gain(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, magnitude: torch.Tensor) -> torch.Tensor:
    """Return DoRA's scale for each output: its trained magnitude over the length of its row of `weight + b @ a`.

    The rows are summed a slab at a time, so that the whole matrix is never held in float32.
    """
    rows = max(1, _VALUES_AT_ONCE // weight.shape[1])
    slabs = zip(torch.split(weight, rows), torch.split(b, rows), strict=True)
    return magnitude / torch.cat([torch.addmm(slab.float(), part, a).norm(dim=1) for slab, part in slabs])


def is_router(module: Module) -> bool:
    """Return whether the module picks experts. A router may be a `Linear` subclass that returns more than a product."""
    return _ROUTER.search(type(module).__name__) is not None


def linear_layers(model: Any, home: torch.device) -> dict[str, Layer]:
    """Return the model's linear layers, by the names that they have without an adapter.

    A layer whose weights are offloaded counts as being on the device `home`.
    """
    return dict(_linear_layers(model, "", model.dtype, home))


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


def _dequantized(layer: Any) -> torch.Tensor | None:
    """Return a layer's weight, unpacked if its format is known here. Return None if it has none that can be read."""
    weight: Any = getattr(layer, "weight", None)
    kind = type(weight)
    if hasattr(layer, "W_q"):  # `Int8Linear`, and HQQ's layer
        weight = layer.dequantize()
    elif kind.__module__.startswith("torchao."):
        weight = weight.dequantize()
    elif kind.__name__ == "Int8Params":  # LLM.int8 moves the scales from the weight to the layer at its first use
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        weight = weight.data * (scales.to(weight.device)[:, None] / LARGEST)
    elif kind.__name__ == "Params4bit":
        # On a CPU with AVX-512's bfloat16, bitsandbytes rearranges a weight at its first use, and then misreads it.
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            return None
        weight = dequantize(weight)
    return weight if isinstance(weight, torch.Tensor) else None
