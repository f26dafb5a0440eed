"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it. Tensors lie as [input, output], with codes packed by input."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.quantized.blocks import UINT4, Scales, blocked_matrix, order_of_groups
from handrail.checkpoint.quantized.packing import unpack
from handrail.checkpoint.quantized.parts import SCALE_DTYPES, Parts, UnknownFormatError, count_blocks, require_option
from handrail.checkpoint.quantized.rows import SharedRead
from handrail.repo.quantized import QuantizedMatrix
from handrail.repo.stored import Stored

_BITS = (2, 3, 4, 8)
_PER_LAYER = {"bits", "group_size", "sym", "desc_act", "mse", "damp_percent", "damp_auto_increment", "static_groups"}


def check_config(quantization: Mapping[str, Any]) -> None:
    require_option(quantization, "bits", *_BITS)
    require_option(quantization, "pack_dtype", "int32")
    for name in ("format", "checkpoint_format"):
        require_option(quantization, name, "gptq", "gptq_v2")
    for name in ("is_marlin_format", "rotation", "adapter"):  # the last two add steps to the forward pass
        require_option(quantization, name, False)
    dynamic = quantization.get("dynamic") or {}
    overrides = dynamic.values() if isinstance(dynamic, dict) else [dynamic]
    if not all(isinstance(each, dict) and each.keys() <= _PER_LAYER for each in overrides):
        raise UnknownFormatError("the options for single layers in this GPTQ model's dynamic")


def find(quantization: Mapping[str, Any], parts: Parts) -> QuantizedMatrix | None:
    if not parts.get(".qweight"):
        return None
    parts.refuse_stacked("GPTQ")
    outputs, inputs = parts.shape
    # `dynamic` changes options for the layers that match its patterns. The shapes tell which options a layer got.
    options = [quantization, *(quantization.get("dynamic") or {}).values()]
    shapes = {(inputs * bits // 32, outputs): bits for bits in _BITS if inputs * bits % 32 == outputs * bits % 32 == 0}
    qweight = parts.take(".qweight", ["int32"])
    if qweight.shape not in shapes:
        raise parts.unfit(".qweight")
    bits = shapes[qweight.shape]
    width, scales = take_scales(parts, [each.get("group_size", 128) for each in options])
    qzeros = parts.take(".qzeros", ["int32"], (scales.shape[0], outputs * bits // 32))
    is_ordered = any(each.get("desc_act") for each in options) and width < inputs
    g_idx = parts.take(".g_idx", ["int32"], (inputs,)) if is_ordered or parts.get(".g_idx") else None
    is_v1 = str(quantization.get("checkpoint_format") or quantization.get("format")).lower() != "gptq_v2"

    def read_zero_points() -> NDArray[np.uint8]:
        if g_idx and not is_ordered and not np.array_equal(g_idx.read(), np.arange(inputs) // width):
            raise parts.damaged(g_idx, "its g_idx reorders the inputs, although config.json does not set desc_act")
        return _v1_zero_points(qzeros.read(), bits) if is_v1 else unpack(qzeros.read(), bits)

    words = SharedRead(qweight.read, outputs).columns
    scale_rows, zero_points = SharedRead(scales.read, outputs).columns, SharedRead(read_zero_points, outputs).columns
    return blocked_matrix(
        parts,
        "uint8" if bits == 8 else UINT4,
        lambda rows: unpack(words(rows), bits),
        Scales((1, width), scales.dtype, scale_rows, zero_points),
        cache(lambda: order_of_groups(parts, g_idx, width)) if g_idx and is_ordered else None,
    )


def take_scales(parts: Parts, group_sizes: list[Any]) -> tuple[int, Stored]:
    """Return the one of the config's group sizes that the layer's scales fit, and the scales. -1 means a whole row."""
    scales = parts.take(".scales", SCALE_DTYPES)
    sizes = {size if 0 < size < parts.inputs else parts.inputs for size in group_sizes if type(size) is int}
    fitting = [size for size in sizes if scales.shape == (count_blocks(parts.inputs, size), parts.outputs)]
    if len(fitting) != 1:
        raise parts.unfit(".scales")
    return fitting[0], scales


def _v1_zero_points(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """Unpack the zero points of the first version of the format, which stores each of them less one.

    GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from the next. It does not for 3 bits.
    """
    if bits == 3:
        return ((unpack(words, bits) + 1) & 7).astype(np.uint8)
    return unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
