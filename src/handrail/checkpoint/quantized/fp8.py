"""FP8 with a scale for each block, row or matrix, as DeepSeek, Qwen, Mistral, AutoFP8 and FBGEMM store it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from handrail.checkpoint.quantized.blocks import POWERS_OF_TWO, Scales, blocked_matrix
from handrail.checkpoint.quantized.parts import (
    FP8_DTYPES,
    SCALE_DTYPES,
    Parts,
    UnknownFormatError,
    block_option,
    count_blocks,
    require_option,
)
from handrail.checkpoint.quantized.rows import RowReader, SharedRead, joined, viewed
from handrail.repo.quantized import QuantizedMatrix
from handrail.repo.stored import Stored

_OTHER_PROJECTION = {"gate_up_proj": "down_proj", "down_proj": "gate_up_proj"}


def check_config(quantization: Mapping[str, Any]) -> None:
    require_option(quantization, "activation_scheme", "dynamic", "static")
    require_option(quantization, "scale_fmt", "float", "ue8m0")
    require_option(quantization, "expert_dtype", "fp8")
    block_option(quantization, "weight_block_size")


def find(quantization: Mapping[str, Any], parts: Parts) -> QuantizedMatrix | None:
    # Despite its name, weight_scale_inv multiplies the codes, as weight_scale does.
    suffix = next((each for each in (f"{parts.weight}_scale_inv", f"{parts.weight}_scale") if parts.get(each)), None)
    if suffix is None:
        return None
    *experts, outputs, inputs = parts.shape
    transposed = bool(experts) and _is_transposed(parts)
    step = -1 if transposed else 1
    codes = parts.take(parts.weight, FP8_DTYPES, (*experts, *(outputs, inputs)[::step]))
    scales = parts.take(suffix, (*SCALE_DTYPES, *POWERS_OF_TWO))
    parts.pass_over(".input_scale", ".input_scale_ub", ".activation_scale", "_activation_scale")

    # The block, by the shape that its scales would have. The config's block has the axes of the stored tensor.
    configured = (block_option(quantization, "weight_block_size") or (128, 128))[::step]
    blocks = {
        (*experts, *(count_blocks(outputs, height), count_blocks(inputs, width))[::step]): (height, width)
        for height, width in ((outputs, inputs), (1, inputs), configured)
    }
    blocks |= dict.fromkeys([(*experts,), (*experts, 1)], (outputs, inputs))
    # A stack may have been joined from gate and up matrices whose blocks were counted apart.
    if scales.shape not in blocks or (experts and outputs % min(blocks[scales.shape][0], outputs)):
        raise parts.unfit(suffix)
    height, width = blocks[scales.shape]
    count, grid = math.prod(experts), (count_blocks(outputs, height), count_blocks(inputs, width))
    return blocked_matrix(
        parts,
        codes.dtype,
        _reader(codes, count, (outputs, inputs), transposed),
        Scales((height, width), scales.dtype, _reader(scales, count, grid, transposed)),
    )


def _is_transposed(parts: Parts) -> bool:
    """Return whether stacked experts lie as [expert, input, output].

    A square matrix does not show it. The other projection is then not square, and has more outputs than inputs.
    """
    if parts.outputs != parts.inputs:
        return (stored := parts.get(parts.weight)) is not None and stored.shape[1:] == (parts.inputs, parts.outputs)
    experts, _, own = parts.layer.rpartition(".")
    other = parts.tensors.get(f"{experts}.{_OTHER_PROJECTION.get(own)}{parts.weight}")
    if other is None or len(other.shape) != 3 or other.shape[1] == other.shape[2]:
        raise UnknownFormatError(f"the square matrices of {parts.name} in FP8, which may lie either way round")
    return other.shape[1] < other.shape[2]


def _reader(stored: Stored, experts: int, shape: tuple[int, int], transposed: bool) -> RowReader:
    """Return the reader of a tensor that holds a matrix of this shape for each expert."""
    rows, columns = shape
    if not transposed:
        return viewed(stored, (experts * rows, columns)).read
    flat = viewed(stored, (experts * columns, rows))
    spans = [range(expert * columns, (expert + 1) * columns) for expert in range(experts)]
    return joined([SharedRead(partial(flat.read, span), rows).columns for span in spans], rows)
