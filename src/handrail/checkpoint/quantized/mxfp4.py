"""MXFP4 as gpt-oss stores its experts: blocks of 32 codes in 16 bytes, each with a scale that is a power of two."""

from collections.abc import Mapping
from typing import Any

from handrail.checkpoint.quantized.blocks import E2M1, POWERS_OF_TWO, Scales, blocked_matrix
from handrail.checkpoint.quantized.packing import unpack
from handrail.checkpoint.quantized.parts import Parts
from handrail.checkpoint.quantized.rows import viewed
from handrail.repo.quantized import QuantizedMatrix

_BLOCK = 32


def check_config(quantization: Mapping[str, Any]) -> None:
    """The format has no option that changes how it is stored."""


def find(quantization: Mapping[str, Any], parts: Parts) -> QuantizedMatrix | None:
    if not parts.get("_blocks"):
        return None
    rows, inputs = parts.matrix_shape
    if inputs % _BLOCK:
        raise parts.unfit("_blocks")
    grid = (*parts.shape[:-1], inputs // _BLOCK)
    codes = viewed(parts.take("_blocks", ["uint8"], (*grid, _BLOCK // 2)), (rows, inputs // 2))
    scales = viewed(parts.take("_scales", POWERS_OF_TWO, grid), (rows, inputs // _BLOCK))
    return blocked_matrix(
        parts, E2M1, lambda span: unpack(codes.read(span), 4), Scales((1, _BLOCK), scales.dtype, scales.read)
    )
