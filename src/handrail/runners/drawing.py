"""Draw a token at random: temperature, then top_k, top_p, min_p and typical_p, in transformers' order."""

import hashlib
import itertools
import struct

import numpy as np
from numpy.typing import NDArray

from handrail.core.sampling import SamplingParams

Weights = NDArray[np.float32]

_CHUNK = 512
# Below this a weight is 0: exp and sums of subnormal numbers are very slow.
_LOWEST_EXPONENT = np.float32(-60)
_LOWEST_WEIGHT = np.exp(np.array([_LOWEST_EXPONENT]))[0]


def uniform(seed: int, position: int, attempt: int = 0) -> float:
    """In [0, 1), and a function of its arguments alone: batching, preemption and drafts cannot change it."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, position, attempt), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def draw(logits: NDArray[np.float32], best: int, sampling: SamplingParams, position: int) -> int:
    """Overwrites `logits`, whose highest is at `best` and finite. Tokens tied at a filter's edge are all kept."""
    top, ids = logits[best], None
    if 0 < sampling.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[ids]
    weights = logits  # in place from here on: a pass over a large vocabulary costs less than allocating for it
    with np.errstate(over="ignore"):
        weights -= top
        weights *= np.float32(min(max(1 / sampling.temperature, 1e-30), 1e30))
    np.exp(weights.clip(_LOWEST_EXPONENT, 0, out=weights), out=weights)
    weights -= _LOWEST_WEIGHT
    if sampling.typical_p < 1:
        weights = _typical(_nucleus(weights, sampling), sampling.typical_p)
        index = _pick(weights, _chunk_sums(weights), uniform(sampling.seed, position))
    else:
        index = _pick_in_nucleus(weights, sampling, position)
    return index if ids is None else int(ids[index])


def _pick_in_nucleus(weights: Weights, sampling: SamplingParams, position: int) -> int:
    """Rejection sampling, which needs no sort: a token is in the nucleus if the likelier ones add up to under top_p.

    A rejected token shows that all no likelier are outside too, so each attempt about halves the mass that is left.
    """
    chunks = _chunk_sums(weights)
    limit = sampling.top_p * float(chunks.sum())
    if sampling.min_p:
        weights *= weights >= sampling.min_p  # the highest weight is 1
        chunks = _chunk_sums(weights)
    for attempt in itertools.count():
        index = _pick(weights, chunks, uniform(sampling.seed, position, attempt))
        if sampling.top_p == 1 or weights[index] == 1:
            break
        weights *= weights > weights[index]
        chunks = _chunk_sums(weights)
        if chunks.sum() < limit:
            break
    return index


def _nucleus(weights: Weights, sampling: SamplingParams) -> Weights:
    floor = sampling.min_p
    if sampling.top_p < 1:
        falling = np.sort(weights)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        floor = max(floor, float(falling[mass.searchsorted(sampling.top_p * mass[-1])]))
    return weights * (weights >= floor)


def _typical(weights: Weights, typical_p: float) -> Weights:
    """Keep the tokens whose surprise is nearest to the entropy."""
    ids = np.flatnonzero(weights)
    chances = weights[ids] / weights.sum(dtype=np.float64)
    surprise = -np.log(chances)
    distance = np.abs(surprise - (chances * surprise).sum())
    order = distance.argsort()
    mass = chances[order].cumsum()
    weights[ids[distance > distance[order[mass.searchsorted(typical_p * mass[-1])]]]] = 0
    return weights


def _chunk_sums(weights: Weights) -> Weights:
    return np.add.reduceat(weights, np.arange(0, len(weights), _CHUNK))


def _pick(weights: Weights, chunks: Weights, fraction: float) -> int:
    """Invert the cumulative distribution, in two levels because one long cumulative sum is slow."""
    chunk, fraction = _locate(chunks, fraction)
    return chunk * _CHUNK + _locate(weights[chunk * _CHUNK : (chunk + 1) * _CHUNK], fraction)[0]


def _locate(weights: Weights, fraction: float) -> tuple[int, float]:
    """The entry in which `fraction` of the total falls, never one of weight 0, and how far into it."""
    mass = weights.cumsum(dtype=np.float64)
    target = min(fraction * mass[-1], np.nextafter(mass[-1], 0))
    index = int(mass.searchsorted(target, side="right"))
    before = mass[index - 1] if index else 0.0
    return index, float((target - before) / (mass[index] - before))
