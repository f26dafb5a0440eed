"""Plug-ins for transformers' loader that round stacked experts as they arrive, beside the linear layers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from handrail.core.errors import LoadError
from handrail.hf.experts.forward import RoundedExperts, computes_as_usual, is_experts, oriented, run_experts
from handrail.hf.experts.stack import Stack
from handrail.hf.int8.quantizer import LinearQuantizer, apart
from handrail.planning.memory import EXPERT_BITS, routers_of, stacked_experts

_FIX = 'Set quantize to none, and do not set draft_model to "self".'


class ExpertsQuantizer(HfQuantizer):  # type: ignore[misc]
    """Adds stacked experts to what a quantizer of linear layers rounds, and leaves a mixture's routers unrounded.

    List it before that quantizer among a class's bases.
    """

    bits = 8

    def _process_model_before_weight_loading(self, model: Any, *arguments: Any, **options: Any) -> None:
        self._stacks = stacked_experts({name: tuple(it.shape) for name, it in model.named_parameters()})
        names = [name for name, _ in model.named_modules()]
        self._unrounded = routers_of(self._stacks, names) | _in_float32(model, names) if self._stacks else frozenset()
        self._experts = {place: model.get_submodule(place) for place in {it.rpartition(".")[0] for it in self._stacks}}
        for module in self._experts.values():
            if not is_experts(module):
                raise _cannot_round(module)
            module.rounded, module.forward = RoundedExperts(), partial(run_experts, module, {})
        super()._process_model_before_weight_loading(model, *arguments, **options)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for module in {type(module): module for module in self._experts.values()}.values():
            if not computes_as_usual(module):
                raise _cannot_round(module)
        for name, layer in model.named_modules() if self._stacks else ():
            if isinstance(layer, torch.nn.Linear) and not layer.weight.is_floating_point():
                _require_float_inputs(name, layer)
        return super()._process_model_after_weight_loading(model, **options)

    def get_modules_to_not_convert(self, *arguments: Any, **options: Any) -> list[str]:
        return [*super().get_modules_to_not_convert(*arguments, **options), *self._unrounded]

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self._stacks or super().param_needs_quantization(model, param_name, **options)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name in self._stacks:
            return EXPERT_BITS[f"int{self.bits}"] / 8
        return float(super().param_element_size(model, param_name, param))

    def get_quantize_ops(self) -> Any:
        linear = super().get_quantize_ops()

        def convert(tensors: dict[str, Any], **options: Any) -> dict[str, torch.Tensor]:
            stacks = {name: self._round(name, value) for name, value in tensors.items() if name in self._stacks}
            others = {name: value for name, value in tensors.items() if name not in stacks}
            return stacks | (linear.convert(others, **options) if others else {})

        return SimpleNamespace(convert=convert)

    def _round(self, name: str, value: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
        """Give a module its rounded matrices, and return the zeros that take the place of its parameter."""
        place, _, leaf = name.rpartition(".")
        module, weights = self._experts[place], value[0] if isinstance(value, list) else value
        module.rounded.stacks[leaf] = self._placed(Stack.rounded(oriented(module, weights), self.bits))
        return weights.new_zeros(()).expand(weights.shape)

    def _placed(self, stack: Stack) -> Stack:
        """Return the stack as it is to be kept. A subclass may move it to other memory."""
        return stack


def _in_float32(model: Any, modules: Iterable[str]) -> set[str]:
    """Return those of `modules` that the model wants in float32. It may convert their inputs to their weights' type."""
    kept = (*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()))
    return {name for name in modules if any(f".{part}." in f".{name}." for part in kept)}


def _require_float_inputs(name: str, layer: torch.nn.Module) -> None:
    """Make a rounded layer's first call raise LoadError if the model has converted its inputs to the weight's integers.

    Some mixtures do that, and bitsandbytes would compute with the integers without a word.
    """

    def check(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if not all(each.is_floating_point() for each in inputs[:1]):
            raise LoadError(f"This model cannot be rounded, as it gives {name} inputs of its weight's type. {_FIX}")
        hook.remove()

    hook = layer.register_forward_pre_hook(check)


def _cannot_round(module: torch.nn.Module) -> LoadError:
    return LoadError(
        f"This model is a mixture, and its experts ({type(module).__name__}) compute in a way of their own, so they "
        f"cannot be rounded. {_FIX}"
    )


@dataclass
class Int8Config(QuantizationConfigMixin):  # type: ignore[misc]
    """Asks for `Int8Linear` layers, and for experts in 8 bits."""

    quant_method: str = "handrail_int8"


@register_quantizer(Int8Config.quant_method)
class Int8Quantizer(ExpertsQuantizer, LinearQuantizer):
    def _placed(self, stack: Stack) -> Stack:
        assert stack.scales is not None
        return replace(stack, weights=apart(stack.weights), scales=apart(stack.scales))


@dataclass
class BitsAndBytesWithExperts(QuantizationConfigMixin):  # type: ignore[misc]
    """Asks for bitsandbytes' linear layers, and for experts in as many bits."""

    quant_method: str = "handrail_bitsandbytes_int4"
    options: dict[str, Any] = field(default_factory=dict)  # the arguments of `BitsAndBytesConfig`


class _BesideBitsAndBytes(ExpertsQuantizer):
    def __init__(self, config: BitsAndBytesWithExperts, **options: Any) -> None:
        # From here on, transformers and peft see bitsandbytes' own config.
        super().__init__(BitsAndBytesConfig(**config.options), **options)


@register_quantizer("handrail_bitsandbytes_int4")
class Nf4Quantizer(_BesideBitsAndBytes, Bnb4BitHfQuantizer):  # type: ignore[misc]
    bits = 4


@register_quantizer("handrail_bitsandbytes_int8")
class LlmInt8Quantizer(_BesideBitsAndBytes, Bnb8BitHfQuantizer):  # type: ignore[misc]
    bits = 8
