"""AWQ in AutoAWQ's gemm layout. Tensors lie as [input, output], with the codes of 8 outputs in each word."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.quantized.blocks import UINT4, Scales, blocked_matrix
from handrail.checkpoint.quantized.gptq import take_scales
from handrail.checkpoint.quantized.parts import Parts, count_blocks, require_option
from handrail.checkpoint.quantized.rows import RowReader, SharedRead
from handrail.repo.quantized import QuantizedMatrix
from handrail.repo.stored import Stored

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where in a word each of its outputs lies


def check_config(quantization: Mapping[str, Any]) -> None:
    require_option(quantization, "bits", 4)
    for name in ("version", "format", "checkpoint_format"):
        require_option(quantization, name, "gemm")
    for name in ("rotation", "adapter"):  # GPTQModel writes AWQ too, and these add steps to its forward pass
        require_option(quantization, name, False)
    if quantization.get("backend") == "llm-awq":  # the only backend that has a layout of its own
        require_option(quantization, "backend")


def find(quantization: Mapping[str, Any], parts: Parts) -> QuantizedMatrix | None:
    if not parts.get(".qweight"):
        return None
    parts.refuse_stacked("AWQ")
    words = count_blocks(parts.outputs, 8)
    qweight = parts.take(".qweight", ["int32"], (parts.inputs, words))
    width, scales = take_scales(parts, [quantization.get("group_size", 128)])
    zero_points = _reader(parts.take(".qzeros", ["int32"], (scales.shape[0], words)), parts.outputs)
    scale_rows = SharedRead(scales.read, parts.outputs).columns
    return blocked_matrix(
        parts, UINT4, _reader(qweight, parts.outputs), Scales((1, width), scales.dtype, scale_rows, zero_points)
    )


def _reader(stored: Stored, outputs: int) -> RowReader:
    shared = SharedRead(stored.read, outputs)

    def read(rows: range) -> NDArray[np.uint8]:
        words = shared.whole(rows)[:, rows.start // 8 : count_blocks(rows.stop, 8)].T.copy()
        codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for output, shift in enumerate(_SHIFTS):
            codes[:, output] = words >> shift
        codes &= 15
        return codes.reshape(-1, words.shape[1])[rows.start % 8 :][: len(rows)]

    return read
