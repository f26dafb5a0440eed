"""The two ways to run a step: eagerly, which suits any step, or in the fixed shapes of a CUDA graph or a compiler."""

import threading
import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.runners import UnsupportedError
from handrail.runners.gpu.images import ImagePiece, pieces_of, refuse, rope_positions
from handrail.runners.packed import experts
from handrail.runners.packed.adapters import GRAPH_RANK, TILE_ROWS, AdapterMapping, tiles_of
from handrail.runners.packed.attention import AttentionKernel, PagedAttention
from handrail.runners.packed.batch import (
    LONGEST_DRAFT,
    TILE_TOKENS,
    Batch,
    BatchBuilder,
    has_prefill,
    head_length,
    tiles_in,
)
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import SlotRecurrence

Forward = Callable[[], torch.Tensor]
Capture = Callable[[Forward], Forward]

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
# The tile kernel's work is fixed by its shapes, so each size comes with room for these mean lengths of context.
_CONTEXTS = (256, 1024, 4096)
_MOST_TILED_TOKENS = 1 << 16


class EagerRunner:
    """Runs a step of any shape through the model, without a graph."""

    def __init__(self, model: PackedModel, cache: KVCache, kernel: AttentionKernel) -> None:
        self.model, self.cache, self.kernel = model, cache, kernel
        longest_steps = cache.states.kernel.longest if cache.states else None
        self.builder = BatchBuilder(cache.spare_block, model.rope_switch, cache.spare_window_block, longest_steps)

    @torch.inference_mode()
    def logits(self, works: Sequence[Work], rows: Sequence[bool] | None = None) -> torch.Tensor:
        """Run the works, and return `logit_rows` rows of logits for each, in order.

        `rows` overrides the kernel's choice of which works go as rows and which as chunks.
        """
        home = self.model.devices[0]
        rows = self.kernel.takes(works, home) if rows is None else rows
        size = sum(work.size for work in works)
        buffer, parts = self.builder.pack(works, rows, size)
        tiles = sum(map(tiles_in, compress(works, rows))) if self.kernel is TileKernel else 0
        batch = Batch.over(buffer.to(home, non_blocking=True), size, tiles, parts, has_prefill(compress(works, rows)))
        placed, count = [works[index] for index in self.builder.order(works, rows)], sum(w.logit_rows for w in works)
        adapters, images = self.model.adapters, self.model.images
        mappings = None
        if adapters.apply_to(works):
            output_mapping = AdapterMapping(max(1, count), adapters.runs((work, work.logit_rows) for work in works))
            mappings = adapters.eager_mapping(placed), output_mapping
        batch, pieces = self._with_images(batch, placed) if any(map(_feeds_images, works)) else (batch, [])
        attention = PagedAttention(self.cache, batch, self.kernel, bool(images.sliding_only))
        with images.embedding(pieces):
            return self.model.wanted_logits(batch, attention, count, _recurrence(self.cache, batch), mappings)

    def _with_images(self, batch: Batch, works: Sequence[Work]) -> tuple[Batch, list[ImagePiece]]:
        """Return the batch with its images' positions and attention, and the pieces of images that it holds.

        `works` must be in the batch's order.
        """
        images, pieces, positions, first = self.model.images, [], [], 0
        for work in works:
            pieces += (own := pieces_of(work.request, work.start, work.stop, first))
            for size in (len(span.embeddings) for span, *_ in own if span.bidirectional):
                if images.sliding_only is None:
                    refuse(work.request, "packed", "let its tokens see each other")
                if size > (images.spared_window or size):
                    refuse(work.request, "packed", f"let more than {images.spared_window} of its tokens see each other")
                batch = replace(batch, bidirectional=True)
            positions.append(rope_positions(work.request, work.start, work.start + work.size))
            first += work.size
        if (axes := max(map(len, positions))) > 1:
            rotary = np.concatenate([np.broadcast_to(each, (axes, each.shape[1])) for each in positions], axis=1)
            batch = replace(batch, rotary=torch.from_numpy(rotary).to(batch.tokens.device, non_blocking=True))
        return batch, pieces


@dataclass(frozen=True, slots=True)
class Graph:
    """One captured step, with the number of tokens and tiles that it has room for."""

    size: int
    tiles: int  # 0 for a kernel that needs none
    batch: Batch
    step: Forward


class GraphRunner:
    """Runs small steps by replaying captured graphs. Between replays, only the contents of the buffers change.

    Every token goes as a row, so decoding, drafts and short prompts all fit. A step with an image's tokens takes no
    graph. With `named`, the graphs launch the LoRA kernel for every linear layer, and so serve any named adapter.
    Otherwise they serve only the checkpoint's own adapter.
    """

    def __init__(
        self,
        eager: EagerRunner,
        context_length: int,
        largest: int,
        capture: Capture,
        compiled: bool = False,
        named: bool = False,
    ) -> None:
        model, cache, kernel = eager.model, eager.cache, eager.kernel
        self._builder = eager.builder
        self.capture = capture  # graphs that never run together can share its memory
        sizes = [size for size, smaller in zip(SIZES, (0, *SIZES), strict=False) if smaller < largest]
        if not (sizes := [size for size in sizes if size <= experts.most_tokens(model.expert_bytes)]):
            raise UnsupportedError("its experts are too large to be copied for each token")
        if model.experts_wait:
            raise UnsupportedError("its rounded experts need their Triton kernel for that")
        room = head_length(sizes[-1]) + 2 * (1 + sizes[-1] * -(-context_length // BLOCK_SIZE))  # with window blocks
        self._buffer = torch.zeros(room, dtype=torch.long, device=model.devices[0])
        self._adapters = adapters = model.adapters
        self._tiles, rank = None, GRAPH_RANK
        layers: Container[str] = adapters.served
        if adapters.own and not named:
            rank, layers = adapters.own.rank, adapters.own.factors
        if named or (adapters.own and adapters.kernel and not compiled):
            self._tiles = self._buffer.new_zeros(sizes[-1], 3)

        def forward(batch: Batch) -> torch.Tensor:
            return model.all_logits(batch, PagedAttention(cache, batch, kernel), _recurrence(cache, batch))

        run = torch.compile(forward, fullgraph=True) if compiled else forward

        def step_over(batch: Batch) -> Forward:
            size = len(batch.tokens)
            tiles = size if named else -(-size // TILE_ROWS)
            mapping = None if self._tiles is None else AdapterMapping(size, (), self._tiles[:tiles], rank, layers)

            def step() -> torch.Tensor:
                with (
                    torch.no_grad(),
                    model.engaged(fused=not compiled, mapping=mapping),
                ):  # the compiler fuses for itself
                    return run(batch)

            return step

        self.captured: list[Graph] = []
        for size in reversed(sizes):  # the largest first, so that the others fit in the memory that it leaves
            self._fill([], size)
            for tiles, prefill in reversed(_forms(kernel, size, context_length)):
                batch = Batch.over(self._buffer, size, tiles, prefill=prefill)
                self.captured.insert(0, Graph(size, tiles, batch, capture(step_over(batch))))

    def graph_for(self, works: Sequence[Work]) -> Graph | None:
        """Return the smallest graph that can run these works, or None if they must run eagerly."""
        size = sum(work.size for work in works)
        if size > self.captured[-1].size or not all(map(self._builder.takes_as_steps, works)):
            return None
        named = (work.request.adapter.weights for work in works if work.request.adapter)
        if any(weights.alone or weights.rank > GRAPH_RANK for weights in named) or any(map(_feeds_images, works)):
            return None
        tiles, prefill = sum(map(tiles_in, works)), has_prefill(works)
        suited = (graph for graph in self.captured if size <= graph.size and graph.batch.prefill == prefill)
        return next((graph for graph in suited if not graph.tiles or tiles + graph.size - size <= graph.tiles), None)

    def logits(self, works: Sequence[Work], graph: Graph) -> torch.Tensor:
        """Replay the graph on the works, and return a copy of their logits.

        The graph's own output is overwritten by the next replay of any graph.
        """
        self._fill(works, graph.size)
        return graph.step().index_select(0, graph.batch.wanted[: sum(work.logit_rows for work in works)])

    def _fill(self, works: Sequence[Work], size: int) -> None:
        rows = [True] * len(works)
        packed, _ = self._builder.pack(works, rows, size)
        # From pageable memory, so CUDA has taken its own copy by the time this returns.
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)
        if self._tiles is not None:
            runs = self._adapters.runs((works[index], works[index].size) for index in self._builder.order(works, rows))
            self._tiles[:size].copy_(tiles_of(runs, size), non_blocking=True)


def _feeds_images(work: Work) -> bool:
    """Return whether the work holds tokens of an image. Text after an image needs only its positions shifted."""
    return bool(pieces_of(work.request, work.start, work.stop))


def _recurrence(cache: KVCache, batch: Batch) -> SlotRecurrence | None:
    return SlotRecurrence(cache.states, batch) if cache.states else None


def _forms(kernel: AttentionKernel, size: int, context_length: int) -> list[tuple[int, bool]]:
    """Return the variants of graph to capture for `size` tokens: each one's tiles, and whether it is for prefill.

    The tile kernel gets no graph for prefill, as it would read a work's history once for each token.
    """
    if kernel is not TileKernel:
        return [(0, False), (0, True)] if size > LONGEST_DRAFT else [(0, False)]
    tokens = {min(size * min(context, context_length), _MOST_TILED_TOKENS) for context in _CONTEXTS}
    return [(max(size, -(-count // TILE_TOKENS)), False) for count in sorted(tokens)]


class GraphCapture:
    """Turns a step into the replay of a CUDA graph. The graphs share their memory, as they never run together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, step: Forward) -> Forward:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                step()  # compiles kernels and makes cuBLAS's workspace for this stream, which a capture cannot do
                _require_no_waiting(step)
                graph = torch.cuda.CUDAGraph()
                # The outer stream context matters: when a capture fails, torch's own does not restore the stream.
                # Thread-local mode lets the rest of the process go on using CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = step()
            torch.cuda.synchronize()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


def _require_no_waiting(step: Forward) -> None:
    """Run the step, and raise UnsupportedError if it waits for the GPU.

    Waiting is the usual reason that a capture breaks off, which can leave torch's allocator unusable.
    """
    mode, caught = torch.cuda.get_sync_debug_mode(), list[tuple[int, str]]()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        # Another thread may be copying a vision tower or an adapter to the GPU.
        warnings.showwarning = lambda message, *_, **__: caught.append((threading.get_ident(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")  # not "error": the mode is the whole process's
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any(thread == threading.get_ident() and "called a synchronizing CUDA" in text for thread, text in caught):
        raise UnsupportedError("the model reads values back from the GPU within a step")
