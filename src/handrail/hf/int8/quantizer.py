"""Gives a model 8-bit layers, by rounding each weight as transformers loads it or by converting a stored LLM.int8."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from transformers.quantizers import HfQuantizer

from handrail.hf.int8.linear import LARGEST, Int8Linear
from handrail.models import facts_of

# Other subclasses of `Linear`, such as routers, compute more than a product.
_PLAIN_LAYERS = ("Linear", "Conv1D")


class LinearQuantizer(HfQuantizer):  # type: ignore[misc]
    """A plug-in for transformers' loader that turns linear layers into `Int8Linear`.

    Each layer is replaced as its weight arrives, so no more than one weight is ever held in 16 bits.
    """

    is_trainable = False
    requires_parameters_quantization = True
    _unrounded: frozenset[str] = frozenset()  # further modules to leave as they are

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        output, in_float32 = model.get_output_embeddings(), set(model._keep_in_fp32_modules or ())
        plain = (*_PLAIN_LAYERS, *facts_of(model.config.get_text_config().model_type).linear_classes)
        self._weights = {
            f"{name}.weight"
            for name, layer in model.named_modules()
            if type(layer).__name__ in plain and layer is not output and not in_float32 & set(name.split("."))
            if name not in self._unrounded
        }
        self.modules_to_not_convert = [name for name, _ in model.named_parameters() if name not in self._weights]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """Do nothing, as the layers were replaced while they loaded."""

    def _replace(self, model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
        place = name.removesuffix(".weight")
        old = model.get_submodule(place)
        layer = Int8Linear.rounded(weight if isinstance(old, torch.nn.Linear) else weight.T, old.bias)
        layer.weight.data = apart(layer.weight.data)
        vars(layer)["_is_hf_initialized"] = True
        model.set_submodule(place, layer)
        return layer.weight

    # What transformers 5 calls.

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._weights

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return 1 if param_name in self._weights else param.element_size()

    def get_quantize_ops(self) -> Any:
        def convert(tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, torch.Tensor]:
            single = {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}
            return {
                name: self._replace(model, name, it) if name in self._weights else it for name, it in single.items()
            }

        return SimpleNamespace(convert=convert)

    # What transformers 4 calls.

    def adjust_target_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.int8

    def check_quantized_param(self, model: Any, param_value: Any, param_name: str, *_: Any, **__: Any) -> bool:
        return param_name in self._weights

    def create_quantized_param(self, model: Any, value: torch.Tensor, name: str, device: Any, *_: Any) -> None:
        self._replace(model, name, value.to(device))


def apart(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of a GPU weight in a memory pool that holds only weights.

    A weight that lay among freed temporaries would keep their memory from the KV cache, more so once it is joined.
    torch has a pool for each stream, so the copy is allocated under a stream that runs nothing.
    """
    if not weight.is_cuda:
        return weight
    with torch.cuda.stream(_stream_for_weights(weight.device)):
        place = torch.empty_like(weight)
    return place.copy_(weight)


@functools.cache
def _stream_for_weights(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def replace_llm_int8(model: Any) -> None:
    """Replace bitsandbytes' 8-bit layers by `Int8Linear` layers with the same stored integers.

    LLM.int8 would round the inputs too, and wait for the GPU to do so.
    """
    for name, old in list(model.named_modules()):
        if type(old).__name__ == "Linear8bitLt":
            layer = Int8Linear(old.weight.data, old.weight.SCB.float() / LARGEST, old.bias)
            model.set_submodule(name, add_hook_to_module(layer, old._hf_hook) if hasattr(old, "_hf_hook") else layer)
