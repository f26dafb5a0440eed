"""The kernels, and the structures that describe a step to them.

Every kernel keeps one invariant: a token's result is one fixed sequence of operations on its own inputs. Tiles, threads
and the other tokens of a step decide when a sum is computed, never the order of its terms.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, Float, I64Ptr, Int, Struct
from handrail.runners.fused.language.code import Code
from handrail.runners.fused.language.values import Value

# The sets of rows that an operation may work on. A mixture's routed rows are `FIRST_ROUTED_ROWS` plus its number.
ALL_ROWS, LOGIT_ROWS, FIRST_ROUTED_ROWS = range(3)


class Segment(Struct):
    """Consecutive rows of one sequence, which share a pass over its keys and values."""

    row: Int
    rows: Int
    position: Int
    logit_rows: Int  # how many of its last rows need logits
    logit_row: Int  # the first such row's index after `GatherLogitRows`
    # `image_start` and `image_stop` bound the bidirectional image span that the rows lie in. For text they are the end
    # of the work and 0.
    image_start: Int
    image_stop: Int
    block_table: I64Ptr
    window_table: I64Ptr


class LoraLayer(Struct):
    """One adapter's factors for one of `ModelConfig.projections`. A projection of experts has one for each expert."""

    rank: Int  # 0 if the adapter leaves this layer alone
    scale: Float
    a: BytePtr  # [block of ranks, vector of inputs, rank, lane]; the last block may have fewer ranks
    b: BytePtr  # [panel, rank, column]
    dora_scales: F32Ptr  # None without DoRA
    shrink: Int  # the addresses of `lora.shrink` and `lora.expand`, compiled for the dtypes of `a` and `b`
    expand: Int


class LoraGroup(Struct):
    """Consecutive rows that have the same adapter."""

    start: Int
    stop: Int
    layers: LoraLayer


class LoraBatch(Struct):
    num_groups: Int
    groups: LoraGroup
    max_rank: Int
    shrunk: F32Ptr  # [row, place, max_rank]; a place is a layer's index among those that read the same input


class Band(Struct):
    """Consecutive routed rows that have the same expert."""

    start: Int
    stop: Int
    expert: Int
    first_group: Int  # no earlier `LoraGroup` has any of these rows


class Routing(Struct):
    """Where `Route` has sent a step's rows in one mixture. All mixtures share the arrays."""

    mixture: Int  # its number among the model's mixtures
    places: I64Ptr  # [row, choice]: the routed row
    shares: F32Ptr  # [row, choice]: the weight of that row's result
    # For each routed row:
    sources: I64Ptr  # the row that it is a copy of
    experts: I64Ptr

    starts: I64Ptr  # each expert's first routed row, followed by their number
    bands: Band


class ForwardBatch(Struct):
    """The tokens of one step. Each has a row in every activation buffer."""

    rows: Int
    # For each row:
    token_ids: I64Ptr
    text_ids: I64Ptr  # the same, but -1 in the rows of an image
    positions: I64Ptr
    blocks: I64Ptr  # the block that its keys and values go to
    window_blocks: I64Ptr  # the same for sliding-window layers
    state_sources: I64Ptr  # the slot of the recurrent state before it
    state_targets: I64Ptr  # the slot for the state after it

    logit_rows: Int
    logit_row_indices: I64Ptr  # ascending
    num_sequences: Int
    sequence_starts: I64Ptr  # each sequence's first row, followed by `rows`
    num_segments: Int
    segments: Segment
    num_splits: Int  # how many tasks share a segment's history; see `attention`
    deepstack: F32Ptr  # [layer, row, hidden], or None if no row has any
    lora: LoraBatch  # one for each set of rows, or None if no row has an adapter
    # `Route` writes each mixture's number of bands here. A thread that is late counts every operation's tasks, so what
    # decides that count belongs to the step, and is written only once.
    num_bands: I64Ptr


class Kernel(ABC):
    """A kind of operation, cut into tasks that threads may run in any order.

    A subclass is a frozen dataclass whose fields are compiled in as constants, so equal instances share their machine
    code. Its `Args` struct holds what each operation passes at run time.
    """

    Args: ClassVar[type[Struct]]

    def num_tasks(self, code: Code, args: Any, batch: ForwardBatch, rows: Value) -> Value:
        return rows

    @abstractmethod
    def run(self, code: Code, *, args: Any, batch: ForwardBatch, rows: Int, task: Int) -> None:
        """Emit one task of an operation on the first `rows` rows."""
