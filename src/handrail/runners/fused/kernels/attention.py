"""Attention over the paged cache, with an online softmax. One task is a span of rows and one key-value head.

Keys are taken in chunks that start at multiples of CHUNK, and a position that a query may not see adds exactly
nothing. So a query's result does not depend on which other queries share its span.
"""

from collections.abc import Sequence

from handrail.core.runner import BLOCK_SIZE
from handrail.runners.fused.cache import CacheLayout
from handrail.runners.fused.jit import F32, I32, I64, Code, Function, Module, Pointer, Target, Value, Variable
from handrail.runners.fused.kernels.arithmetic import across, exp
from handrail.runners.fused.kernels.records import Fields, Op, Span, Step
from handrail.runners.fused.shape import Shape

CHUNK = 128
_CHUNK_BLOCKS = CHUNK // BLOCK_SIZE
_TILE = 6  # queries whose sums are in registers together
_SPAN_QUERIES = 48
_UNSEEN = -1e30
_NEGLIGIBLE = -60.0  # a score this far below the best has weight 0, which keeps slow subnormal numbers out


def span_rows(shape: Shape) -> int:
    return max(1, _SPAN_QUERIES // shape.group)


def define_attention(module: Module, shape: Shape) -> Function:
    scorers = [module.define(_score, shape, count) for count in range(1, _TILE + 1)]
    mixers = [module.define(_mix, shape, count) for count in range(1, _TILE + 1)]
    return module.define(_attend, shape, scorers, mixers)


def _tile_width(target: Target) -> int:
    """Floats of sums for each query of a tile."""
    return max(BLOCK_SIZE, target.registers * 3 // 4 // _TILE * target.lanes)


def _attend(
    code: Code,
    shape: Shape,
    scorers: Sequence[Function],
    mixers: Sequence[Function],
    record: Value,
    step_record: Value,
    task: Value,
) -> None:
    op, step, layout = Fields(Op, record), Fields(Step, step_record), CacheLayout(shape)
    span, head = Fields(Span, step.spans, task % step.span_count), task // step.span_count
    size, lanes, most = shape.head_size, code.target.lanes, span_rows(shape) * shape.group
    count = span.rows * shape.group
    queries, mixed = code.stack(most * size), code.stack(most * size)
    peaks, masses, scores = code.stack(most), code.stack(most * lanes), code.stack(_TILE * CHUNK)
    pages = code.stack(2 * _CHUNK_BLOCKS, I64)  # this chunk's, then the next one's to prefetch

    def place(buffer: Value, query: Value) -> Pointer:
        row, member = span.row + query // shape.group, query % shape.group
        return buffer.pointer() + (row * shape.row_stride + (head * shape.group + member) * size)

    def first_seen(position: Value) -> Value:
        return (op.window > 0).select((position - op.window + 1).at_least(0), 0)

    for query in code.range(0, count):
        peaks[query] = code.floats(_UNSEEN, 1)
        masses[query * lanes] = code.floats(0, lanes)
        for offset, width in code.spans(size, lanes):
            queries[query * size + offset] = (place(op.source, query) + offset).load(width) * size**-0.5
            mixed[query * size + offset] = code.floats(0, width)

    end, tiles = span.position + span.rows, count.ceil_div(_TILE)
    for start in code.range(first_seen(span.position) // CHUNK * CHUNK, end, CHUNK):
        for index in code.range(0, 2 * _CHUNK_BLOCKS):
            block = span.blocks.pointer(I64)[(start // BLOCK_SIZE + index).at_most((end - 1) // BLOCK_SIZE)]
            pages[index] = (op.cache.pointer() + (block * layout.block_stride + head * layout.page)).address
        for tile in code.range(0, tiles):
            first, stop = count * tile // tiles, count * (tile + 1) // tiles
            # Slots past the tile's last position may hold another request's values, even NaN: they are never mixed in.
            length = (span.position + (stop - 1) // shape.group + 1 - start).at_most(CHUNK)
            code.call_one(stop - first - 1, scorers, pages, length, queries + first * size, scores)
            for query in code.range(first, stop):
                position = span.position + query // shape.group
                seen = (first_seen(position) - start, position - start)
                state = (peaks + query, masses + query * lanes, mixed + query * size)
                _soften(code, size, scores + (query - first) * CHUNK, length, seen, *state)
            code.call_one(stop - first - 1, mixers, pages, length, scores, mixed + first * size)

    for query in code.range(0, count):
        mass = across((masses + query * lanes).load(lanes), Value.__add__)
        for offset, width in code.spans(size, lanes):
            place(op.target, query)[offset] = (mixed + (query * size + offset)).load(width) / mass


def _soften(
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
    top = across(best.get(), Value.at_least)

    def weight(score: Value) -> Value:
        gap = score - top
        return (gap < _NEGLIGIBLE).select(gap.like(0.0), exp(code, gap.at_least(_NEGLIGIBLE)))

    with code.when(top > peak[0]):
        shrink = weight(peak[0])
        peak[0] = top
        mass[0] = mass.load(lanes) * shrink
        for offset, width in code.spans(size, lanes):
            mixed[offset] = (mixed + offset).load(width) * shrink
    total = Variable(mass.load(lanes))
    for offset in code.range(0, length, lanes):
        scores[offset] = weights = weight((scores + offset).load(lanes))
        total.set(total.get() + weights)
    mass[0] = total.get()


def _score(code: Code, shape: Shape, count: int, pages: Value, length: Value, queries: Value, scores: Value) -> None:
    """scores[count, length] = queries[count, :] @ keys, while the same pages' values are fetched."""
    together, values = _tile_width(code.target) // BLOCK_SIZE, CacheLayout(shape).values
    for first in code.range(0, length.at_least(0).ceil_div(BLOCK_SIZE), together):
        keys = [pages.pointer(I64)[first + index].pointer(F32) for index in range(together)]
        totals = [[Variable(code.floats(0, BLOCK_SIZE)) for _ in keys] for _ in range(count)]
        for dimension in code.range(0, shape.head_size):
            lines = [page + dimension * BLOCK_SIZE for page in keys]
            for line in lines:
                code.prefetch((line + values).address)
            _outer(
                code,
                totals,
                queries.pointer() + dimension,
                shape.head_size,
                [line.load(BLOCK_SIZE) for line in lines],
            )
        for query, row in enumerate(totals):
            for index, total in enumerate(row):
                scores.pointer()[(first + index) * BLOCK_SIZE + query * CHUNK] = total.get()


def _mix(code: Code, shape: Shape, count: int, pages: Value, length: Value, weights: Value, mixed: Value) -> None:
    """mixed[count, :] += weights[count, length] @ values, while the next chunk's keys are fetched."""
    size, values = shape.head_size, CacheLayout(shape).values
    for offset, width in code.spans(size, _tile_width(code.target)):
        places = [mixed.pointer() + (offset + query * size) for query in range(count)]
        totals = [[Variable(place.load(width))] for place in places]
        for first in code.range(0, length, BLOCK_SIZE):
            entry = pages.pointer(I64) + first // BLOCK_SIZE
            page, ahead = entry[0].pointer() + (offset + values), entry[_CHUNK_BLOCKS].pointer() + offset
            for slot in code.range(0, (length - first).at_most(BLOCK_SIZE)):
                for line in range(0, width, 16):
                    code.prefetch((ahead + (slot * size + line)).address)
                _outer(code, totals, weights.pointer() + (first + slot), CHUNK, [(page + slot * size).load(width)])
        for place, [total] in zip(places, totals, strict=True):
            place[0] = total.get()


def _outer(code: Code, totals: list[list[Variable]], factors: Pointer, stride: int, vectors: list[Value]) -> None:
    for query, row in enumerate(totals):
        factor = factors[query * stride]
        for vector, total in zip(vectors, row, strict=True):
            total.set(code.multiply_add(vector, factor, total.get()))
