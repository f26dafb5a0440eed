"""Activation functions, applied to each lane of a vector."""

import math

from handrail.runners.fused.language.code import Code
from handrail.runners.fused.language.values import Value


def sigmoid(code: Code, x: Value) -> Value:
    return x.like(1.0) / _one_plus_exp(code, x * -1.0)


def silu(code: Code, x: Value) -> Value:
    return x / _one_plus_exp(code, x * -1.0)


def gelu(code: Code, x: Value) -> Value:
    """Return GELU in its tanh approximation, computed with 1 + tanh(u) = 2 * sigmoid(2 * u)."""
    return x / _one_plus_exp(code, x * code.multiply_add(x * x, 0.044715, 1.0) * (-2 * math.sqrt(2 / math.pi)))


def soft_cap(code: Code, x: Value, cap: float) -> Value:
    """Return cap * tanh(x / cap)."""
    return x.like(-2.0 * cap) / _one_plus_exp(code, x * (2 / cap)) + cap


def softplus(code: Code, x: Value) -> Value:
    """Return log(1 + exp(x)), computed with the series for log(1 + u) = 2 * atanh(u / (2 + u))."""
    small = code.exp(code.abs(x).at_most(60.0) * -1.0)
    ratio = small / (small + 2.0)
    series = x.like(0.0)
    for power in range(15, 0, -2):
        series = code.multiply_add(series, ratio * ratio, 2 / power)
    return code.multiply_add(series, ratio, x.at_least(0.0))


def _one_plus_exp(code: Code, x: Value) -> Value:
    return code.exp(x.at_least(-60.0).at_most(60.0)) + 1.0
