"""Writes the reference for a stored format that `fused` serves: a plain model that holds the dequantised weights.

The formats' own layers round their inputs, and `fused` does not, so they cannot be the reference. Each weight is
dequantised by the format's own package, and never by Handrail's readers.
"""

import importlib.util
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from handrail.checkpoint import versions
from handrail.core.errors import LoadError

Tensors = dict[str, torch.Tensor]
Options = Mapping[str, Any]

_SHARD_BYTES = 1 << 28
# The scales with which other engines round activations and the KV cache.
_FOR_ACTIVATIONS = re.compile(r"\.(input|output|q|k|v)_(scale|global_scale|zero_point)$")
# transformers dequantises these formats itself, if it is given the config class of this name.
_BUILT_IN = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def _bitsandbytes(tensors: Tensors, quantization: Options) -> Iterator[tuple[str, torch.Tensor]]:
    from bitsandbytes import functional

    for layer in _layers(tensors, ".SCB"):
        parts = _take(tensors, layer, "weight", "SCB", "weight_format")
        yield layer, functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    names = [*functional.QuantState.valid_qs_keys, "quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"]
    for layer in _layers(tensors, ".weight.absmax"):
        state = functional.QuantState.from_dict(_take(tensors, f"{layer}.weight", *names), "cpu")
        # It is read as one row, as the package's AVX-512 kernel misreads blocks that run across rows.
        shape, state.shape, state.dtype = state.shape, torch.Size((1, state.shape.numel())), torch.float32
        yield layer, functional.dequantize_4bit(tensors.pop(f"{layer}.weight"), state).reshape(shape)


def _compressed_tensors(tensors: Tensors, quantization: Options) -> Iterator[tuple[str, torch.Tensor]]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import match_name

    schemes = [QuantizationScheme.model_validate(group) for group in quantization["config_groups"].values()]
    ends = ("", "_packed", "_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")
    for layer in _layers(tensors, ".weight_scale"):
        parts = _take(tensors, layer, *(f"weight{end}" for end in ends))
        # A target that names the layer comes before one that names its class.
        named = [each for each in schemes if any(match_name(layer, target) for target in each.targets)]
        kind = "Embedding" if "embed" in layer else "Linear"
        scheme = (named or [each for each in schemes if kind in each.targets] or schemes)[0]
        # The package computes in the type of the scales. FP4 comes in bfloat16, which is exact before the division.
        if parts["weight_scale"].is_floating_point():
            parts["weight_scale"] = parts["weight_scale"].float()
        divisor = parts.pop("weight_global_scale", 1)
        compressor = BaseCompressor.get_value_from_registry(scheme.format or quantization["format"])
        yield layer, compressor.decompress(parts, scheme)["weight"].float() / divisor


def _gptq(tensors: Tensors, quantization: Options) -> Iterator[tuple[str, torch.Tensor]]:
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    config = QuantizeConfig.from_quant_config(dict(quantization))
    for layer in _layers(tensors, ".qweight"):
        parts = _take(tensors, layer, "qweight", "qzeros", "scales", "g_idx")
        names = ("bits", "group_size", "sym", "desc_act")
        options = {name: config.dynamic_get(layer, name, getattr(config, name)) for name in names}
        words, outputs = parts["qweight"].shape
        linear = TorchLinear(in_features=words * 32 // options["bits"], out_features=outputs, **options).float()
        linear.load_state_dict(parts, strict=False)  # early files have no g_idx
        if config.format == "gptq":
            convert_gptq_v1_to_v2_format_module(linear, options["bits"], torch.int32)
        yield layer, linear.dequantize_weight().T


def _awq(tensors: Tensors, quantization: Options) -> Iterator[tuple[str, torch.Tensor]]:
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    for layer in _layers(tensors, ".qweight"):
        qweight, qzeros, scales = _take(tensors, layer, "qweight", "qzeros", "scales").values()
        yield layer, dequantize_gemm(qweight, qzeros, scales.float(), 4, len(qweight) // len(scales)).T


# Each format's package, and a function that takes the quantised layers out of the tensors and yields their weights.
_PACKAGES: dict[str, tuple[str, Callable[[Tensors, Options], Iterator[tuple[str, torch.Tensor]]]]] = {
    "bitsandbytes": ("bitsandbytes", _bitsandbytes),
    "compressed-tensors": ("compressed-tensors", _compressed_tensors),
    "gptq": ("gptqmodel", _gptq),
    "awq": ("gptqmodel", _awq),
}


def require_package(quantization: Options) -> None:
    """Raise LoadError if the package that dequantises a stored format is not installed."""
    method, needed = quantization["quant_method"], None
    if method in _PACKAGES and not importlib.util.find_spec(_PACKAGES[method][0].replace("-", "_")):
        needed = _PACKAGES[method][0]
    elif method in _BUILT_IN and not versions.IS_5:
        needed = "'transformers>=5'"
    if needed:
        raise LoadError(
            f"Not verified: Handrail reads weights in the {method} format itself, but its reference needs a package "
            f"that is not installed. Run `pip install {needed}`."
        )


def needs_copy(quantization: Options) -> bool:
    """Return whether the reference loads what `write_dequantized` writes. If not, it needs `dequantizing_options`."""
    return quantization["quant_method"] in _PACKAGES


def dequantizing_options(quantization: Options) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` dequantises a format itself, if it can."""
    name = _BUILT_IN.get(quantization["quant_method"])
    return {"quantization_config": getattr(transformers, name)(dequantize=True)} if name else {}


def write_dequantized(tensors: Tensors, quantization: Options, dtype: torch.dtype, folder: Path) -> None:
    """Write a model's tensors into `folder` with its quantised layers as plain ones. `tensors` is used up."""
    files: dict[str, str] = {}
    shard: Tensors = {}

    def write(tensors: Tensors) -> None:
        file = f"dequantized-{len(files)}.safetensors"
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(tensors, file))
        tensors.clear()

    with redirect_stdout(sys.stderr):  # gptqmodel prints a banner, which would spoil the report
        for layer, weight in _PACKAGES[quantization["quant_method"]][1](tensors, quantization):
            shard[f"{layer}.weight"] = weight.to(dtype).contiguous()
            if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
                write(shard)
    write(shard | {name: tensor.clone() for name, tensor in tensors.items() if not _FOR_ACTIVATIONS.search(name)})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _layers(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _take(tensors: Tensors, layer: str, *names: str) -> Tensors:
    return {name: tensors.pop(f"{layer}.{name}") for name in names if f"{layer}.{name}" in tensors}
