"""Rotary position embeddings. Numbers are rounded to float32 where transformers rounds, or far positions drift."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class RoPE:
    """Plain rotary embeddings, which rotate a head's first `dim` dimensions in pairs that lie `dim / 2` apart.

    Each subclass is a `rope_type`, and its fields have the names of that type's options.
    """

    dim: int
    rope_theta: float
    # An image token's position may have three axes: time, height and width. These are the numbers of pairs for each.
    mrope_section: tuple[int, ...] = field(default=(), kw_only=True)
    mrope_interleaved: bool = field(default=False, kw_only=True)  # the axes alternate, and time gets any pairs left

    @property
    def switch(self) -> int | None:
        """Return the length beyond which a sequence uses other angles at every position, or None if there is none."""
        return None

    def inv_freq(self, long: bool = False) -> Floats:
        """Return each pair's angle per position, in radians. `long` asks for the angles beyond `switch` tokens."""
        return 1 / self._periods()

    def amplitude(self) -> float:
        """Return the factor that multiplies the cosines and sines."""
        return 1.0

    def axes(self) -> NDArray[np.int64]:
        """Return which axis of a position rotates each pair: 0 for time, 1 for height and 2 for width."""
        pairs, sizes = np.arange(self.dim // 2), self.mrope_section
        if self.mrope_interleaved:
            return np.where(pairs // 3 < np.resize(sizes, 3)[pairs % 3], pairs % 3, 0)
        return np.searchsorted(np.cumsum(sizes), pairs, side="right") % 3

    def _periods(self) -> Floats:
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / self.dim
        # NumPy's float32 power is less exact than torch's, on some processors.
        periods: Floats = np.power(np.float32(self.rope_theta), exponents, dtype=np.float64).astype(np.float32)
        return periods


@dataclass(frozen=True)
class LinearRoPE(RoPE):
    factor: float

    def inv_freq(self, long: bool = False) -> Floats:
        return super().inv_freq() / self.factor


@dataclass(frozen=True)
class ProportionalRoPE(RoPE):
    """RoPE whose frequencies are spread over the whole head, but whose slowest pairs do not rotate."""

    partial_rotary_factor: float = 1.0
    factor: float = 1.0

    def inv_freq(self, long: bool = False) -> Floats:
        inv_freq = super().inv_freq() / self.factor
        inv_freq[int(self.partial_rotary_factor * self.dim // 2) :] = 0
        return inv_freq


@dataclass(frozen=True)
class Llama3RoPE(RoPE):
    """RoPE that slows the pairs that rotate little over the original context, keeps fast pairs, and blends the rest."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def inv_freq(self, long: bool = False) -> Floats:
        plain = super().inv_freq()
        turns: Floats = self.original_max_position_embeddings / (2 * math.pi / plain)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        blended: Floats = (1 - kept) * (plain / self.factor) + kept * plain
        return blended


@dataclass(frozen=True)
class YarnRoPE(RoPE):
    """RoPE that blends slowed and unchanged frequencies by a pair's index, and also scales up the attention scores."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def inv_freq(self, long: bool = False) -> Floats:
        low, high = self._pair_that_turns(self.beta_fast or 32), self._pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.dim - 1)
        kept = 1 - ((np.arange(self.dim // 2, dtype=np.float32) - low) / (high - low or 0.001)).clip(0, 1)
        blended: Floats = 1 / (self.factor * self._periods()) * (1 - kept) + super().inv_freq() * kept
        return blended

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _pair_that_turns(self, times: float) -> float:
        """Return the fractional index of the pair that makes `times` full turns over the original context."""
        period = self.original_max_position_embeddings / (times * 2 * math.pi)
        return self.dim * math.log(period) / (2 * math.log(self.rope_theta))


@dataclass(frozen=True)
class LongRoPE(RoPE):
    """RoPE that slows each pair by its own factor, from one list within the original context and another beyond it."""

    factor: float
    original_max_position_embeddings: int
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        if not len(self.short_factor) == len(self.long_factor) == self.dim // 2:
            raise ValueError("there is not one factor for each pair")

    @property
    def switch(self) -> int:
        return self.original_max_position_embeddings

    def inv_freq(self, long: bool = False) -> Floats:
        return 1 / (np.array(self.long_factor if long else self.short_factor, np.float32) * self._periods())

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(self.original_max_position_embeddings))


ROPE_TYPES: dict[str, type[RoPE]] = {
    "default": RoPE,
    "mrope": RoPE,
    "linear": LinearRoPE,
    "proportional": ProportionalRoPE,
    "llama3": Llama3RoPE,
    "yarn": YarnRoPE,
    "longrope": LongRoPE,
}


@dataclass(frozen=True)
class QueryScaling:
    """A factor on the queries that grows with the logarithm of the number of whole periods before their position."""

    beta: float
    period: int

    def factors(self, positions: NDArray[np.int64]) -> Floats:
        factors: Floats = 1 + self.beta * np.log(1.0 + positions // self.period)
        return factors
