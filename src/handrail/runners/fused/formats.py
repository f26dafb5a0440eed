"""How a weight matrix is stored.

A matrix is cut into panels, each two vectors of outputs wide. A panel is a run of steps along the inputs, in the order
that the kernel reads them. A step holds one or more cells for each output, and a cell one or more of its weights.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    bits: int
    cell_bytes: int = 4
    group: int = 0  # quantised formats: this many weights of an output share a bfloat16 scale, which opens the step

    @property
    def cell_weights(self) -> int:
        return self.cell_bytes * 8 // self.bits

    @property
    def step_depth(self) -> int:
        """Inputs that a step covers."""
        return self.group or self.cell_weights

    @property
    def step_bytes(self) -> int:
        """For one output."""
        return self.step_depth * self.bits // 8 + (2 if self.group else 0)

    def steps(self, depth: int) -> int:
        return -(-depth // self.step_depth)


FLOAT32 = Format("float32", 32)
BFLOAT16 = Format("bfloat16", 16)
FLOAT16 = Format("float16", 16, cell_bytes=2)
INT8 = Format("int8", 8, group=64)
INT4 = Format("int4", 4, group=32)

DTYPES = {FLOAT32: torch.float32, BFLOAT16: torch.bfloat16, FLOAT16: torch.float16}


def exact_format(dtype: torch.dtype) -> Format:
    """The format that holds a stored tensor without loss."""
    return {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}.get(dtype, FLOAT32)


def format_for(dtype: torch.dtype, quantize: str, *, vocabulary: bool) -> Format:
    """The embeddings and the output layer suffer most from rounding, so they never go below 8 bits."""
    if quantize == "none":
        return exact_format(dtype)
    return INT8 if vocabulary or quantize == "int8" else INT4
