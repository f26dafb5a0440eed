"""Works in, tokens out: lays each step out for the kernels, runs the program on it, and samples."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from handrail.core.request import Request
from handrail.core.resources import available_cores
from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities, RunnerOutput, Work
from handrail.loading.cache_layout import CacheLayout
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.memory import kv_cache_room
from handrail.loading.plan import Quantize
from handrail.runners.fused.jit import Record, compile_kernel
from handrail.runners.fused.kernels import ForwardBatch, Segment
from handrail.runners.fused.kernels.attention import KVCache
from handrail.runners.fused.kernels.forward import ThreadPool, forward
from handrail.runners.fused.machine import Target
from handrail.runners.fused.packer import CALIBRATION_TOKENS, calibration_sample
from handrail.runners.fused.program import Program
from handrail.runners.fused.support import description_of, weight_bytes
from handrail.runners.sampling.host import sample

MAX_BATCHED_TOKENS = 288
_CALIBRATION_BLOCKS = CALIBRATION_TOKENS // BLOCK_SIZE


class FusedRunner:
    def __init__(self, checkpoint: Checkpoint, quantize: Quantize = "none") -> None:
        settings, bytes_per_token = checkpoint.settings, KVCache.bytes_per_token(description_of(checkpoint))
        room = kv_cache_room("cpu", settings, unloaded=weight_bytes(checkpoint, quantize))
        blocks = CacheLayout(bytes_per_token).size_for(room, settings, checkpoint.context_length).num_blocks
        self.model = FusedModel(checkpoint, quantize, blocks, settings.threads or available_cores(), Target.host())
        self.capabilities = RunnerCapabilities(
            "fused", blocks, MAX_BATCHED_TOKENS, speculative_budget=6, step_bytes=self.model.program.bytes_per_step
        )

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        return [sample(work, logits) for work, logits in zip(works, self.model.forward(works), strict=True)]

    def release(self, sequence: int) -> None:
        """Nothing is kept outside the engine's blocks."""

    def close(self) -> None:
        self.model.close()
        del self.model


class FusedModel:
    """Works in, logits out."""

    def __init__(self, checkpoint: Checkpoint, quantize: Quantize, blocks: int, threads: int, target: Target) -> None:
        config = description_of(checkpoint)
        self._vocab_size = config.vocab_size
        self.cache = KVCache(config, max(blocks, _CALIBRATION_BLOCKS))
        with ThreadPoolExecutor(threads) as executor:
            self.program = Program(checkpoint, quantize, self.cache, target, MAX_BATCHED_TOKENS, executor)
            self._pool = ThreadPool(compile_kernel(target, forward, tuple(self.program.kernels)), threads)
            try:
                self._calibrate(checkpoint)
            except BaseException:
                self.close()
                raise

    def forward(self, works: Sequence[Work]) -> list[NDArray[np.float32]]:
        """For each work, its `logit_rows` rows of logits. The next call overwrites them."""
        self._pool.run(self.program.ops, 0, self.program.num_ops, self._prepare(works))
        logits, ends = self.program.logits, accumulate(work.logit_rows for work in works)
        return [logits[end - work.logit_rows : end, : self._vocab_size] for work, end in zip(works, ends, strict=True)]

    def close(self) -> None:
        self._pool.close()

    def _calibrate(self, checkpoint: Checkpoint) -> None:
        """Run a sample through the model, and round each int4 matrix just as the sample reaches it."""
        if not self.program.unfilled:
            return
        ids = calibration_sample(checkpoint.tokenizer, self._vocab_size)
        work = Work(0, Request.from_token_ids(ids), ids, 0, len(ids), range(_CALIBRATION_BLOCKS), score=True)
        batch = self._prepare([work])
        for first, stop in pairwise([0, *self.program.unfilled]):
            self._pool.run(self.program.ops, first, stop, batch)
            self.program.unfilled.pop(stop)(len(ids))

    def _prepare(self, works: Sequence[Work]) -> Record:
        """Make the block copies, put the program's inputs in place, and return the step's `ForwardBatch`."""
        token_ids: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        logit_rows: list[int] = []
        segments: list[Record] = []
        most = self.program.segment_rows
        for work in works:
            table = np.array(work.block_table, np.int64)
            if not 0 <= table.min() <= table.max() < len(self.cache.blocks):  # the kernels check nothing
                raise IndexError("a block lies outside the cache")
            if work.copy:
                source, target = work.copy
                self.cache.blocks[target] = self.cache.blocks[source]
            row, size, own = len(token_ids), work.size, range(work.start, work.start + work.size)
            token_ids += work.tokens
            positions += own
            blocks += [work.block_table[position // BLOCK_SIZE] for position in own]
            logit_rows += range(row + size - work.logit_rows, row + size)
            segments += [
                Segment.record(row=row + at, rows=min(most, size - at), position=work.start + at, block_table=table)
                for at in range(0, size, most)
            ]
        position_array = np.array(positions, np.int64)
        self.program.set_inputs(token_ids, position_array)
        return ForwardBatch.record(
            rows=len(token_ids),
            positions=position_array,
            blocks=np.array(blocks, np.int64),
            logit_rows=len(logit_rows),
            logit_row_indices=np.array(logit_rows, np.int64),
            num_segments=len(segments),
            segments=Segment.array(segments),
        )
