"""The formats of the KV cache: how a token is written to a page, and how attention's two products read pages.

A page holds one KV head's keys and then its values, for the slots of one block. The products work on a chunk of pages
and a tile of queries. Each prefetches what is read next: the first the same pages' values, and the second the next
chunk's keys.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from handrail.core.runner import BLOCK_SIZE
from handrail.planning.cache_layout import KvDtype, padded_head_dim, page_bytes
from handrail.runners.fused.formats import INT8
from handrail.runners.fused.kernels.integer import ByteGrid, dot_for, hadamard, magnitudes
from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, I64Ptr, Int
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import F16, F32, I8, I32, Pointer, Value
from handrail.runners.fused.machine import Target

CHUNK = 128
CHUNK_BLOCKS = CHUNK // BLOCK_SIZE
TILE = 6  # queries whose sums are in registers together
_LINE = 64
_WIDEST_ROTATION = 128


@dataclass(frozen=True)
class PageFormat(ABC):
    dtype: KvDtype
    head_dim: int

    @property
    def nbytes(self) -> int:
        return page_bytes(self.dtype, self.head_dim)

    @property
    @abstractmethod
    def query_words(self) -> int:
        """Return how many 32-bit words `prepare_query` writes."""

    def values(self, page: Pointer) -> Pointer:
        return page + self.nbytes // 2

    @abstractmethod
    def write_key(self, code: Code, page: Pointer, slot: Value, key: Pointer) -> None: ...

    @abstractmethod
    def write_value(self, code: Code, page: Pointer, slot: Value, value: Pointer) -> None: ...

    @abstractmethod
    def prepare_query(self, code: Code, query: Pointer, scale: float, target: Pointer) -> None:
        """Write `query * scale` to `target`, in the form that `score` takes."""

    @abstractmethod
    def score(
        self, code: Code, count: int, *, pages: I64Ptr, begin: Int, end: Int, queries: F32Ptr, scores: F32Ptr
    ) -> None:
        """Compute scores[count, begin:end] = queries[count] @ keys."""

    @abstractmethod
    def mix(
        self, code: Code, count: int, *, pages: I64Ptr, begin: Int, end: Int, weights: F32Ptr, mixed: F32Ptr
    ) -> None:
        """Compute mixed[count, head_dim] += weights[count, begin:end] @ values. It may overwrite `weights`."""


def page_format(dtype: KvDtype, head_dim: int) -> PageFormat:
    return (_IntegerPages if dtype == "int8" else _FloatPages)(dtype, head_dim)


def _tile_width(target: Target) -> int:
    """Return how many sums each query of a tile keeps in registers."""
    return max(BLOCK_SIZE, target.registers * 3 // 4 // TILE * target.lanes)


@dataclass(frozen=True)
class _FloatPages(PageFormat):
    """Pages of keys[dimension, slot] and values[slot, dimension], in float32 or float16. Products are in float32."""

    @property
    def query_words(self) -> int:
        return self.head_dim

    @property
    def _element(self) -> object:
        return F16 if self.dtype == "float16" else F32

    def write_key(self, code: Code, page: Pointer, slot: Value, key: Pointer) -> None:
        keys = page.cast(self._element) + slot
        for dimension in code.range(0, self.head_dim):
            keys[dimension * BLOCK_SIZE] = key[dimension].to(self._element)

    def write_value(self, code: Code, page: Pointer, slot: Value, value: Pointer) -> None:
        own = self.values(page).cast(self._element) + slot * self.head_dim
        for offset, width in code.vectors(self.head_dim, code.target.lanes):
            own[offset] = (value + offset).load(width).to(self._element)

    def prepare_query(self, code: Code, query: Pointer, scale: float, target: Pointer) -> None:
        for offset, width in code.vectors(self.head_dim, code.target.lanes):
            target[offset] = (query + offset).load(width) * scale

    def score(
        self, code: Code, count: int, *, pages: I64Ptr, begin: Int, end: Int, queries: F32Ptr, scores: F32Ptr
    ) -> None:
        size, together = self.head_dim, _tile_width(code.target) // BLOCK_SIZE
        for first in code.range(begin // BLOCK_SIZE // together * together, end.ceil_div(BLOCK_SIZE), together):
            keys = [pages[first + index].pointer(self._element) for index in range(together)]
            totals = [[Variable(code.floats(0, BLOCK_SIZE)) for _ in keys] for _ in range(count)]
            for dimension in code.range(0, size):
                lines = [page + dimension * BLOCK_SIZE for page in keys]
                for line in lines:
                    code.prefetch(line + BLOCK_SIZE * size)
                _outer(code, totals, queries + dimension, size, [line.load(BLOCK_SIZE).to(F32) for line in lines])
            for query, row in enumerate(totals):
                for index, total in enumerate(row):
                    scores[(first + index) * BLOCK_SIZE + query * CHUNK] = total.get()

    def mix(
        self, code: Code, count: int, *, pages: I64Ptr, begin: Int, end: Int, weights: F32Ptr, mixed: F32Ptr
    ) -> None:
        size, line_values = self.head_dim, _LINE // (2 if self._element == F16 else 4)
        for offset, width in code.vectors(size, _tile_width(code.target)):
            places = [mixed + (offset + query * size) for query in range(count)]
            totals = [[Variable(place.load(width))] for place in places]
            for first in code.range(begin, end, BLOCK_SIZE):
                entry = pages + first // BLOCK_SIZE
                page, ahead = (entry[at].pointer(self._element) + offset for at in (0, CHUNK_BLOCKS))
                for slot in code.range(0, (end - first).at_most(BLOCK_SIZE)):
                    for line in range(0, width, line_values):
                        code.prefetch(ahead + (slot * size + line))
                    value = (page + (slot + BLOCK_SIZE) * size).load(width).to(F32)
                    _outer(code, totals, weights + (first + slot), CHUNK, [value])
            for place, [total] in zip(places, totals, strict=True):
                place[0] = total.get()


def _outer(code: Code, totals: list[list[Variable]], factors: Pointer, stride: int, vectors: list[Value]) -> None:
    for query, row in enumerate(totals):
        factor = factors[query * stride]
        for vector, total in zip(vectors, row, strict=True):
            total.set(code.multiply_add(vector, factor, total.get()))


@dataclass(frozen=True)
class _IntegerPages(PageFormat):
    """Pages of 8-bit integers, which are multiplied as integers. Each key and each value has a float32 scale.

    The keys are scales[slot] and then levels[dimension / 4, slot, 4], and the values scales[slot] and then
    levels[slot / 4, dimension, 4], so that a lane of a `Dot` finds its four terms side by side.

    A few dimensions of a key are far larger than the rest, so keys and queries first pass a Hadamard transform, which
    keeps their products. A query's weights in one chunk share a scale, and are rounded to 7 bits.
    """

    @property
    def query_words(self) -> int:
        return self._size // 4 + 2  # as `_round_head` writes them

    @property
    def _size(self) -> int:
        return padded_head_dim(self.dtype, self.head_dim)

    def write_key(self, code: Code, page: Pointer, slot: Value, key: Pointer) -> None:
        words = self._rounded(code, key, _rotation(self._size), code.stack(self.query_words))
        page.cast(I32)[slot] = words[self._size // 4]
        for word in code.range(0, self._size // 4):
            page.cast(I32)[(word + 1) * BLOCK_SIZE + slot] = words[word]

    def write_value(self, code: Code, page: Pointer, slot: Value, value: Pointer) -> None:
        words = self._rounded(code, value, 1, code.stack(self.query_words))
        self.values(page).cast(I32)[slot] = words[self._size // 4]
        # Byte by byte, as other threads may be writing the neighbouring slots.
        levels = self.values(page) + (slot // 4 * (4 * self._size) + slot % 4 + _LINE)
        for first in code.range(0, self._size, 8):
            for dimension in range(8):
                levels[(first + dimension) * 4] = words.cast(I8)[first + dimension]

    def prepare_query(self, code: Code, query: Pointer, scale: float, target: Pointer) -> None:
        rotation, last = _rotation(self._size), self._size // 4
        words = self._rounded(code, query, rotation, target)
        target[last] = target[last] * (scale / rotation)
        words[last + 1] = words[last + 1] * -dot_for(code.target)(code, INT8).zero

    def score(
        self, code: Code, count: int, *, pages: I64Ptr, begin: Int, end: Int, queries: F32Ptr, scores: F32Ptr
    ) -> None:
        dot, last = dot_for(code.target)(code, INT8), self._size // 4
        together, rows = _tile_width(code.target) // BLOCK_SIZE, [queries + n * self.query_words for n in range(count)]
        for first in code.range(begin // BLOCK_SIZE // together * together, end.ceil_div(BLOCK_SIZE), together):
            keys = [pages[first + index].pointer(I32) for index in range(together)]
            totals = [[Variable(row.cast(I32)[last + 1].splat(BLOCK_SIZE)) for _ in keys] for row in rows]
            for page in keys:
                code.prefetch(self.values(page.cast(I8)))
            for word in code.range(0, last):
                lines = [page + (word + 1) * BLOCK_SIZE for page in keys]
                for line in lines:
                    code.prefetch(self.values(line.cast(I8)))
                levels = [dot.weights(line.load(BLOCK_SIZE)) for line in lines]
                for row, sums in zip(rows, totals, strict=True):
                    inputs = row.cast(I32)[word].splat(BLOCK_SIZE)
                    for own, total in zip(levels, sums, strict=True):
                        total.set(dot.add(total.get(), own, inputs))
            for index, page in enumerate(keys):
                scales = page.cast(F32).load(BLOCK_SIZE)
                for query, (row, sums) in enumerate(zip(rows, totals, strict=True)):
                    scores[(first + index) * BLOCK_SIZE + query * CHUNK] = (
                        sums[index].get().to(F32) * scales * row[last]
                    )

    def mix(
        self, code: Code, count: int, *, pages: I64Ptr, begin: Int, end: Int, weights: F32Ptr, mixed: F32Ptr
    ) -> None:
        dot, size = dot_for(code.target)(code, INT8), self._size
        levels, scales = code.stack(count * CHUNK // 4, I32), code.stack(count)
        code.call(
            _round_weights,
            self.nbytes // 2,
            count=code.integer(count),
            pages=pages,
            begin=begin,
            end=end,
            weights=weights,
            levels=levels.cast(I8),
            scales=scales,
        )
        for offset, width in code.vectors(self.head_dim, _tile_width(code.target)):
            padded = max(BLOCK_SIZE, 1 << (width - 1).bit_length())  # a `Dot` takes a power of two of registers
            totals = [Variable(code.floats(0, padded).bitcast(I32)) for _ in range(count)]
            for quad in code.range(begin // 4, end.ceil_div(4)):
                entry, start = pages + quad // 4, quad % 4 * size + offset + BLOCK_SIZE
                ahead = entry[CHUNK_BLOCKS].pointer(I32)
                code.prefetch(ahead)
                for line in range(0, width, BLOCK_SIZE):
                    code.prefetch(ahead + (start + line))
                stored = (self.values(entry[0].pointer(I8)).cast(I32) + start).load(width)
                stored = stored.shuffle([min(lane, width - 1) for lane in range(padded)])
                for query, total in enumerate(totals):
                    total.set(dot.add_positive(total.get(), stored, levels[quad + query * CHUNK // 4].splat(padded)))
            for query, total in enumerate(totals):
                place = mixed + (offset + query * self.head_dim)
                place[0] = code.multiply_add(
                    total.get().shuffle(range(width)).to(F32), scales[query], place.load(width)
                )

    def _rounded(self, code: Code, head: Pointer, rotation: int, target: Pointer) -> Pointer:
        code.call(_round_head, self.head_dim, self._size, rotation, head=head, target=target)
        return target.cast(I32)


def _rotation(size: int) -> int:
    """Return how many neighbouring dimensions one Hadamard transform mixes."""
    return math.gcd(size, _WIDEST_ROTATION)


def _round_head(code: Code, head_dim: int, size: int, rotation: int, *, head: F32Ptr, target: F32Ptr) -> None:
    """Pad a head to `size` numbers, transform it and round it. Write its levels, its scale and the levels' sum."""
    width, values = _rotation(size), code.stack(size)
    largest, total = (Variable(code.floats(0, width).bitcast(I32)) for _ in range(2))
    for offset in code.range(0, size, width):
        part = (code.lane_numbers(width) < (offset * -1 + head_dim).to(I32)).select((head + offset).load(width), 0.0)
        values[offset] = part = hadamard(code, part) if rotation > 1 else part
        largest.set(largest.get().at_least(magnitudes(part)))
    grid = ByteGrid(largest.get().reduce(Value.at_least))
    target[size // 4] = grid.scale
    for offset in code.range(0, size, width):
        levels = grid.levels((values + offset).load(width))
        target.cast(I8)[offset] = levels.to(I8)
        total.set(total.get() + levels)
    target.cast(I32)[size // 4 + 1] = total.get().sum()


def _round_weights(
    code: Code,
    values_offset: int,
    *,
    count: Int,
    pages: I64Ptr,
    begin: Int,
    end: Int,
    weights: F32Ptr,
    levels: BytePtr,
    scales: F32Ptr,
) -> None:
    """Multiply each query's weights by their values' scales, and round the products on one scale for each query."""
    lanes = code.target.lanes
    for query in code.range(0, count):
        own, largest = weights + query * CHUNK, Variable(code.lane_numbers(lanes).like(0))
        for slot in code.range(begin, end, lanes):
            value_scales = (pages[slot // BLOCK_SIZE].pointer(I8) + values_offset).cast(F32) + slot % BLOCK_SIZE
            weight = (own + slot).load(lanes)
            # A slot that the query may not see has a weight of 0, and may have any scale, even NaN.
            own[slot] = product = weight.equals(0.0).select(weight, weight * value_scales.load(lanes))
            largest.set(largest.get().at_least(magnitudes(product)))
        scales[query] = largest.get().reduce(Value.at_least).bitcast(F32)
    for query in code.range(0, count):  # in a second loop, so that one query's reduction need not wait for another's
        grid = ByteGrid(scales[query].bitcast(I32))
        scales[query] = grid.scale
        for slot in code.range(query * CHUNK + begin, query * CHUNK + end, lanes):
            levels[slot] = grid.levels((weights + slot).load(lanes)).to(I8)
