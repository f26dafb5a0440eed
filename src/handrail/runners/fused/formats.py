"""The formats in which the kernels hold a weight matrix.

A matrix is cut along its inputs into two halves. Each half is cut along its outputs into panels, which are two SIMD
vectors wide. A panel is a run of slices along the inputs, in the order in which the kernel reads them. A slice holds
one or more cells for each output, and a cell holds one or more of that output's weights. Memory has all panels of the
first half before those of the second, or, where `Target.prefers_one_stream`, each panel's two halves together.
"""

from dataclasses import dataclass, replace

from handrail.planning.option import Quantize
from handrail.repo.quantized import INTEGER_GROUP, Coding

HALVES = 2
GROUP = INTEGER_GROUP


@dataclass(frozen=True, slots=True)
class WeightFormat:
    name: str
    cell_bytes: int
    cell_weights: int
    group: int = 0  # in int8 and int4, this many weights of an output share a bfloat16 scale at the start of the slice
    hadamard: bool = False  # whether each group is stored after a Hadamard transform; see kernels/integer.py
    coding: Coding | None = None  # for weights that were stored quantised; see kernels/coded.py

    @property
    def bits(self) -> int:
        return 8 * self.cell_bytes // self.cell_weights

    @property
    def slice_depth(self) -> int:
        """Return how many inputs one slice covers."""
        return self.coding.group if self.coding else self.group or self.cell_weights

    @property
    def header_bytes(self) -> int:
        """Return the bytes of one output's scale and zero point in one slice."""
        if self.coding:
            return (4 if self.coding.scale_dtype == "float32" else 2) + (2 if self.coding.has_zero_points else 0)
        return 2 if self.group else 0

    @property
    def slice_bytes(self) -> int:
        """Return the bytes that one output takes in one slice, including any scale."""
        return self.slice_depth * self.bits // 8 + self.header_bytes

    def slices(self, inputs: int) -> int:
        """Return how many slices each half of a panel needs for a matrix with this many inputs."""
        return -(-inputs // (HALVES * self.slice_depth))


FLOAT32 = WeightFormat("float32", 4, 1)
FLOAT16 = WeightFormat("float16", 2, 1)
BFLOAT16 = WeightFormat("bfloat16", 4, 2)
TIGHT = WeightFormat("bfloat16 in 12 bits", 12, 8)  # lossless; see kernels/tight.py
INT8 = WeightFormat("int8", 4, 4, GROUP, hadamard=True)
# Each weight is stored plus 8, and a cell's first four are in its bytes' low nibbles.
INT4 = WeightFormat("int4", 4, 8, GROUP)

DTYPES = {FLOAT32: "float32", BFLOAT16: "bfloat16", FLOAT16: "float16"}


def plain_format(dtype: str) -> WeightFormat:
    """Return the unquantized format for a tensor of this dtype. Any dtype but the 16-bit ones gets float32."""
    return {"bfloat16": BFLOAT16, "float16": FLOAT16}.get(dtype, FLOAT32)


def coded_format(coding: Coding) -> WeightFormat:
    return WeightFormat("as stored", 4, 32 // coding.bits, coding=coding)


def decoded_format(format: WeightFormat) -> WeightFormat:
    """Return the format of a coded panel whose levels, less their zero points, have been written out as float32."""
    assert format.coding
    return WeightFormat("decoded", 4, 1, coding=replace(format.coding, scale_dtype="float32", has_zero_points=False))


def format_for(dtype: str, quantize: Quantize, *, sensitive: bool) -> WeightFormat:
    """Return the format for a tensor of this dtype under the `quantize` setting.

    A `sensitive` tensor is one that suffers much from rounding, such as the embeddings. It never goes below 8 bits.
    """
    if quantize == "none":
        return plain_format(dtype)
    return INT8 if sensitive or quantize == "int8" else INT4
