"""Vector mathematics that the instruction sets lack."""

import math
from collections.abc import Callable

from handrail.runners.fused.jit import F32, I32, Code, Value

# Adding this to a small float rounds it to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def exp(code: Code, x: Value) -> Value:
    """Within about one unit in the last place, for x within ±87. exp(0) is exactly 1."""
    shifted = code.multiply_add(x, 1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = code.multiply_add(power, -_LN2_LOW, code.multiply_add(power, -_LN2_HIGH, x))
    series = x.like(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = code.multiply_add(series, rest, 1 / math.factorial(order))
    return series * ((shifted.bits_as(I32) + 127) << 23).bits_as(F32)


def silu(code: Code, x: Value) -> Value:
    return x / (exp(code, (x * -1.0).at_least(-60.0).at_most(60.0)) + 1.0)


def across(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Fold the lanes into a scalar, half onto half."""
    width = vector.width or 0
    if width == 1:
        return vector.lane(0)
    half = width // 2
    folded = across(combine(vector.lanes(range(half)), vector.lanes(range(half, 2 * half))), combine)
    return combine(folded, vector.lane(width - 1)) if width % 2 else folded
