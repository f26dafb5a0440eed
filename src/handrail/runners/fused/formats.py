"""How a weight matrix is stored.

The inputs are cut into two halves, and each half into panels that are two vectors of outputs wide. A panel is a run of
slices along the inputs, in the order that the kernel reads them. A slice holds one or more cells for each output, and
a cell one or more of its weights.
"""

from dataclasses import dataclass

from handrail.planning.plan import Quantize

HALVES = 2
GROUP = 32


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    cell_bytes: int
    cell_weights: int
    group: int = 0  # if quantized: this many weights of an output share a bfloat16 scale, which opens the slice
    mixed: bool = False  # whether each group is stored after a Hadamard transform; see kernels/integer.py

    @property
    def bits(self) -> int:
        return 8 * self.cell_bytes // self.cell_weights

    @property
    def slice_depth(self) -> int:
        """Inputs that a slice covers."""
        return self.group or self.cell_weights

    @property
    def slice_bytes(self) -> int:
        """For one output."""
        return self.slice_depth * self.bits // 8 + (2 if self.group else 0)

    def slices(self, inputs: int) -> int:
        """In each half."""
        return -(-inputs // (HALVES * self.slice_depth))


FLOAT32 = Format("float32", 4, 1)
FLOAT16 = Format("float16", 2, 1)
BFLOAT16 = Format("bfloat16", 4, 2)
TIGHT = Format("bfloat16 in 12 bits", 12, 8)  # see kernels/tight.py
INT8 = Format("int8", 4, 4, GROUP, mixed=True)
INT4 = Format("int4", 4, 8, GROUP)  # plus 8; a cell has its first four weights in the low halves of its bytes

DTYPES = {FLOAT32: "float32", BFLOAT16: "bfloat16", FLOAT16: "float16"}


def plain_format(dtype: str) -> Format:
    """The format that holds a stored tensor as it is."""
    return {"bfloat16": BFLOAT16, "float16": FLOAT16}.get(dtype, FLOAT32)


def format_for(dtype: str, quantize: Quantize, *, sensitive: bool) -> Format:
    """A tensor that suffers much from rounding, as the embeddings and the output layer do, never goes below 8 bits."""
    if quantize == "none":
        return plain_format(dtype)
    return INT8 if sensitive or quantize == "int8" else INT4
