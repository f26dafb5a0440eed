"""What Python tells the kernels: records of 64-bit integers, with addresses as integers."""

from enum import IntEnum
from typing import NamedTuple

from handrail.runners.fused.jit import I64, Value


class Kind(IntEnum):
    MATMUL = 0
    NORM = 1
    ROTATE = 2
    ATTEND = 3
    GATHER = 4
    LOWER = 5  # last, since a model without a LoRA leaves it out


class Ending(IntEnum):
    """What a product does with its result."""

    STORE = 0
    ADD = 1
    SILU = 2
    MULTIPLY = 3


class Op(NamedTuple):
    """One operation of the forward pass. A kind leaves the fields that it has no use for at 0."""

    kind: int
    source: int
    target: int = 0
    waits: int = 1  # for all earlier operations
    logit_rows_only: int = 0
    weights: int = 0  # a Panels record for MATMUL, and otherwise floats
    # MATMUL
    block_rows: int = 0  # this many rows of the source stay in the L2 cache
    target_stride: int = 0
    ending: int = Ending.STORE
    bias: int = 0
    lora_weights: int = 0  # a Panels record; its product with `lora_source` is added
    lora_source: int = 0
    # LOWER
    groups: int = 0
    depth: int = 0  # the inputs, padded to fill the last vector
    # ROTATE and ATTEND
    keys: int = 0
    values: int = 0
    key_weights: int = 0
    cache: int = 0  # this layer's place in block 0
    window: int = 0


class Panels(NamedTuple):
    """A packed matrix; see `formats`."""

    data: int
    format: int  # an index into the formats that the program was compiled for
    cell_bytes: int
    panels: int
    steps: int
    panel_bytes: int
    scales: int = 0  # this and the rest for TIGHT alone
    exceptions: int = 0
    exception_starts: int = 0


class Packing(NamedTuple):
    """A matrix to fill from a tensor."""

    matrix: int
    rows: int
    row_bytes: int
    inputs: int
    moments: int  # quantised formats: each input's variance and mean
    exceptions: int  # TIGHT: `capacity` entries for each panel
    capacity: int
    counts: int  # TIGHT: each panel's exceptions; above `capacity` if the format cannot hold the panel


class Step(NamedTuple):
    ops: int
    op_count: int
    threads: int
    counters: int  # zeroed: a cache line for the tasks finished, then for each thread the tasks claimed of each op
    give_way: int  # a C function that offers the core to another thread
    rows: int
    logit_rows: int
    logit_row_indices: int
    positions: int  # for each row
    row_blocks: int  # for each row, the block that its key and value go to
    angles: int  # for each row, the cosines and then the sines
    spans: int
    span_count: int


class Span(NamedTuple):
    """Consecutive rows of one sequence, which share a pass over its keys and values."""

    row: int
    rows: int
    position: int
    blocks: int  # the address of the sequence's block table


class Fields:
    """A record as a kernel reads it: each attribute emits a load."""

    def __init__(
        self, record: type[Op | Panels | Packing | Step | Span], address: Value, index: Value | int = 0
    ) -> None:
        self._names = record._fields
        self._start = address.pointer(I64) + index * len(self._names)
        self.address = self._start.address

    def __getattr__(self, name: str) -> Value:
        return self._start[self._names.index(name)]


def rows_of(op: Fields, step: Fields) -> Value:
    """How many rows an operation works on."""
    return (op.logit_rows_only > 0).select(step.logit_rows, step.rows)
