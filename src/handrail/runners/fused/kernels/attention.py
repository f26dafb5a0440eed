"""The paged KV cache, and attention over it with an online softmax.

Keys are taken in chunks that start at multiples of _CHUNK, and a position that a query may not see adds exactly
nothing. So a query's result does not depend on which other queries share its segment.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from handrail.core.runner import BLOCK_SIZE
from handrail.models.config import ModelConfig
from handrail.runners.fused.jit import F32, I32, I64, Code, F32Ptr, I64Ptr, Int, Pointer, Struct, Value, Variable
from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import reserve

_CHUNK = 128
_CHUNK_BLOCKS = _CHUNK // BLOCK_SIZE
_TILE = 6  # queries whose sums are in registers together
_SEGMENT_QUERIES = 48
_UNSEEN = -1e30
_NEGLIGIBLE = -60.0  # a score this far below the best has weight 0, which keeps slow subnormal numbers out


class KVCache:
    """float32, block by block, so that only blocks that have been used take memory.

    A block has a page for each layer and head: keys[dimension, slot], then values[slot, dimension].
    """

    def __init__(self, config: ModelConfig, num_blocks: int) -> None:
        size = num_blocks * BLOCK_SIZE * self.bytes_per_token(config)
        self.blocks: NDArray[np.float32] = reserve(size).view(np.float32).reshape(num_blocks, -1)
        ends = np.cumsum([BLOCK_SIZE * layer.attention.kv_values_per_token for layer in config.layers])
        self.layers = np.split(self.blocks, ends, axis=1)[:-1]  # each one's pages in every block

    @staticmethod
    def bytes_per_token(config: ModelConfig) -> int:
        """A block is padded to an odd number of pages, so that one head's spread over the processor's cache sets."""
        page = 2 * max(layer.attention.head_dim for layer in config.layers)
        return 4 * page * (-(-config.kv_values_per_token // page) | 1)


@dataclass(frozen=True)
class HeadLayout:
    """Where a layer's heads lie, in the activation buffers and in the cache. Distances count floats."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    row_stride: int
    block_stride: int

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.num_heads // self.num_kv_heads

    @property
    def segment_rows(self) -> int:
        """The most rows that a segment may have."""
        return max(1, _SEGMENT_QUERIES // self.group)

    @property
    def values_offset(self) -> int:
        """In a page."""
        return BLOCK_SIZE * self.head_dim

    def head(self, buffer: Pointer, row: Value, head: Value) -> Pointer:
        return buffer + (row * self.row_stride + head * self.head_dim)

    def page(self, cache: Pointer, block: Value, head: Value) -> Pointer:
        return cache + (block * self.block_stride + head * (2 * self.values_offset))


@dataclass(frozen=True)
class PagedAttention(Kernel):
    """One task is a segment's queries for one key and value head."""

    layout: HeadLayout
    scale: float

    class Args(Struct):
        queries: F32Ptr
        cache: F32Ptr  # this layer's pages in block 0
        sliding_window: Int  # 0 for none
        target: F32Ptr

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return batch.num_segments * self.layout.num_kv_heads

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        layout, lanes = self.layout, code.target.lanes
        segment, head = batch.segments[task % batch.num_segments], task // batch.num_segments
        size, group, most = layout.head_dim, layout.group, layout.segment_rows * layout.group
        count = segment.rows * group
        queries, mixed = code.stack(most * size), code.stack(most * size)
        peaks, masses, scores = code.stack(most), code.stack(most * lanes), code.stack(_TILE * _CHUNK)
        pages = code.stack(2 * _CHUNK_BLOCKS, I64)  # this chunk's, then the next one's to prefetch

        def place(buffer: Pointer, query: Value) -> Pointer:
            return layout.head(buffer, segment.row + query // group, head * group + query % group)

        def first_seen(position: Value) -> Value:
            return (args.sliding_window > 0).select((position - args.sliding_window + 1).at_least(0), 0)

        for query in code.range(0, count):
            peaks[query] = code.floats(_UNSEEN, 1)
            masses[query * lanes] = code.floats(0, lanes)
            for offset, width in code.vectors(size, lanes):
                queries[query * size + offset] = (place(args.queries, query) + offset).load(width) * self.scale
                mixed[query * size + offset] = code.floats(0, width)

        end, tiles = segment.position + segment.rows, count.ceil_div(_TILE)
        for start in code.range(first_seen(segment.position) // _CHUNK * _CHUNK, end, _CHUNK):
            for index in code.range(0, 2 * _CHUNK_BLOCKS):
                block = segment.block_table[(start // BLOCK_SIZE + index).at_most((end - 1) // BLOCK_SIZE)]
                pages[index] = layout.page(args.cache, block, head).address
            for tile in code.range(0, tiles):
                first, stop = count * tile // tiles, count * (tile + 1) // tiles
                # Slots past the tile's last position may hold another request's values, even NaN: they are left out.
                length = (segment.position + (stop - 1) // group + 1 - start).at_most(_CHUNK)
                own_queries, own_mixed = queries + first * size, mixed + first * size
                for height in code.switch(stop - first, range(1, _TILE + 1)):
                    code.call(_score, layout, height, pages=pages, length=length, queries=own_queries, scores=scores)
                for query in code.range(first, stop):
                    position = segment.position + query // group
                    seen = (first_seen(position) - start, position - start)
                    state = (peaks + query, masses + query * lanes, mixed + query * size)
                    _softmax(code, size, scores + (query - first) * _CHUNK, length, seen, *state)
                for height in code.switch(stop - first, range(1, _TILE + 1)):
                    code.call(_mix, layout, height, pages=pages, length=length, weights=scores, mixed=own_mixed)

        for query in code.range(0, count):
            mass = (masses + query * lanes).load(lanes).sum()
            for offset, width in code.vectors(size, lanes):
                place(args.target, query)[offset] = (mixed + (query * size + offset)).load(width) / mass


def _tile_width(target: Target) -> int:
    """Floats of sums for each query of a tile."""
    return max(BLOCK_SIZE, target.registers * 3 // 4 // _TILE * target.lanes)


def _softmax(
    code: Code,
    size: int,
    scores: Pointer,
    length: Value,
    seen: tuple[Value, Value],
    peak: Pointer,
    mass: Pointer,
    mixed: Pointer,
) -> None:
    """Turn one query's scores into weights relative to its best score so far, and rescale its sums to match."""
    lanes = code.target.lanes
    best = Variable(peak[0].spread(lanes))
    for offset in code.range(0, length, lanes):
        slots = code.lane_numbers(lanes) + offset.to(I32)
        visible = (slots >= seen[0].to(I32)) & (slots <= seen[1].to(I32))
        scores[offset] = score = visible.select((scores + offset).load(lanes), float("-inf"))
        best.set(best.get().at_least(score))
    top = best.get().reduce(Value.at_least)

    def weight(score: Value) -> Value:
        gap = score - top
        return (gap < _NEGLIGIBLE).select(gap.like(0.0), code.exp(gap.at_least(_NEGLIGIBLE)))

    with code.when(top > peak[0]):
        rescale = weight(peak[0])
        peak[0] = top
        mass[0] = mass.load(lanes) * rescale
        for offset, width in code.vectors(size, lanes):
            mixed[offset] = (mixed + offset).load(width) * rescale
    total = Variable(mass.load(lanes))
    for offset in code.range(0, length, lanes):
        scores[offset] = weights = weight((scores + offset).load(lanes))
        total.set(total.get() + weights)
    mass[0] = total.get()


def _score(
    code: Code, layout: HeadLayout, count: int, *, pages: I64Ptr, length: Int, queries: F32Ptr, scores: F32Ptr
) -> None:
    """scores[count, length] = queries[count, :] @ keys, while the same pages' values are fetched."""
    together = _tile_width(code.target) // BLOCK_SIZE
    for first in code.range(0, length.at_least(0).ceil_div(BLOCK_SIZE), together):
        keys = [pages[first + index].pointer(F32) for index in range(together)]
        totals = [[Variable(code.floats(0, BLOCK_SIZE)) for _ in keys] for _ in range(count)]
        for dimension in code.range(0, layout.head_dim):
            lines = [page + dimension * BLOCK_SIZE for page in keys]
            for line in lines:
                code.prefetch(line + layout.values_offset)
            _outer(code, totals, queries + dimension, layout.head_dim, [line.load(BLOCK_SIZE) for line in lines])
        for query, row in enumerate(totals):
            for index, total in enumerate(row):
                scores[(first + index) * BLOCK_SIZE + query * _CHUNK] = total.get()


def _mix(
    code: Code, layout: HeadLayout, count: int, *, pages: I64Ptr, length: Int, weights: F32Ptr, mixed: F32Ptr
) -> None:
    """mixed[count, :] += weights[count, length] @ values, while the next chunk's keys are fetched."""
    size = layout.head_dim
    for offset, width in code.vectors(size, _tile_width(code.target)):
        places = [mixed + (offset + query * size) for query in range(count)]
        totals = [[Variable(place.load(width))] for place in places]
        for first in code.range(0, length, BLOCK_SIZE):
            entry = pages + first // BLOCK_SIZE
            page, ahead = entry[0].pointer() + (offset + layout.values_offset), entry[_CHUNK_BLOCKS].pointer() + offset
            for slot in code.range(0, (length - first).at_most(BLOCK_SIZE)):
                for line in range(0, width, 16):
                    code.prefetch(ahead + (slot * size + line))
                _outer(code, totals, weights + (first + slot), _CHUNK, [(page + slot * size).load(width)])
        for place, [total] in zip(places, totals, strict=True):
            place[0] = total.get()


def _outer(code: Code, totals: list[list[Variable]], factors: Pointer, stride: int, vectors: list[Value]) -> None:
    for query, row in enumerate(totals):
        factor = factors[query * stride]
        for vector, total in zip(vectors, row, strict=True):
            total.set(code.multiply_add(vector, factor, total.get()))
