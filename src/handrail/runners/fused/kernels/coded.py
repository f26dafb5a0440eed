"""Products with weights that were stored quantised, computed in float32 with the very values that the file holds.

A slice of a panel is one group of inputs. It has each output's scale, any zero points as bfloat16, and then the codes.
A group's products are summed with the codes' levels, and the sum is then scaled.

Codes of 8 bits lie as [input, output]. Codes of 4 bits fill one word for each output and eight inputs, whose first four
are the low nibbles. Unless the processor `_permutes_floats`, the 16 bytes of four such words are then transposed, which
is the order in which `_look_up` needs them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from handrail.repo.quantized import CodedRows, Coding
from handrail.repo.stored import as_float32
from handrail.runners.fused.formats import HALVES, WeightFormat, decoded_format
from handrail.runners.fused.kernels import ForwardBatch, Kernel, Routing
from handrail.runners.fused.kernels.tiles import VECTORS, panel_width, tile_rows, two_stream_rows
from handrail.runners.fused.language.arguments import BytePtr, F32Ptr, I32Ptr, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import F16, F32, I8, I16, I32, Pointer, Value
from handrail.runners.fused.machine import Target

_STEP = 8  # how many inputs one turn of an inner loop takes
_CHUNK = 16  # the bytes within which a processor's quick shuffles work


def _permutes_floats(target: Target) -> bool:
    """Return whether one instruction looks up a vector of codes in a register that holds all 16 levels."""
    return "avx512bw" in target.features


def to_slices(rows: CodedRows, coding: Coding, target: Target) -> NDArray[np.uint8]:
    """Lay rows out in panels, as [panel, slice, byte]. Zeros fill the last panel."""
    width = panel_width(target)
    if missing := -len(rows.codes) % width:
        rows = CodedRows._make(each if each is None else np.pad(each, ((0, missing), (0, 0))) for each in rows)
    panels, slices = len(rows.codes) // width, rows.codes.shape[1] // coding.group
    headers = [rows.scales]
    if coding.levels == "float8_e4m3fn":  # the kernel would read its NaN as a number
        is_nan = (rows.codes & 0x7F == 0x7F).reshape(-1, slices, coding.group).any(axis=2)
        headers[0] = np.where(is_nan, 0x7FC0 if rows.scales.dtype == np.uint16 else np.nan, rows.scales)
    if rows.zero_points is not None:
        headers.append((as_float32(rows.zero_points).view(np.uint32) >> 16).astype(np.uint16))
    parts = [each.reshape(panels, width, slices).swapaxes(1, 2) for each in headers]
    if coding.bits == 8:
        parts.append(rows.codes.reshape(panels, width, -1).swapaxes(1, 2))
    else:
        words = np.ascontiguousarray(rows.codes).view(np.uint32)
        cells = (words[:, ::2] | words[:, 1::2] << 4).reshape(panels, width, -1).swapaxes(1, 2)
        runs = np.ascontiguousarray(cells).view(np.uint8).reshape(-1, 4, 4)
        parts.append(runs if _permutes_floats(target) else runs.swapaxes(1, 2))
    return np.concatenate([np.ascontiguousarray(each).view(np.uint8).reshape(panels, slices, -1) for each in parts], 2)


class _Slice:
    """One vector's outputs in one slice of a panel."""

    def __init__(self, code: Code, format: WeightFormat, start: Pointer, vector: int) -> None:
        assert format.coding
        self._code, self._format, self._coding, self._start, self._vector = code, format, format.coding, start, vector
        self._lanes, self._width = code.target.lanes, panel_width(code.target)
        self._codes = start + self._width * format.header_bytes
        self._zero = self._header(self._codes + -2 * self._width, "bfloat16") if format.coding.has_zero_points else None

    def scale(self) -> Value:
        return self._header(self._start, self._coding.scale_dtype)

    def levels(self, first: Value) -> Iterator[Value]:
        """Yield the levels, less any zero point, of `_STEP` inputs from the group's input `first` on."""
        for level in self._levels(self._codes + first * (self._width * self._format.bits // 8)):
            yield level if self._zero is None else level - self._zero

    def _levels(self, codes: Pointer) -> Iterator[Value]:
        lanes, kind = self._lanes, self._coding.levels
        if self._format.bits == 4:
            assert not isinstance(kind, str)
            words = (codes.cast(I32) + self._vector * lanes).load(lanes)
            yield from _nibble_levels(self._code, kind, words)
            return
        for place in range(self._vector * lanes, _STEP * self._width, self._width):
            if self._format.bits == 32:
                yield (codes.cast(F32) + place).load(lanes)
            else:
                yield _byte_levels(str(kind), (codes + place).load(lanes))

    def _header(self, values: Pointer, dtype: str) -> Value:
        stored = values.cast({"float32": F32, "float16": F16}.get(dtype, I16)) + self._vector * self._lanes
        loaded = stored.load(self._lanes)
        return (loaded.to(I32) << 16).bitcast(F32) if dtype == "bfloat16" else loaded.to(F32)


def _byte_levels(kind: str, codes: Value) -> Value:
    if kind == "uint8":
        return codes.to(I32).to(F32)
    if kind == "int8":
        return codes.sign_extend(I32).to(F32)
    if kind == "float8_e5m2":
        return (codes.to(I16) << 8).bitcast(F16).to(F32)
    return ((codes.sign_extend(I16) << 7) & ~0x4000).bitcast(F16).to(F32) * 256.0


def _nibble_levels(code: Code, levels: tuple[float, ...], words: Value) -> Iterator[Value]:
    for nibble in (0, 4):
        if _permutes_floats(code.target):  # VPERMPS reads only the lowest four bits of an index
            table, shifts = code.constant(F32, list(map(float, levels))), range(nibble, 32, 8)
            yield from (code.instruction("x86.avx512.permvar.sf.512", F32, 512, table, words >> by) for by in shifts)
        else:
            yield from _look_up(code, levels, ((words >> nibble) & 0x0F0F0F0F).bitcast(I8))


def _look_up(code: Code, levels: tuple[float, ...], codes: Value) -> list[Value]:
    """Return the levels of a vector of one-byte codes, as four vectors of floats.

    A shuffle looks up one byte of each level at a time, and the bytes are then interleaved.
    """
    planes = np.array(levels, "<f4").view(np.int8).reshape(-1, 4).T
    found = [_shuffle_bytes(code, plane.tolist(), codes) if plane.any() else codes.like(0) for plane in planes]
    lower, upper = _interleave(found[0], found[1]), _interleave(found[2], found[3])
    pairs = zip(lower, upper, strict=True)
    return [each.bitcast(F32) for low, high in pairs for each in _interleave(low.bitcast(I16), high.bitcast(I16))]


def _shuffle_bytes(code: Code, table: list[int], indices: Value) -> Value:
    name, bits = ("x86.ssse3.pshuf.b.128" if code.target.x86 else "aarch64.neon.tbl1.v16i8"), 128
    if "avx2" in code.target.features:
        name, bits = "x86.avx2.pshuf.b", 256
    return code.instruction(name, I8, bits, code.constant(I8, table * ((indices.width or 0) // _CHUNK)), indices)


def _interleave(first: Value, second: Value) -> list[Value]:
    """Interleave the lanes of two vectors within each chunk. Return the chunks' first halves, then their second."""
    width, chunk = first.width or 0, _CHUNK if first.element == I8 else _CHUNK // 2
    order = [
        start + lane + side for start in range(0, width, chunk) for lane in range(chunk // 2) for side in (0, width)
    ]
    return [first.shuffle([lane + offset for lane in order], second) for offset in (0, chunk // 2)]


def multiply_tile(
    code: Code,
    format: WeightFormat,
    rows: int,
    stride: int,
    *,
    cells: BytePtr,
    half_bytes: Int,
    slices: Int,
    source: F32Ptr,
    sums: F32Ptr,
    ahead: BytePtr,
    ahead_half_bytes: Int,
    pace: Int,
) -> None:
    """Do what `tiles.multiply_tile` does. Here `slices` counts both halves, of which the second may have one less."""
    lanes, width, group = code.target.lanes, panel_width(code.target), format.slice_depth
    slice_bytes, in_first = width * format.slice_bytes, slices.ceil_div(HALVES)

    def sums_of(half: Value, row: int, vector: int) -> Pointer:
        return sums + (half * (tile_rows(code.target) * width) + (row * width + vector * lanes))

    def add_group(halves: list[Value], index: Value) -> None:
        parts = []
        for half, vector in product(halves, range(VECTORS)):
            weights = _Slice(code, format, cells + (half * half_bytes + index * slice_bytes), vector)
            parts.append((half, vector, weights, [Variable(code.floats(0, lanes)) for _ in range(rows)]))
        fetched = [ahead + (half * ahead_half_bytes + index * pace) for half in halves]
        inputs = [source + (half * in_first + index) * group for half in halves]
        for first in code.range(0, group, _STEP):
            for start in fetched:
                for line in range(0, slice_bytes * _STEP // group if format.bits < 32 else 1, 64):
                    code.prefetch(start + (first * pace // group + line), level=1)
            for place, own in enumerate(inputs):
                pair = parts[place * VECTORS :][:VECTORS]
                for depth, levels in enumerate(zip(*(part[2].levels(first) for part in pair), strict=True)):
                    for row in range(rows):
                        value = (own + first)[row * stride + depth].splat(lanes)
                        for level, (*_, totals) in zip(levels, pair, strict=True):
                            totals[row].set(code.multiply_add(level, value, totals[row].get()))
        for half, vector, weights, totals in parts:
            scale = weights.scale()
            for row, total in enumerate(totals):
                target = sums_of(half, row, vector)
                target[0] = code.multiply_add(total.get(), scale, target.load(lanes))

    both = [code.integer(half) for half in range(HALVES)]
    for half, row, vector in product(both, range(rows), range(VECTORS)):
        sums_of(half, row, vector)[0] = code.floats(0, lanes)
    if rows <= two_stream_rows(code.target):
        for index in code.range(0, slices - in_first):
            add_group(both, index)
        with code.when(slices % HALVES > 0):
            add_group(both[:1], in_first - 1)
    else:
        for half in code.range(0, HALVES):
            for index in code.range(0, (slices + 1 - half) // HALVES):
                add_group([half], index)


def decode(code: Code, format: WeightFormat, *, cells: BytePtr, half_bytes: Int, slices: Int, target: BytePtr) -> None:
    """Decode a panel into `target`, in `decoded_format` and with no gap between its halves."""
    lanes, width, in_first = code.target.lanes, panel_width(code.target), slices.ceil_div(HALVES)
    for half in code.range(0, HALVES):
        for index in code.range(0, (slices + 1 - half) // HALVES):
            start = cells + (half * half_bytes + index * (width * format.slice_bytes))
            decoded = (target + (half * in_first + index) * (width * decoded_format(format).slice_bytes)).cast(F32)
            parts = {vector * lanes: _Slice(code, format, start, vector) for vector in range(VECTORS)}
            for column, weights in parts.items():
                decoded[column] = weights.scale()
            for first in code.range(0, format.slice_depth, _STEP):
                for column, weights in parts.items():
                    for depth, level in enumerate(weights.levels(first), 1):
                        (decoded + first * width)[depth * width + column] = level


@dataclass(frozen=True)
class ReorderInputs(Kernel):
    """The copy of each row's inputs into the order in which a matrix's groups have them."""

    stride: int

    class Args(Struct):
        source: F32Ptr
        orders: I32Ptr  # [expert, input]
        inputs: Int
        routing: Routing  # None unless the rows are routed
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        source, target, first = args.source + task * self.stride, args.target + task * self.stride, Variable(task * 0)
        with code.when(args.routing.is_set()):
            first.set(args.routing.experts[task] * args.inputs)
        order = args.orders + first.get()
        for index in code.range(0, args.inputs):
            target[index] = source[order[index].to(index.element)]
