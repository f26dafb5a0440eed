"""bitsandbytes' formats: NF4 and FP4, with or without double quantisation, and LLM.int8."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.quantized.blocks import Scales, blocked_matrix
from handrail.checkpoint.quantized.packing import unpack
from handrail.checkpoint.quantized.parts import SCALE_DTYPES, Parts, UnknownFormatError, count_blocks, require_option
from handrail.checkpoint.quantized.rows import viewed
from handrail.repo.quantized import GROUP_SIZES, CodedRows, Coding, QuantizedMatrix
from handrail.repo.stored import Stored, as_float32

_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_FP4 = tuple(float(np.float32(sign * size / 12)) for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_LEVELS = {"nf4": _NF4, "fp4": _FP4}
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_NESTED_BLOCK = 256  # under double quantisation, this many scales share a scale of their own


def check_config(quantization: Mapping[str, Any]) -> None:
    require_option(quantization, "bnb_4bit_quant_type", *_LEVELS)
    require_option(quantization, "llm_int8_has_fp16_weight", False)


def find(quantization: Mapping[str, Any], parts: Parts) -> QuantizedMatrix | None:
    if parts.get(f"{parts.weight}.absmax"):
        return _four_bits(parts)
    return _eight_bits(parts) if parts.get(".SCB") else None


def _eight_bits(parts: Parts) -> QuantizedMatrix:
    """Describe an LLM.int8 matrix, which has the largest magnitude of each row beside its codes."""
    parts.refuse_stacked("bitsandbytes")
    codes, absmax = parts.take(".weight", ["int8"], parts.shape), parts.take(".SCB", SCALE_DTYPES, (parts.outputs,))
    order = parts.take(".weight_format", ["uint8"], ()) if parts.get(".weight_format") else None

    def read_scales(rows: range) -> NDArray[np.float32]:
        if order and order.read():
            raise parts.damaged(order, "its weight_format says that it is in the tiles of one kind of GPU")
        return as_float32(absmax.read(rows))[:, None] / np.float32(127)

    scales = Scales((1, parts.inputs), "float32", read_scales)
    return blocked_matrix(parts, "int8", viewed(codes, parts.shape, "uint8").read, scales)


def _four_bits(parts: Parts) -> QuantizedMatrix:
    """Describe an NF4 or FP4 matrix. It is stored flat, so a block may run from one row into the next."""
    parts.refuse_stacked("bitsandbytes")
    size = math.prod(parts.shape)
    codes, absmax = parts.take(".weight", None), parts.take(".weight.absmax", ["uint8", "float32"])
    block = next((block for block in _BLOCK_SIZES if absmax.shape == (count_blocks(size, block),)), None)
    if block is None or codes.nbytes * 2 != size:
        raise UnknownFormatError(f"{parts.name} in 4 bits with sizes that do not fit the shape {list(parts.shape)}")
    group = math.gcd(block, parts.inputs, GROUP_SIZES[-1])
    if group not in GROUP_SIZES:
        raise UnknownFormatError(f"bitsandbytes' 4 bits in a layer with {parts.inputs} inputs")
    kind = "fp4" if parts.get(".weight.quant_state.bitsandbytes__fp4") else "nf4"
    packed = viewed(codes, (codes.nbytes,), "uint8")  # for FSDP's sake, the bytes may be stored as another type
    read_scales = _scale_reader(parts, absmax, kind)

    def read(rows: range) -> CodedRows:
        first, last = rows.start * parts.inputs, rows.stop * parts.inputs
        blocks = range(first // block, count_blocks(last, block))
        scales = read_scales(blocks).repeat(block // group)[first % block // group :][: (last - first) // group]
        unpacked = unpack(packed.read(range(first // 2, last // 2)), 4, high_first=True)
        return CodedRows(unpacked.reshape(len(rows), -1), scales.reshape(len(rows), -1))

    return QuantizedMatrix(Coding(_LEVELS[kind], group, "float32"), parts.matrix_shape, tuple(parts.taken), read)


def _scale_reader(parts: Parts, absmax: Stored, kind: str) -> Callable[[range], NDArray[np.float32]]:
    """Return a function that reads the scales of consecutive blocks. Its first call checks the matrix's quant_state."""
    levels = parts.take(".weight.quant_map", ["float32"], (16,))
    state = parts.take(f".weight.quant_state.bitsandbytes__{kind}", ["uint8"])
    nested = absmax.dtype == "uint8"
    if nested:
        nested_levels = parts.take(".weight.nested_quant_map", ["float32"], (256,))
        nested_absmax = parts.take(".weight.nested_absmax", ["float32"], (count_blocks(absmax.nbytes, _NESTED_BLOCK),))

    @cache
    def checked_offset() -> np.float32:
        try:
            saved = json.loads(state.read().tobytes())
            found = saved["quant_type"], tuple(saved["shape"]), saved.get("nested_blocksize")
            blocks = count_blocks(math.prod(parts.shape), saved["blocksize"])
            offset = np.float32(float(saved["nested_offset"]) if nested else 0)
        except (ValueError, KeyError, TypeError, ZeroDivisionError):
            raise parts.damaged(state, "its quant_state is damaged") from None
        if found != (kind, parts.shape, _NESTED_BLOCK if nested else None) or (blocks,) != absmax.shape:
            raise parts.damaged(state, f"its quant_state does not fit the shape {list(parts.shape)} or its tensors")
        if not np.allclose(levels.read(), _LEVELS[kind], rtol=0, atol=1e-6):
            raise parts.damaged(levels, f"its quant_map does not hold the levels of {kind.upper()}")
        return offset

    def read(blocks: range) -> NDArray[np.float32]:
        offset, scales = checked_offset(), absmax.read(blocks)
        if not nested:
            return scales
        outer = nested_absmax.read(range(blocks.start // _NESTED_BLOCK, count_blocks(blocks.stop, _NESTED_BLOCK)))
        outer = outer.repeat(_NESTED_BLOCK)[blocks.start % _NESTED_BLOCK :][: len(blocks)]
        return as_float32(nested_levels.read().take(scales) * outer + offset)

    return read
