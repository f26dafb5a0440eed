"""Two ways from works to logits: eager, for any step, and fixed-shape, which a CUDA graph or a compiler can take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.runners.packed.attention import Kernel, PagedAttention
from handrail.runners.packed.batch import TILE_TOKENS, Batch, Packer, head_length, tiles_in
from handrail.runners.packed.cache import Cache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.tiles import TileKernel

Step = Callable[[], torch.Tensor]
Capture = Callable[[Step], Step]

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
# The tile kernel's work is fixed by its shapes, so each size comes with room for these mean lengths of history.
_HISTORIES = (256, 1024, 4096)
_MOST_TILED_TOKENS = 1 << 16
_LONGEST_DRAFT_ROWS = 8
# On a CPU, tiles pay only where they save many small calls: they are a copy, and a span often needs none.
_CPU_TILED_HISTORY, _CPU_TILED_ROWS = 384, 4


class EagerSteps:
    def __init__(self, model: PackedModel, cache: Cache, kernel: Kernel) -> None:
        self.model, self.cache, self.kernel = model, cache, kernel
        self.packer = Packer(cache.spare_block, model.rope_switch)

    @torch.inference_mode()
    def logits(self, works: Sequence[Work], rows: Sequence[bool] | None = None) -> torch.Tensor:
        """`logit_rows` rows for each work, in order. `rows` overrides the choice between rows and spans."""
        rows = self._rows(works) if rows is None else rows
        size = sum(work.size for work in works)
        buffer, spans = self.packer.pack(works, rows, size)
        tiles = sum(tiles_in(work) for work, row in zip(works, rows, strict=True) if row)
        batch = Batch.over(buffer.to(self.model.devices[0], non_blocking=True), size, tiles, spans)
        attention = PagedAttention(self.cache, batch, self.kernel)
        return self.model.wanted_logits(batch, attention, sum(work.logit_rows for work in works))

    def _rows(self, works: Sequence[Work]) -> list[bool]:
        if self.model.devices[0].type != "cpu":
            return [work.size <= _LONGEST_DRAFT_ROWS for work in works]
        rows = [work.size == 1 and work.stop <= _CPU_TILED_HISTORY for work in works]
        return rows if sum(rows) >= _CPU_TILED_ROWS else [False] * len(works)


@dataclass(frozen=True, slots=True)
class Shape:
    size: int
    tiles: int  # 0 for a kernel that needs none
    batch: Batch
    step: Step


class FixedSteps:
    """Every token goes as a row, so decoding, drafts and short prompts all fit. Only the buffer's contents change."""

    def __init__(
        self, eager: EagerSteps, context_length: int, largest: int, capture: Capture, compiled: bool = False
    ) -> None:
        model, cache, kernel = eager.model, eager.cache, eager.kernel
        self._packer = eager.packer
        sizes = [size for size, smaller in zip(SIZES, (0, *SIZES), strict=False) if smaller < largest]
        room = head_length(sizes[-1]) + 1 + sizes[-1] * -(-context_length // BLOCK_SIZE)
        self._buffer = torch.zeros(room, dtype=torch.long, device=model.devices[0])

        def forward(batch: Batch) -> torch.Tensor:
            return model.all_logits(batch, PagedAttention(cache, batch, kernel))

        run = torch.compile(forward, fullgraph=True) if compiled else forward

        def step_over(batch: Batch) -> Step:
            def step() -> torch.Tensor:
                with torch.no_grad(), model.engaged():
                    return run(batch)

            return step

        self.shapes: list[Shape] = []
        for size in reversed(sizes):  # the largest first, so that the others fit in the memory that it leaves
            self._fill([], size)
            for tiles in reversed(_tile_counts(size, context_length) if kernel is TileKernel else [0]):
                batch = Batch.over(self._buffer, size, tiles)
                self.shapes.insert(0, Shape(size, tiles, batch, capture(step_over(batch))))

    def shape_for(self, works: Sequence[Work]) -> Shape | None:
        size = sum(work.size for work in works)
        if size > self.shapes[-1].size:
            return None
        tiles = sum(map(tiles_in, works))
        roomy = (shape for shape in self.shapes if not shape.tiles or tiles + shape.size - size <= shape.tiles)
        return next((shape for shape in roomy if size <= shape.size), None)

    def logits(self, works: Sequence[Work], shape: Shape) -> torch.Tensor:
        """A copy: the step's own output is overwritten by the next replay of any shape."""
        self._fill(works, shape.size)
        return shape.step().index_select(0, shape.batch.wanted[: sum(work.logit_rows for work in works)])

    def _fill(self, works: Sequence[Work], size: int) -> None:
        packed, _ = self._packer.pack(works, [True] * len(works), size)
        # From pageable memory, so CUDA has taken its own copy by the time this returns.
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)


def _tile_counts(size: int, context_length: int) -> list[int]:
    tokens = {min(size * min(history, context_length), _MOST_TILED_TOKENS) for history in _HISTORIES}
    return [max(size, -(-count // TILE_TOKENS)) for count in sorted(tokens)]
