"""Attention over the paged KV cache, with an online softmax.

A history is cut into spans that start at multiples of SPAN, and a span into chunks that start at multiples of CHUNK.
Each span is summed by itself, and the spans are then merged in order: by the task that summed them all, or by
`MergeAttention` if each had a task of its own. A position that a query may not see adds exactly nothing. So a query's
result depends neither on the other queries of its segment nor on how many threads share the work.
"""

import math
from dataclasses import dataclass

from handrail.core.runner import BLOCK_SIZE
from handrail.planning.cache_layout import KvDtype
from handrail.runners.fused.kernels import ForwardBatch, Kernel, Segment
from handrail.runners.fused.kernels.activations import sigmoid, soft_cap
from handrail.runners.fused.kernels.pages import CHUNK, CHUNK_BLOCKS, TILE, PageFormat, page_format
from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, I64Ptr, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import I8, I32, I64, Pointer, Value

SPAN = 256
_SEGMENT_QUERIES = 48
_AHEAD_LINES = 4  # how many cache lines of each of the next pages the softmax of one query prefetches
_UNSEEN = -1e30
_NEGLIGIBLE = -60.0  # a score this far below the best has weight 0, which keeps slow subnormal numbers out


@dataclass(frozen=True)
class HeadLayout:
    """Where a layer's heads lie in the activation buffers. Distances count floats."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    row_stride: int
    gated: bool = False  # a gate follows each head's query
    kv_dtype: KvDtype = "float32"

    @property
    def format(self) -> PageFormat:
        return page_format(self.kv_dtype, self.head_dim)

    @property
    def group(self) -> int:
        """Return how many query heads share each key and value head."""
        return self.num_heads // self.num_kv_heads

    @property
    def segment_rows(self) -> int:
        """Return the most rows that a `Segment` may have."""
        return max(1, _SEGMENT_QUERIES // self.group)

    @property
    def partial_size(self) -> int:
        """Return the floats in one query's partial result: the weighted values, the best score and the total weight."""
        return self.head_dim + 16  # padded by a whole cache line

    def head(self, buffer: Pointer, row: Value, head: Value) -> Pointer:
        return buffer + (row * self.row_stride + head * self.head_dim)

    def query(self, buffer: Pointer, row: Value, head: Value) -> Pointer:
        return self.head(buffer, row, head * 2 if self.gated else head)


class Pages(Struct):
    """The location of one layer's keys and values in the cache. A block has a page for each KV head."""

    first: BytePtr  # the layer's first page in block 0
    block_bytes: Int
    sliding_window: Int  # 0 for none
    bidirectional: Int  # this field and the next are explained in `models.config.Attention`
    window_spares_spans: Int

    def page(self, block: Value, head: Value, format: PageFormat) -> Pointer:
        return self.first + (block * self.block_bytes + head * format.nbytes)

    def choose(self, full: Pointer, sliding: Pointer) -> Pointer:
        """Return the block table `sliding` if this layer has a sliding window, and otherwise `full`."""
        return (self.sliding_window > 0).select(sliding.address, full.address).pointer(I64)


class AttentionArgs(Struct):
    queries: F32Ptr
    pages: Pages
    gathered: Int  # whether the buffers hold only the rows that need logits
    partials: F32Ptr  # [split, row, head, partial_size], if the batch is split
    sinks: F32Ptr  # one for each head, or None
    target: F32Ptr


class _Queries:
    """The queries of one segment that share a key and value head, numbered by row and then by head."""

    def __init__(self, layout: HeadLayout, args: AttentionArgs, batch: ForwardBatch, number: Value) -> None:
        self._layout, self._args, self._batch = layout, args, batch
        self.segment: Segment = batch.segments[number % batch.num_segments]
        self.kv_head = number // batch.num_segments
        rows = (args.gathered > 0).select(self.segment.logit_rows, self.segment.rows)
        self._row = (args.gathered > 0).select(self.segment.logit_row, self.segment.row)
        stop = self.segment.position + self.segment.rows
        self.count, self._position, self._window = rows * layout.group, stop - rows, args.pages.sliding_window
        self._image_start = (args.pages.window_spares_spans > 0).select(self.segment.image_start, stop)
        self._image_stop = (args.pages.bidirectional > 0).select(self.segment.image_stop, 0)
        self.end = stop.at_least(self._image_stop)
        self.first_span = self.seen_from(stop.like(0)) // SPAN
        self.spans = (rows > 0).select(self.end.ceil_div(SPAN) - self.first_span, 0)

    def seen_from(self, query: Value) -> Value:
        """Return the first position that `query` attends to."""
        in_window = (self._position + query // self._layout.group - self._window + 1).at_least(0)
        return (self._window > 0).select(in_window.at_most(self._image_start), 0)

    def seen_to(self, query: Value) -> Value:
        """Return the position after the last one that `query` attends to."""
        return (self._position + query // self._layout.group + 1).at_least(self._image_stop)

    def source(self, query: Value) -> Pointer:
        return self._layout.query(self._args.queries, *self._row_and_head(query))

    def partial(self, query: Value, split: Value) -> Pointer:
        layout, (row, head) = self._layout, self._row_and_head(query)
        return self._args.partials + ((split * self._batch.rows + row) * layout.num_heads + head) * layout.partial_size

    def finish(self, code: Code, query: Value, partial: Pointer) -> None:
        size, target = self._layout.head_dim, self._layout.head(self._args.target, *self._row_and_head(query))
        with code.when(self._args.sinks.is_set()):
            sink, head_peak = self._args.sinks[self._row_and_head(query)[1]], partial[size]
            partial[size + 1] = partial[size + 1] + code.exp((sink - head_peak).at_most(80.0).at_least(_NEGLIGIBLE))
        mass, gate = partial[size + 1], self.source(query) + size
        for offset, width in code.vectors(size, code.target.lanes):
            result = (partial + offset).load(width) / mass
            target[offset] = result * sigmoid(code, (gate + offset).load(width)) if self._layout.gated else result

    def _row_and_head(self, query: Value) -> tuple[Value, Value]:
        group = self._layout.group
        return self._row + query // group, self.kv_head * group + query % group


@dataclass(frozen=True)
class PagedAttention(Kernel):
    """Attention of each row's queries to the cached keys and values.

    One task takes a segment's queries for one KV head, over all spans or, if `num_splits` is above 1, over one span.
    """

    layout: HeadLayout
    scale: float
    soft_cap: float | None = None

    Args = AttentionArgs

    def num_tasks(self, code: Code, args: AttentionArgs, batch: ForwardBatch, rows: Value) -> Value:
        return batch.num_segments * self.layout.num_kv_heads * batch.num_splits

    def run(self, code: Code, *, args: AttentionArgs, batch: ForwardBatch, rows: Int, task: Int) -> None:
        layout, size, lanes = self.layout, self.layout.head_dim, code.target.lanes
        queries, split = _Queries(layout, args, batch, task // batch.num_splits), task % batch.num_splits
        whole, most = batch.num_splits.equals(1), layout.segment_rows * layout.group
        scaled, totals = code.stack(most * layout.format.query_words), code.stack(most * layout.partial_size)
        sums = _SoftmaxState(code, size, most)

        def total(query: Value) -> Pointer:
            own = totals + query * layout.partial_size
            return whole.select(own.address, queries.partial(query, split).address).pointer()

        with code.when(split < queries.spans):
            for query in code.range(0, queries.count):
                _clear(code, size, total(query))
                own = scaled + query * layout.format.query_words
                layout.format.prepare_query(code, queries.source(query), self.scale, own)
            for span in code.range(split, whole.select(queries.spans, split + 1)):
                for query in code.range(0, queries.count):
                    sums.clear(query)
                start = (queries.first_span + span) * SPAN
                for chunk in code.range(start, queries.end.at_most(start + SPAN), CHUNK):
                    self._chunk(code, args.pages, queries, scaled, chunk, sums)
                for query in code.range(0, queries.count):
                    mass = (sums.masses + query * lanes).load(lanes).sum()
                    _merge(code, size, total(query), sums.mixed + query * size, sums.peaks[query], mass)
            with code.when(whole):
                for query in code.range(0, queries.count):
                    queries.finish(code, query, total(query))

    def _chunk(
        self, code: Code, cache: Pages, queries: _Queries, scaled: Pointer, start: Value, sums: "_SoftmaxState"
    ) -> None:
        size, format, count = self.layout.head_dim, self.layout.format, queries.count
        scores, seen = code.stack(TILE * CHUNK), code.stack(2 * TILE, I64)
        # The addresses of this chunk's pages, then of the next chunk's to prefetch.
        pages = code.stack(2 * CHUNK_BLOCKS, I64)
        table = cache.choose(queries.segment.block_table, queries.segment.window_table)
        for index in code.range(0, 2 * CHUNK_BLOCKS):
            block = table[(start // BLOCK_SIZE + index).at_most((queries.end - 1) // BLOCK_SIZE)]
            pages[index] = cache.page(block, queries.kv_head, format).address
        tiles = count.ceil_div(TILE)
        for tile in code.range(0, tiles):
            first, stop = count * tile // tiles, count * (tile + 1) // tiles
            # Blocks behind the tile's window and slots past its last position may hold another request's values, even
            # NaN: they are left out.
            begin = (queries.seen_from(first) - start).at_least(0) // BLOCK_SIZE * BLOCK_SIZE
            end = (queries.seen_to(stop - 1) - start).at_least(0).at_most(CHUNK)
            own, mixed = scaled + first * format.query_words, sums.mixed + first * size
            for height in code.switch(stop - first, range(1, TILE + 1)):
                code.call(format.score, height, pages=pages, begin=begin, end=end, queries=own, scores=scores)
            for query in code.range(first, stop):
                seen[query - first] = queries.seen_from(query) - start
                seen[query - first + TILE] = queries.seen_to(query) - start
            code.call(
                _softmax,
                format,
                self.soft_cap,
                count=stop - first,
                scores=scores,
                begin=begin,
                end=end,
                seen=seen,
                peaks=sums.peaks + first,
                masses=sums.masses + first * code.target.lanes,
                mixed=mixed,
                ahead=pages + CHUNK_BLOCKS,
            )
            for height in code.switch(stop - first, range(1, TILE + 1)):
                code.call(format.mix, height, pages=pages, begin=begin, end=end, weights=scores, mixed=mixed)


@dataclass(frozen=True)
class MergeAttention(Kernel):
    """The merge of `PagedAttention`'s results for each span. It has no tasks unless `num_splits` is above 1."""

    layout: HeadLayout

    Args = AttentionArgs

    def num_tasks(self, code: Code, args: AttentionArgs, batch: ForwardBatch, rows: Value) -> Value:
        return (batch.num_splits > 1).select(batch.num_segments * self.layout.num_kv_heads, 0)

    def run(self, code: Code, *, args: AttentionArgs, batch: ForwardBatch, rows: Int, task: Int) -> None:
        queries, size = _Queries(self.layout, args, batch, task), self.layout.head_dim
        total = code.stack(self.layout.partial_size)
        for query in code.range(0, queries.count):
            _clear(code, size, total)
            for split in code.range(0, queries.spans):
                partial = queries.partial(query, split)
                _merge(code, size, total, partial, partial[size], partial[size + 1])
            queries.finish(code, query, total)


class _SoftmaxState:
    """The online softmax's state in one span: each query's best score, total weight and weighted sum of values."""

    def __init__(self, code: Code, size: int, queries: int) -> None:
        self._code, self._size, self._lanes = code, size, code.target.lanes
        self.peaks, self.masses, self.mixed = (code.stack(queries * each) for each in (1, self._lanes, size))

    def clear(self, query: Value) -> None:
        code = self._code
        self.peaks[query] = code.floats(_UNSEEN, 1)
        self.masses[query * self._lanes] = code.floats(0, self._lanes)
        for offset, width in code.vectors(self._size, self._lanes):
            self.mixed[query * self._size + offset] = code.floats(0, width)


def _softmax(
    code: Code,
    format: PageFormat,
    cap: float | None,
    *,
    count: Int,
    scores: F32Ptr,
    begin: Int,
    end: Int,
    seen: I64Ptr,
    peaks: F32Ptr,
    masses: F32Ptr,
    mixed: F32Ptr,
    ahead: I64Ptr,
) -> None:
    """Turn scores[count, begin:end] into weights relative to each query's best so far, and rescale its sums to match.

    `seen` has the first slot that each query sees, and from `TILE` on the slot after its last. The passes are apart so
    that the processor can overlap the queries. The pages in `ahead` are prefetched, to keep the memory busy.
    """
    size, lanes, gaps = format.head_dim, code.target.lanes, code.stack(TILE)
    for query in code.range(0, count):
        own, best = scores + query * CHUNK, Variable(peaks[query].splat(lanes))
        if cap:
            for offset in code.range(begin, end, lanes):
                own[offset] = soft_cap(code, (own + offset).load(lanes), cap)
        with code.when((seen[query] > begin) | (seen[query + TILE] < CHUNK)):
            for offset in code.range(begin, end, lanes):
                slots = code.lane_numbers(lanes) + offset.to(I32)
                is_seen = (slots >= seen[query].to(I32)) & (slots < seen[query + TILE].to(I32))
                own[offset] = is_seen.select((own + offset).load(lanes), -math.inf)
        for offset in code.range(begin, end, lanes):
            best.set(best.get().at_least((own + offset).load(lanes)))
        top = best.get().reduce(Value.at_least)
        gaps[query], peaks[query] = peaks[query] - top, top
    for query in code.range(0, count):
        own, top, rescale = scores + query * CHUNK, peaks[query], _weight(code, gaps[query])
        for offset, width in code.vectors(size, lanes):
            mixed[query * size + offset] = (mixed + (query * size + offset)).load(width) * rescale
        total = Variable(code.floats(0, lanes))
        for offset in code.range(begin, end, lanes):
            page = ahead[offset // BLOCK_SIZE].pointer(I8) + query * (_AHEAD_LINES * 64)
            for line in range(_AHEAD_LINES):
                code.prefetch(page + line * 64)
            own[offset] = weights = _weight(code, (own + offset).load(lanes) - top, format.dtype == "int8")
            total.set(total.get() + weights)
        masses[query * lanes] = code.multiply_add((masses + query * lanes).load(lanes), rescale, total.get())


def _weight(code: Code, gap: Value, rough: bool = False) -> Value:
    """Return exp(gap), the weight of a score that is `gap` from the best, or 0 if that is negligible.

    A `rough` one is enough where it will be rounded to 7 bits.
    """
    bounded = gap.at_least(_NEGLIGIBLE)
    return (gap < _NEGLIGIBLE).select(gap.like(0.0), code.rough_exp(bounded) if rough else code.exp(bounded))


def _clear(code: Code, size: int, partial: Pointer) -> None:
    for offset, width in code.vectors(size, code.target.lanes):
        partial[offset] = code.floats(0, width)
    partial[size], partial[size + 1] = code.floats(_UNSEEN, 1), code.floats(0, 1)


def _merge(code: Code, size: int, partial: Pointer, mixed: Pointer, peak: Value, mass: Value) -> None:
    """Merge the next span's sums into `partial`. If either side is empty, the result is exactly the other side."""
    top = partial[size].at_least(peak)
    old, new = _weight(code, partial[size] - top), _weight(code, peak - top)
    for offset, width in code.vectors(size, code.target.lanes):
        partial[offset] = code.multiply_add((mixed + offset).load(width), new, (partial + offset).load(width) * old)
    partial[size], partial[size + 1] = top, code.multiply_add(mass, new, partial[size + 1] * old)
