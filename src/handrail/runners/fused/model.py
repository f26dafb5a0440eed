"""Works in, logits out: lays a step out for the kernels and runs it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from handrail.core.runner import BLOCK_TOKENS, Work
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.versions import rope_of
from handrail.runners.fused import rope
from handrail.runners.fused.cache import Cache, CacheLayout
from handrail.runners.fused.crew import Crew, give_way_address
from handrail.runners.fused.jit import Module, Target
from handrail.runners.fused.kernels.attention import span_rows
from handrail.runners.fused.kernels.forward import counter_count, define_forward
from handrail.runners.fused.kernels.records import Span, Step
from handrail.runners.fused.memory import address
from handrail.runners.fused.program import Program
from handrail.runners.fused.shape import Shape
from handrail.runners.fused.support import Quantize

STEP_TOKENS = 288


class FusedModel:
    def __init__(self, checkpoint: Checkpoint, quantize: Quantize, blocks: int, threads: int, target: Target) -> None:
        self._shape = shape = Shape.of(checkpoint.config)
        self._vocab_size, self._blocks = checkpoint.vocab_size, blocks
        self._frequencies = rope.frequencies(rope_of(checkpoint.config), shape.head_size)
        self._cache = Cache(CacheLayout(shape), blocks)
        with ThreadPoolExecutor(threads) as pool:
            self.program = Program(checkpoint, quantize, self._cache, target, STEP_TOKENS, pool)
        module = Module(target)
        forward = define_forward(module, shape, self.program.formats)
        self._give_way = give_way_address()
        self._crew = Crew(module.compile().function(forward), threads)

    def forward(self, works: Sequence[Work]) -> list[NDArray[np.float32]]:
        """For each work, its `logit_rows` rows of logits. The next call overwrites them."""
        tokens: list[int] = []
        positions: list[int] = []
        row_blocks: list[int] = []
        logit_rows: list[int] = []
        spans: list[Span] = []
        tables = [np.array(work.blocks, np.int64) for work in works]
        most = span_rows(self._shape)
        for work, table in zip(works, tables, strict=True):
            if not 0 <= table.min() <= table.max() < self._blocks:  # the kernels check nothing
                raise IndexError("a block lies outside the cache")
            if work.copy:
                self._cache.copy(*work.copy)
            row, size, own = len(tokens), work.size, range(work.start, work.start + work.size)
            tokens += work.tokens
            positions += own
            row_blocks += [work.blocks[position // BLOCK_TOKENS] for position in own]
            logit_rows += range(row + size - work.logit_rows, row + size)
            spans += [
                Span(row + at, min(most, size - at), work.start + at, address(table)) for at in range(0, size, most)
            ]

        program = self.program
        program.hidden[: len(tokens), : self._shape.hidden] = program.embeddings.rows(tokens)
        lists = {"positions": positions, "row_blocks": row_blocks, "logit_row_indices": logit_rows, "spans": spans}
        arrays: dict[str, NDArray[np.generic]] = {name: np.array(values, np.int64) for name, values in lists.items()}
        arrays["angles"] = rope.angles(np.array(positions), self._frequencies)
        arrays["counters"] = np.zeros(counter_count(len(program.ops), self._crew.size), np.int64)
        step = Step(
            ops=address(program.ops),
            op_count=len(program.ops),
            threads=self._crew.size,
            give_way=self._give_way,
            rows=len(tokens),
            logit_rows=len(logit_rows),
            span_count=len(spans),
            **{name: address(array) for name, array in arrays.items()},
        )
        record = np.array(step, np.int64)
        self._crew.run(address(record), (record, arrays, tables, program))

        ends = np.cumsum([work.logit_rows for work in works])
        return [
            program.logits[end - work.logit_rows : end, : self._vocab_size]
            for work, end in zip(works, ends, strict=True)
        ]

    def close(self) -> None:
        self._crew.close()
