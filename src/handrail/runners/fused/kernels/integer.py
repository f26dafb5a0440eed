"""Products of int8 or int4 weights with activations that are rounded to 8 bits.

Each group of 32 activations has its own scale, as each group of weights has. A group's products are summed as integers,
which is exact, and the sum is then scaled in float32. So every kind of `Dot` gives the same bits.

A few activations are far larger than the rest, and rounding a group on their scale would triple int8's error. For int8,
a Hadamard transform therefore first spreads each activation over its group, and the stored weights undo the transform.
int4 does not use it: its error is in the weights, which are rounded most carefully where activations are large.
"""

from dataclasses import dataclass
from typing import ClassVar

from handrail.runners.fused.formats import GROUP, INT4, WeightFormat
from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.language.arguments import F32Ptr, Int, Struct
from handrail.runners.fused.language.code import ROUNDER, Code
from handrail.runners.fused.language.values import F32, I8, I16, I32, Value
from handrail.runners.fused.machine import Target

# A quantized group is a run of 32-bit words: its 32 bytes, its scale, and the initial value of a `Dot`'s sums.
SCALE, START, GROUP_WORDS = range(GROUP // 4, GROUP // 4 + 3)


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    """The rounding of activations to 8 bits, for products with weights in `format`."""

    format: WeightFormat
    stride: int

    class Args(Struct):
        source: F32Ptr
        inputs: Int
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        source, target, inputs = args.source + task * self.stride, args.target + task * self.stride, args.inputs
        dot = dot_for(code.target)(code, self.format)
        for group in code.range(0, inputs.ceil_div(2 * GROUP) * 2):
            real = code.lane_numbers(GROUP) < (inputs - group * GROUP).to(I32)
            values = real.select((source + group * GROUP).load(GROUP), 0.0)
            if self.format.hadamard:
                values = hadamard(code, values)
            grid = ByteGrid(magnitudes(values).reduce(Value.at_least))
            levels, words = grid.levels(values), target + group * GROUP_WORDS
            words.cast(I8)[0] = levels.to(I8)
            words[SCALE] = grid.scale
            words.cast(I32)[START] = dot.start(levels.sum() * -dot.zero)


def magnitudes(values: Value) -> Value:
    """Return the bits of the absolute values. Compared as such integers a NaN is the largest, so it is not hidden."""
    return values.bitcast(I32) & 0x7FFFFFFF


class ByteGrid:
    """The levels from -127 to 127 for numbers up to `largest`, which is one of their `magnitudes`."""

    def __init__(self, largest: Value) -> None:
        peak = largest.bitcast(F32).at_least(1e-30)
        self.scale, self._inverse = peak * (1 / 127), peak.like(127.0) / peak

    def levels(self, values: Value) -> Value:
        return (values * self._inverse + ROUNDER).bitcast(I32) - values.like(ROUNDER).bitcast(I32)


def hadamard(code: Code, values: Value) -> Value:
    """Return the Hadamard transform of a vector, not normalised. Its width must be a power of two."""
    width = values.width or 0
    for bit in range(width.bit_length() - 1):
        signs = code.lane_numbers(width) >> bit << 31
        values = values.shuffle([lane ^ 1 << bit for lane in range(width)]) + (values.bitcast(I32) ^ signs).bitcast(F32)
    return values


class Dot:
    """Emits dot products of four bytes in each 32-bit lane.

    This class is portable; subclasses use special instructions.

    An int4 weight is stored and multiplied as 0 to 15, which is 8 too high. The excess in a sum depends only on the
    activations, so `QuantizeRows` computes it once, and each sum starts that far below 0.
    """

    inputs_at_once: ClassVar[int] = 4  # how many of a row's inputs one load takes

    def __init__(self, code: Code, format: WeightFormat) -> None:
        self.code, self.nibbles = code, format is INT4
        self.zero = 8 if self.nibbles else 0  # the zero point: the integer that stands for a weight of 0

    def start(self, total: Value) -> Value:
        """Encode `total` as the initial value of a lane of sums."""
        return total

    def weights(self, stored: Value) -> list[Value]:
        """Convert a vector of one-byte weights to the form that `add` takes. All rows share the result."""
        return _even_and_odd(stored)

    def add(self, sums: Value, weights: list[Value], inputs: Value) -> Value:
        even, odd = _even_and_odd(inputs)
        pairs = (even * weights[0] + odd * weights[1]).bitcast(I32)
        return sums + (pairs << 16).signed_shift(16) + pairs.signed_shift(16)

    def add_positive(self, sums: Value, signed: Value, positive: Value) -> Value:
        """Add the products of signed bytes with bytes from 0 to 127. These sums need no `start` and no `total`."""
        return self.add(sums, self.weights(signed), positive)

    def total(self, sums: Value) -> Value:
        return sums


def _even_and_odd(words: Value) -> list[Value]:
    pairs = words.bitcast(I16)
    return [(pairs << 8).signed_shift(8), pairs.signed_shift(8)]


class _ArmDot(Dot):
    """Dot products with Arm's SDOT, which can pick its four inputs out of a register of sixteen."""

    inputs_at_once = 16

    def weights(self, stored: Value) -> list[Value]:
        return [stored.bitcast(I8)]

    def add(self, sums: Value, weights: list[Value], inputs: Value) -> Value:
        return self.code.instruction("aarch64.neon.sdot.v4i32.v16i8", I32, 128, sums, weights[0], inputs.bitcast(I8))


class _VnniDot(Dot):
    """Dot products with x86's VPDPBUSD. It takes unsigned weights, so int8 weights get a zero point of 128."""

    def __init__(self, code: Code, format: WeightFormat) -> None:
        super().__init__(code, format)
        self.zero = 8 if self.nibbles else 128

    def weights(self, stored: Value) -> list[Value]:
        return [stored if self.nibbles else (stored.bitcast(I8) ^ -128).bitcast(I32)]

    def add(self, sums: Value, weights: list[Value], inputs: Value) -> Value:
        bits = 32 * self.code.target.lanes if "avx512vnni" in self.code.target.features else 256
        return self.code.instruction(f"x86.avx512.vpdpbusd.{bits}", I32, bits, sums, weights[0], inputs)

    def add_positive(self, sums: Value, signed: Value, positive: Value) -> Value:
        return self.add(sums, [positive], signed)


class _Avx2Dot(Dot):
    """Dot products with x86's VPMADDUBSW, which sums two products of an unsigned and a signed byte in 16 bits.

    With int4, half of a group's sum fits in 16 bits, so a lane holds two such halves until the group ends. With int8,
    even two products fit only if the weights' signs are moved to the inputs.
    """

    def start(self, total: Value) -> Value:
        return total & 0xFFFF

    def weights(self, stored: Value) -> list[Value]:
        signed = stored.bitcast(I8)
        return [signed] if self.nibbles else [(signed < 0).select(signed.like(0) - signed, signed), signed]

    def add(self, sums: Value, weights: list[Value], inputs: Value) -> Value:
        inputs = inputs.bitcast(I8)
        if self.nibbles:
            return (sums.bitcast(I16) + self._pairs(weights[0], inputs)).bitcast(I32)
        if "avx512bw" in self.code.target.features:  # which has no VPSIGNB
            inputs = (weights[1] < 0).select(inputs.like(0) - inputs, inputs)
        else:
            inputs = self.code.instruction("x86.avx2.psign.b", I8, 256, inputs, weights[1])
        return sums + self._widen(self._pairs(weights[0], inputs))

    def add_positive(self, sums: Value, signed: Value, positive: Value) -> Value:
        return sums + self._widen(self._pairs(positive.bitcast(I8), signed.bitcast(I8)))

    def total(self, sums: Value) -> Value:
        return self._widen(sums.bitcast(I16)) if self.nibbles else sums

    def _pairs(self, unsigned: Value, signed: Value) -> Value:
        return self._widest("pmadd.ub.sw", "pmaddubs.w", I16, unsigned, signed)

    def _widen(self, halves: Value) -> Value:
        return self._widest("pmadd.wd", "pmaddw.d", I32, halves, halves.like(1))

    def _widest(self, avx2: str, avx512: str, element: object, *operands: Value) -> Value:
        if "avx512bw" in self.code.target.features:
            return self.code.instruction(f"x86.avx512.{avx512}.512", element, 512, *operands)
        return self.code.instruction(f"x86.avx2.{avx2}", element, 256, *operands)


def dot_for(target: Target) -> type[Dot]:
    if "dotprod" in target.features:
        return _ArmDot
    if {"avx512vnni", "avxvnni"} & target.features:
        return _VnniDot
    return _Avx2Dot if "avx2" in target.features else Dot
