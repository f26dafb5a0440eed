"""Works in, logits out: lays a step out for the kernels and runs it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.core.request import Request
from handrail.core.runner import BLOCK_SIZE, Work
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.versions import rope_of
from handrail.runners.fused import calibration, rope
from handrail.runners.fused.cache import Cache, CacheLayout
from handrail.runners.fused.crew import Crew, give_way_address
from handrail.runners.fused.jit import Target
from handrail.runners.fused.kernels.attention import span_rows
from handrail.runners.fused.kernels.forward import compile_forward, counter_count
from handrail.runners.fused.kernels.records import Span, Step
from handrail.runners.fused.memory import address
from handrail.runners.fused.program import Program
from handrail.runners.fused.shape import Shape
from handrail.runners.fused.support import Quantize

STEP_TOKENS = 288
_SAMPLE_BLOCKS = calibration.TOKENS // BLOCK_SIZE


class _Layout(NamedTuple):
    arrays: dict[str, NDArray[np.generic]]  # by their field in Step
    block_tables: list[NDArray[np.int64]]  # which the spans point into


class FusedModel:
    def __init__(self, checkpoint: Checkpoint, quantize: Quantize, blocks: int, threads: int, target: Target) -> None:
        self._shape = shape = Shape.of(checkpoint.config)
        self._vocab_size, self._blocks = checkpoint.vocab_size, max(blocks, _SAMPLE_BLOCKS)
        self._frequencies = rope.frequencies(rope_of(checkpoint.config), shape.head_size)
        self._cache = Cache(CacheLayout(shape), self._blocks)
        self._give_way = give_way_address()
        with ThreadPoolExecutor(threads) as pool:
            self.program = Program(checkpoint, quantize, self._cache, target, STEP_TOKENS, pool)
            forward = compile_forward(target, shape, tuple(self.program.formats), checkpoint.adapter is not None)
            self._crew = Crew(forward, threads)
            try:
                self._calibrate(checkpoint)
            except BaseException:
                self.close()
                raise

    def forward(self, works: Sequence[Work]) -> list[NDArray[np.float32]]:
        """For each work, its `logit_rows` rows of logits. The next call overwrites them."""
        self._run(self._lay_out(works), 0, len(self.program.ops))
        logits, ends = self.program.logits, accumulate(work.logit_rows for work in works)
        return [logits[end - work.logit_rows : end, : self._vocab_size] for work, end in zip(works, ends, strict=True)]

    def close(self) -> None:
        self._crew.close()

    def _calibrate(self, checkpoint: Checkpoint) -> None:
        """Run a sample through the model, and round each int4 matrix just as the sample reaches it."""
        if not self.program.unfilled:
            return
        ids = calibration.sample(checkpoint.tokenizer, self._vocab_size)
        layout = self._lay_out(
            [Work(0, Request.from_token_ids(ids), ids, 0, len(ids), range(_SAMPLE_BLOCKS), score=True)]
        )
        for first, stop in pairwise([0, *self.program.unfilled]):
            self._run(layout, first, stop)
            self.program.unfilled.pop(stop)(len(ids))

    def _lay_out(self, works: Sequence[Work]) -> _Layout:
        """Also makes the block copies, and puts the embeddings in place."""
        tokens: list[int] = []
        positions: list[int] = []
        row_blocks: list[int] = []
        logit_rows: list[int] = []
        spans: list[Span] = []
        tables = [np.array(work.block_table, np.int64) for work in works]
        most = span_rows(self._shape)
        for work, table in zip(works, tables, strict=True):
            if not 0 <= table.min() <= table.max() < self._blocks:  # the kernels check nothing
                raise IndexError("a block lies outside the cache")
            if work.copy:
                self._cache.copy(*work.copy)
            row, size, own = len(tokens), work.size, range(work.start, work.start + work.size)
            tokens += work.tokens
            positions += own
            row_blocks += [work.block_table[position // BLOCK_SIZE] for position in own]
            logit_rows += range(row + size - work.logit_rows, row + size)
            spans += [
                Span(row + at, min(most, size - at), work.start + at, address(table)) for at in range(0, size, most)
            ]

        program = self.program
        program.hidden[: len(tokens), : self._shape.hidden] = program.embeddings.rows(tokens)
        lists = {"positions": positions, "row_blocks": row_blocks, "logit_row_indices": logit_rows, "spans": spans}
        arrays: dict[str, NDArray[np.generic]] = {name: np.array(values, np.int64) for name, values in lists.items()}
        arrays["angles"] = rope.angles(np.array(positions), self._frequencies)
        return _Layout(arrays, tables)

    def _run(self, layout: _Layout, first: int, stop: int) -> None:
        """The ops from `first` to `stop`."""
        arrays = layout.arrays | {"counters": np.zeros(counter_count(stop - first, self._crew.size), np.int64)}
        step = Step(
            ops=address(self.program.ops[first:]),
            op_count=stop - first,
            threads=self._crew.size,
            give_way=self._give_way,
            rows=len(arrays["positions"]),
            logit_rows=len(arrays["logit_row_indices"]),
            span_count=len(arrays["spans"]),
            **{name: address(array) for name, array in arrays.items()},
        )
        record = np.array(step, np.int64)
        self._crew.run(address(record), (record, arrays, layout, self.program))
