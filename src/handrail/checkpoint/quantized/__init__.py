"""Reads the matrices of a checkpoint that is stored quantised, without torch or the format's own package.

Each format has one file, with two functions. `check_config` raises UnknownFormatError for a quantization_config that it
does not understand, and `find` describes one matrix from the files' headers. Values are checked when they are read.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from handrail.checkpoint.quantized import awq, bitsandbytes, compressed_tensors, fp8, gptq, mxfp4
from handrail.checkpoint.quantized.parts import Parts, UnknownFormatError
from handrail.core.validation import brief
from handrail.repo.quantized import QuantizedMatrix
from handrail.repo.stored import FLOATS, Stored, as_float32

__all__ = ["UnknownFormatError", "find_quantized", "is_spare", "is_understood", "suits_integer_kernels", "with_method"]

_FORMATS = {
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "mxfp4": mxfp4,
}
# The scales and zero points with which other engines round attention's queries and the KV cache.
_FOR_ATTENTION = tuple(f".{of}_{part}" for of in ("q", "k", "v", "kv", "prob") for part in ("scale", "zero_point"))


def find_quantized(
    quantization: Mapping[str, Any], tensors: Mapping[str, Stored], name: str, shape: tuple[int, ...]
) -> QuantizedMatrix | None:
    """Describe the matrix that would be the tensor `name` if it were not quantised. Return None if it is not.

    `shape` is (outputs, inputs), or (experts, outputs, inputs), whichever way the matrix lies in the file. Raise
    UnknownFormatError if the config or the tensors are not understood in full.
    """
    matrix: QuantizedMatrix | None = _format_of(quantization).find(quantization, Parts(tensors, name, shape))
    stored = tensors.get(name)
    if matrix is None and not (stored and stored.dtype in FLOATS and sorted(stored.shape) == sorted(shape)):
        raise UnknownFormatError(f"the way in which {name} is stored")
    return matrix


def is_understood(quantization: Mapping[str, Any]) -> bool:
    """Return whether a quantization_config names a format, and a variant of it, that `find_quantized` reads."""
    try:
        _format_of(quantization)
    except UnknownFormatError:
        return False
    return True


def suits_integer_kernels(quantization: Mapping[str, Any], tensors: Mapping[str, Stored]) -> bool:
    """Return whether the config and the headers show symmetric integers that suit `fused`'s integer kernels."""
    is_known = quantization.get("quant_method") == "compressed-tensors" and is_understood(quantization)
    return is_known and compressed_tensors.suits_integer_kernels(quantization, tensors)


def is_spare(quantization: Mapping[str, Any], name: str, stored: Stored) -> bool:
    """Return whether a tensor that the model has no place for, and that belongs to no matrix, can be passed over.

    AutoGPTQ gives every layer a bias, which is spare if it is zero. A bias that is still on the Hub is taken to be
    zero, so ask again once the weights are downloaded.
    """
    if quantization.get("quant_method") == "gptq" and name.endswith(".bias") and stored.dtype in FLOATS:
        return not (stored.file.exists() and as_float32(stored.read()).any())
    return bool(quantization) and name.endswith(_FOR_ATTENTION)


def with_method(saved: Any) -> dict[str, Any]:
    """Return a saved quantization_config with its quant_method, which early versions of transformers left out."""
    if not isinstance(saved, dict):
        return {"quant_method": saved} if saved else {}
    is_bitsandbytes = saved.get("load_in_4bit") or saved.get("load_in_8bit")
    return saved | {"quant_method": "bitsandbytes"} if is_bitsandbytes else saved


def _format_of(quantization: Mapping[str, Any]) -> ModuleType:
    method = quantization.get("quant_method")
    if not isinstance(method, str) or method not in _FORMATS:
        raise UnknownFormatError(f"the quantised format {brief(method)}")
    _FORMATS[method].check_config(quantization)
    return _FORMATS[method]
