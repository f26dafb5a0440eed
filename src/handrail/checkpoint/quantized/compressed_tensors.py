"""compressed-tensors, which llm-compressor writes: integers, packed or not, FP8, NVFP4 and the MX formats."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.quantized.blocks import E2M1, POWERS_OF_TWO, UINT4, Scales, blocked_matrix, order_of_groups
from handrail.checkpoint.quantized.packing import unpack
from handrail.checkpoint.quantized.parts import (
    FP8_DTYPES,
    SCALE_DTYPES,
    Parts,
    UnknownFormatError,
    block_option,
    count_blocks,
    require_option,
)
from handrail.checkpoint.quantized.rows import RowReader, SharedRead, viewed
from handrail.core.validation import brief
from handrail.repo.quantized import INTEGER_GROUP, Coding, QuantizedMatrix
from handrail.repo.stored import Stored, as_float32

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
_FOR_ACTIVATIONS = [f".{of}_{part}" for of in ("input", "output") for part in ("scale", "zero_point", "global_scale")]
_E4M3 = Coding("float8_e4m3fn", 16, "float32").table()


class _Scheme(NamedTuple):
    """How one of the config's groups quantises weights."""

    bits: int
    is_float: bool
    symmetric: bool
    block: tuple[int | None, int | None]  # None stands for all the outputs, or all the inputs
    is_ordered: bool  # the groups are not consecutive inputs

    def block_in(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return min(self.block[0] or shape[0], shape[0]), min(self.block[1] or shape[1], shape[1])


def check_config(quantization: Mapping[str, Any]) -> None:
    require_option(quantization, "format", *_FORMATS)
    for name in ("transform_config", "moe_sparsity_config"):
        if quantization.get(name):
            raise UnknownFormatError(f"compressed-tensors' {name}")
    sparsity = quantization.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise UnknownFormatError("compressed-tensors' sparse formats")
    _schemes(quantization)


def find(quantization: Mapping[str, Any], parts: Parts) -> QuantizedMatrix | None:
    """Describe a matrix by the scheme that its tensors fit.

    The groups' own targets are of no use, as they name classes and modules of one version of transformers.
    """
    if not parts.get(f"{parts.weight}_scale"):
        return None
    parts.refuse_stacked("compressed-tensors")
    readings, errors = {}, []
    for scheme in _schemes(quantization):
        try:
            matrix = _matrix(scheme, Parts(parts.tensors, parts.name, parts.shape))
        except UnknownFormatError as error:
            errors.append(error)
        else:
            readings[matrix.coding, scheme.block_in(parts.shape)] = matrix
    if len(readings) > 1:
        raise UnknownFormatError(f"config_groups of which several fit {parts.name} and read it differently")
    if not readings:
        raise errors[0]
    return readings.popitem()[1]


def suits_integer_kernels(quantization: Mapping[str, Any], tensors: Mapping[str, Stored]) -> bool:
    def suits(scheme: _Scheme) -> bool:
        is_grouped = not (scheme.is_ordered or (scheme.block[1] or 0) % INTEGER_GROUP)
        return is_grouped and scheme.symmetric and not scheme.is_float and scheme.bits in (4, 8)

    scales = {stored.dtype for name, stored in tensors.items() if name.endswith(".weight_scale")}
    has_more = any(name.endswith((".weight_zero_point", ".weight_g_idx")) for name in tensors)
    return scales == {"bfloat16"} and not has_more and all(map(suits, _schemes(quantization)))


def _schemes(quantization: Mapping[str, Any]) -> list[_Scheme]:
    groups = quantization.get("config_groups")
    if not (groups and isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())):
        raise UnknownFormatError(f"compressed-tensors whose config_groups is {brief(groups)}")
    for group in groups.values():
        require_option(group, "format", *_FORMATS)
    return list(dict.fromkeys(_scheme(group.get("weights")) for group in groups.values()))


def _scheme(weights: Any) -> _Scheme:
    if not isinstance(weights, dict):
        raise UnknownFormatError("a group of compressed-tensors that does not quantise weights")
    require_option(weights, "type", "int", "float")
    is_float = str(weights.get("type")).lower() == "float"
    require_option(weights, "num_bits", *((4, 8) if is_float else (2, 4, 8)))
    require_option(weights, "dynamic", False)
    require_option(weights, "actorder", False, True, "weight", "static", "group", "dynamic")
    size = weights.get("group_size")
    is_grouped = type(size) is int and size > 0
    strategy = str(weights.get("strategy") or ("group" if is_grouped else "channel" if size else "tensor")).lower()
    blocks: dict[str, tuple[int | None, int | None] | None] = {
        "tensor": (None, None),
        "channel": (1, None),
        "block": block_option(weights, "block_structure"),
        "group": (1, size) if is_grouped else None,
    }
    if (block := blocks.get("group" if strategy == "tensor_group" else strategy)) is None:
        raise UnknownFormatError(f"compressed-tensors' strategy {brief(strategy)} with these sizes")
    is_ordered = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
    return _Scheme(int(weights.get("num_bits") or 8), is_float, bool(weights.get("symmetric", True)), block, is_ordered)


def _matrix(scheme: _Scheme, parts: Parts) -> QuantizedMatrix:
    height, width = block = scheme.block_in(parts.shape)
    grid = count_blocks(parts.outputs, height), count_blocks(parts.inputs, width)
    has_zero_points = not scheme.symmetric or parts.get(".weight_zero_point") is not None
    if scheme.is_float and has_zero_points:
        raise UnknownFormatError("floating-point codes with zero points")
    levels, codes = _float_codes(scheme, parts) if scheme.is_float else _integer_codes(scheme, parts, has_zero_points)
    scales = Scales(
        block, *_scales(scheme, parts, grid), _zero_points(scheme, parts, grid) if has_zero_points else None
    )
    is_ordered = scheme.is_ordered or parts.get(".weight_g_idx")
    g_idx = parts.take(".weight_g_idx", ["int32"], (parts.inputs,)) if is_ordered else None
    parts.pass_over(".weight_shape", *_FOR_ACTIVATIONS)
    order = cache(lambda: order_of_groups(parts, g_idx, width)) if g_idx else None
    return blocked_matrix(parts, levels, codes, scales, order)


def _float_codes(scheme: _Scheme, parts: Parts) -> tuple[tuple[float, ...] | str, RowReader]:
    if scheme.bits == 8:
        stored = parts.take(".weight", FP8_DTYPES, parts.shape)
        return stored.dtype, stored.read
    stored = parts.take(".weight_packed", ["uint8"], (parts.outputs, count_blocks(parts.inputs, 2)))
    return E2M1, lambda rows: unpack(stored.read(rows), 4)[:, : parts.inputs]


def _integer_codes(scheme: _Scheme, parts: Parts, has_zero_points: bool) -> tuple[tuple[float, ...] | str, RowReader]:
    """Return the levels and the reader of signed integers. With zero points, both are shifted to be unsigned.

    Packed integers are stored with that shift, and others without it.
    """
    if not parts.get(".weight_packed"):
        signed = viewed(parts.take(".weight", ["int8"], parts.shape), parts.shape, "uint8")
        return ("uint8", lambda rows: signed.read(rows) ^ 0x80) if has_zero_points else ("int8", signed.read)
    stored = parts.take(".weight_packed", ["int32"], (parts.outputs, count_blocks(parts.inputs * scheme.bits, 32)))

    def read(rows: range) -> NDArray[np.uint8]:
        return unpack(stored.read(rows), scheme.bits)[:, : parts.inputs]

    if scheme.bits == 8:
        return ("uint8", read) if has_zero_points else ("int8", lambda rows: read(rows) ^ 0x80)
    return UINT4 if has_zero_points else tuple(level - 2 ** (scheme.bits - 1) for level in UINT4), read


def _shapes(grid: tuple[int, int]) -> list[tuple[int, ...]]:
    """Return the shapes of a tensor that has one value for each block."""
    return [grid, (1,), ()] if grid == (1, 1) else [grid]


def _scales(scheme: _Scheme, parts: Parts, grid: tuple[int, int]) -> tuple[str, RowReader]:
    """Return the type and the reader of the scales. NVFP4 has them in FP8, to be divided by one global scale."""
    if not parts.get(".weight_global_scale"):
        dtypes = (*SCALE_DTYPES, *POWERS_OF_TWO) if scheme.is_float else SCALE_DTYPES
        scales = viewed(parts.take(".weight_scale", dtypes, *_shapes(grid)), grid)
        return scales.dtype, scales.read
    scales = parts.take(".weight_scale", ["float8_e4m3fn"], grid)
    divisor = parts.take(".weight_global_scale", SCALE_DTYPES, (1,), ())
    return "float32", lambda rows: _E4M3.take(scales.read(rows)) / as_float32(divisor.read())


def _zero_points(scheme: _Scheme, parts: Parts, grid: tuple[int, int]) -> RowReader:
    """Return the reader of the zero points, shifted as the codes are. Packed ones share a word with other outputs."""
    is_packed, stored = parts.get(".weight_packed") is not None, parts.get(".weight_zero_point")
    if is_packed and stored and stored.dtype == "int32":
        words = parts.take(".weight_zero_point", ["int32"], (count_blocks(grid[0] * scheme.bits, 32), grid[1]))
        return SharedRead(lambda: unpack(words.read().T, scheme.bits), grid[0]).columns
    signed = viewed(parts.take(".weight_zero_point", ["int8"], *_shapes(grid)), grid, "uint8")
    shift = np.uint8(2 ** (scheme.bits - 1) if is_packed else 0x80)
    return lambda rows: signed.read(rows) + shift
