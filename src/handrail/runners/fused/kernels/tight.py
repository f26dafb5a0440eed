"""The TIGHT format: bfloat16 weights in 12 bits, losslessly. Decoding is bound by memory, so fewer bytes are faster.

Of an exponent's 8 bits, a trained layer needs 4: nearly all weights of one output lie within 2^16 of its largest. So
each output has a power-of-two scale, and its weights are stored as numbers in [2^-15, 2), whose exponents all start
with the same 4 bits. Three words hold three pairs of weights in place, and a fourth pair in those spare bits.

The few smaller weights, zeros included, are stored as FLOOR and listed as exceptions with their true value.
"""

from collections.abc import Iterator

import numpy as np

from handrail.runners.fused.formats import BFLOAT16, HALVES, TIGHT
from handrail.runners.fused.language.arguments import BytePtr, I32Ptr, Int
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import F32, I32, I64, Pointer, Value

FLOOR = 2.0**-15
EXCEPTION = np.dtype([("input", np.int32), ("column", np.int32), ("weight", np.float32)])  # `weight` is unscaled

_SPARE = 0x78007800  # the upper half of each exponent in a pair
_KEPT = ~_SPARE
_BIAS = 0x38003800  # what the spare bits stand for
_ROTATIONS = (4, 8, 12)  # rotated right by these, the three words' spare bits cover the kept bits of the fourth


def _rotated(bits: int, turn: int) -> int:
    turned = (bits >> turn | bits << (32 - turn)) & 0xFFFFFFFF
    return turned - (turned >> 31 << 32)


def _rotate_right(word: Value, turn: int) -> Value:
    return (word >> turn) | (word << (32 - turn))


def read_pairs(cells: Pointer, row: int, lanes: int) -> Iterator[Value]:
    """Yield a cell's four pairs of weights, whose spare bits are undefined. Its stored words are `row` words apart."""
    fourth = None
    for index, turn in enumerate(_ROTATIONS):
        word = (cells + index * row).load(lanes)
        yield word
        turned = _rotate_right(word, turn)
        fourth = turned if fourth is None else fourth ^ ((fourth ^ turned) & _rotated(_SPARE, turn))
    assert fourth is not None
    yield fourth


def unpack(code: Code, width: int, *, cells: BytePtr, half_bytes: Int, slices: Int, target: I32Ptr) -> None:
    """Unpack both halves of a TIGHT panel into `target` as BFLOAT16, one after the other. Scales are not applied."""
    lanes = code.target.lanes
    for half in code.range(0, HALVES):
        for index in code.range(0, slices):
            packed = (cells + half * half_bytes + index * (width * TIGHT.cell_bytes)).cast(I32)
            pairs = target + (half * slices + index) * (TIGHT.cell_weights // BFLOAT16.cell_weights * width)
            for offset in range(0, width, lanes):
                for row, word in enumerate(read_pairs(packed + offset, width, lanes)):
                    pairs[row * width + offset] = word & _KEPT | _BIAS


def widen(upper: Value) -> Value:
    """Return the weight in a word's upper half as a float32, before its output's scale is applied."""
    return (upper & (_KEPT & -65536) | (_BIAS & -65536)).bitcast(F32)


def top_exponents(code: Code, pairs: Pointer, count: Value, width: int) -> tuple[Value, Value]:
    """Return the exponent of each output's largest weight in a bfloat16 panel, and whether TIGHT cannot hold it."""
    largest = Variable(code.floats(0, width).bitcast(I32))
    for index in code.range(0, count):
        word = (pairs + index * width).load(width)
        largest.set(largest.get().at_least(word & 0x7FFF).at_least((word >> 16) & 0x7FFF))
    top = largest.get() >> 7
    return top, (largest.get() > 0) & ((top < 16) | (top > 254))


def write_cell(
    code: Code, pairs: Pointer, top: Value, first_input: Value, target: Pointer, log: "ExceptionLog"
) -> None:
    """Pack four rows of bfloat16 pairs into three rows of TIGHT words, and log the weights that are too small."""
    width = top.width or 0
    words = []
    for index in range(4):
        pair, word = (pairs + index * width).load(width), top.like(0)
        for half, bits in enumerate((pair & 0xFFFF, pair >> 16)):
            exponent = ((bits >> 7) & 0xFF) - top + 15
            log.note(exponent < 0, bits << 16, first_input + (2 * index + half))
            word |= (exponent >= 0).select((bits & 0x807F) | (exponent << 7), 0) << (16 * half)
        words.append(word)
    for index, turn in enumerate(_ROTATIONS):
        target[index * width] = words[index] | (_rotate_right(words[3], 32 - turn) & _SPARE)


class ExceptionLog:
    """The list of one panel's exceptions. `count` keeps rising past `capacity`, so that the caller sees an overflow."""

    def __init__(self, code: Code, width: int, entries: Pointer, capacity: Value, inputs: Value) -> None:
        self._code, self._entries, self._capacity, self._inputs = code, entries, capacity, inputs
        self._small, self._weights = code.stack(width, I32), code.stack(width, I32)
        self.count = Variable(code.integer(0))

    def note(self, small: Value, weights: Value, input: Value) -> None:
        code = self._code
        with code.when(small.any() & (input < self._inputs)):  # padding needs no exception, as it is multiplied by 0
            self._small[0], self._weights[0] = small.select(weights.like(1), 0), weights
            for column in code.range(0, small.width or 0):
                with code.when(self._small[column] > 0):
                    entry = self._entries + self.count.get().at_most(self._capacity - 1) * 3
                    entry[0], entry[1], entry[2] = input.to(I32), column.to(I32), self._weights[column]
                    self.count.set(self.count.get() + 1)


def correct(
    code: Code,
    entries: Pointer,
    count: Value,
    scales: Pointer,
    source: Pointer,
    stride: int,
    rows: Value,
    sums: Pointer,
    width: int,
) -> None:
    """Correct a tile's scaled sums for the exceptions, which the product read as FLOOR."""
    for index in code.range(0, count):
        entry = entries + index * 3
        input, column = entry[0].to(I64), entry[1].to(I64)
        difference = entry[2].bitcast(F32) - scales[column] * FLOOR
        for row in code.range(0, rows):
            place = sums + (row * width + column)
            place[0] = code.multiply_add(source[row * stride + input], difference, place[0])
