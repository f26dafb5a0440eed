"""Rotary position angles. They are rounded to float32 where transformers rounds them, or far positions would drift."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

ROPE_TYPES = ("default", "linear", "llama3")


def frequencies(rope: Mapping[str, Any], head_size: int) -> NDArray[np.float32]:
    """Radians for each position, for each pair of a head's dimensions."""
    plain: torch.Tensor = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope["rope_type"] == "default":
        return plain.numpy()
    slowed = plain / float(rope["factor"])
    if rope["rope_type"] == "linear":
        return slowed.numpy()
    # Llama 3 slows the pairs that turn little over the original context, keeps the fast ones, and blends those between.
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return np.asarray((1 - kept) * slowed + kept * plain)


def angles(positions: NDArray[np.int64], frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each position, the cosines and then the sines."""
    radians = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    return np.concatenate([np.cos(radians), np.sin(radians)], axis=1).astype(np.float32)
