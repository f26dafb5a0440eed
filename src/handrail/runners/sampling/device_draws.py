"""Draws a token from each row of logits in torch, after temperature, top_k, top_p, min_p and typical_p.

A seed gives the same token as on the host, except under `top_p` without `typical_p`, where only the distribution is the
same. `top_p` is rejection sampling there too. The device cannot stop at the first draw that is accepted, so it makes
all of its draws at once, and so many that the chance of their all being rejected is below what a weight can express.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.sampling import SamplingParams
from handrail.planning.step_memory import SLAB_ROWS
from handrail.runners.sampling.sampler import inverse_temperature
from handrail.runners.transfers import upload

# The likeliest token weighs 2 ** _BITS, so that running sums can be of integers. A running sum of floats can vary
# between runs on a GPU, and can rise at a weight of 0.
_BITS = 32
_CHUNK = 256  # a draw finds its chunk of the vocabulary first, and then its token there
_LEAST_UNSORTED_TOP_P = 0.1  # which takes 211 draws
_MOST_UNSORTED_TOP_K = 1024


def needs_sort(params: SamplingParams, vocab_size: int) -> bool:
    """Return whether a row's filters rank many tokens, which takes far more time and memory than a draw."""
    has_wide_top_k = _MOST_UNSORTED_TOP_K < params.top_k < vocab_size
    return params.typical_p < 1 or params.top_p < _LEAST_UNSORTED_TOP_P or has_wide_top_k


def random_sample(
    logits: torch.Tensor, max_logits: torch.Tensor, params: Sequence[SamplingParams], fractions: Sequence[float]
) -> torch.Tensor:
    """Return a token for each row, given its highest logit in float32 and a random number in [0, 1).

    The rows must agree on `needs_sort`, and on whether they have a `top_k`. Tokens tied at a filter's threshold are all
    kept. A row whose highest logit is not finite gets an arbitrary token of the vocabulary.
    """
    rows, vocab_size = logits.shape
    device, sorts = logits.device, needs_sort(params[0], vocab_size)
    least_top_p = min(one.top_p for one in params)
    num_draws = 1 if sorts or least_top_p == 1 else math.ceil(-_BITS / math.log2(1 - least_top_p))
    floats = [(inverse_temperature(one) / math.log(2), _BITS, one.min_p * 2**_BITS) for one in params]
    scale, offset, floor = upload(np.array(floats, np.float32), device).T[..., None]
    doubles = upload(np.hstack([[(one.top_p, one.typical_p) for one in params], _draws(fractions, num_draws)]), device)
    top_p, typical_p, draws = doubles[:, :1], doubles[:, 1:2], doubles[:, 2:]

    weights = max_logits.new_empty(rows, vocab_size + -vocab_size % _CHUNK)
    if vocab_size % _CHUNK:
        weights[:, vocab_size:].fill_(-torch.inf)
    torch.sub(logits, max_logits[:, None], out=weights[:, :vocab_size])
    torch.addcmul(offset, weights, scale, out=weights).exp2_()

    candidates = None  # the only tokens that a sort needs to rank
    if 0 < params[0].top_k < vocab_size:
        candidates = _keep_top_k(weights[:, :vocab_size], logits, [one.top_k for one in params])
    if sorts and least_top_p < 1:
        edge = -_edge(-weights, weights, top_p, candidates)
        weights.masked_fill_((weights < edge) & (top_p < 1), 0)
    chunk_sums = _chunked(weights).sum(-1)
    unfiltered = chunk_sums  # top_p is a share of what there is before min_p
    if any(one.min_p for one in params):
        chunk_sums = _chunked(weights.masked_fill_(weights < floor, 0)).sum(-1)
    if any(one.typical_p < 1 for one in params):
        chunk_sums = _chunked(_keep_typical(weights, typical_p, candidates)).sum(-1)

    tokens = _inverse_cdf(weights, chunk_sums, draws).clamp_max_(vocab_size - 1)
    if num_draws == 1:
        return tokens[:, 0]
    # A token is in the nucleus if the likelier tokens add up to less than top_p. The first such draw is taken.
    is_inside = _weight_above(weights, tokens) < top_p * unfiltered.sum(-1, keepdim=True, dtype=torch.double)
    if any(one.top_p == 1 for one in params):
        is_inside |= top_p == 1
    return tokens.gather(1, is_inside.max(-1, keepdim=True).indices)[:, 0]


def _draws(fractions: Sequence[float], count: int) -> NDArray[np.float64]:
    """Return `count` random numbers in [0, 1) for each fraction: itself, and then those of SplitMix64 seeded by it."""
    first = np.array(fractions)[:, None]
    if count == 1:
        return first
    bits = (first * 2**53).astype(np.uint64) + np.arange(1, count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.hstack([first, (bits >> np.uint64(11)) / 2**53])


def _chunked(values: torch.Tensor) -> torch.Tensor:
    return values.view(len(values), -1, _CHUNK)


def _inverse_cdf(weights: torch.Tensor, chunk_sums: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
    """Return the index, never of a weight of 0, at which a row's cumulative weight passes each of its `fractions`."""
    mass = chunk_sums.cumsum(-1, dtype=torch.long)
    targets = (fractions * mass[:, -1:]).long()
    chunks = torch.searchsorted(mass, targets, right=True).clamp_max_(mass.shape[1] - 1)
    # Rounding up gives every chunk that can be chosen a token that can be.
    within = _chunked(weights).gather(1, chunks[..., None].expand(-1, -1, _CHUNK)).ceil_().cumsum(-1, dtype=torch.long)
    rest = targets.sub_(mass.gather(1, chunks)).add_(within[..., -1]).clamp_min_(0)
    return torch.searchsorted(within, rest[..., None], right=True)[..., 0].add_(chunks, alpha=_CHUNK)


def _weight_above(weights: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Return for each of a row's `tokens` the total weight of the likelier tokens, in one pass over the row.

    The tokens' weights are the edges of a histogram. A row has `_CHUNK` histograms, each for a part of it, because most
    weights fall into the lowest bin, and a GPU makes the additions to one address in turn.
    """
    own = weights.gather(1, tokens)
    edges = own.sort().values
    bins = tokens.new_zeros(len(tokens), _CHUNK, tokens.shape[1] + 1)
    slabs = (torch.split(each, SLAB_ROWS) for each in (weights, edges, bins))
    for slab, slab_edges, slab_bins in zip(*slabs, strict=True):
        parts = (len(slab), _CHUNK, -1)
        slab_bins.scatter_add_(2, torch.searchsorted(slab_edges, slab).view(parts), slab.long().view(parts))
    up_to = bins.sum(1).cumsum(-1)
    return up_to[:, -1:] - up_to.gather(1, torch.searchsorted(edges, own))


def _keep_top_k(weights: torch.Tensor, logits: torch.Tensor, top_ks: Sequence[int]) -> torch.Tensor | None:
    """Apply top_k in place. Return the likeliest tokens, unless they are too many to be worth keeping."""
    highest, tokens = logits.topk(max(top_ks))
    weights.masked_fill_(logits < highest.gather(1, upload([[top_k - 1] for top_k in top_ks], logits.device)), 0)
    return tokens if max(top_ks) <= _MOST_UNSORTED_TOP_K else None


def _keep_typical(weights: torch.Tensor, typical_p: torch.Tensor, candidates: torch.Tensor | None) -> torch.Tensor:
    """Apply typical_p in place: keep the tokens whose surprise is nearest to the entropy, and zero the others."""
    probs = weights / weights.sum(-1, keepdim=True)
    entropy = torch.special.entr(probs).sum(-1, keepdim=True)
    distance = probs.log_().add_(entropy).abs_()
    weights.masked_fill_((distance > _edge(distance, weights, typical_p, candidates)) & (typical_p < 1), 0)
    return weights.mul_(2.0**_BITS / weights.amax(-1, keepdim=True))  # the likeliest token may be gone


def _edge(
    keys: torch.Tensor, weights: torch.Tensor, share: torch.Tensor, candidates: torch.Tensor | None
) -> torch.Tensor:
    """Return each row's least key such that the tokens with keys up to it hold `share` of the row's weight."""
    total = weights.sum(-1, keepdim=True, dtype=torch.long)
    if candidates is None:
        rising, order = keys.sort()
        units = weights.gather(1, order).long()
    else:
        rising, order = keys.gather(1, candidates).sort()
        units = weights.gather(1, candidates).long()
        units[:, -1:].add_(total - units.sum(-1, keepdim=True))  # any other token with weight ties with the last
        units = units.gather(1, order)
    place = torch.searchsorted(units.cumsum_(-1), (share * total).ceil().long())
    return rising.gather(1, place.clamp_max(rising.shape[1] - 1))
