"""Attention for several consecutive tokens of one sequence. Tensors are [tokens, heads, size]."""

from contextlib import nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from handrail.runners.packed.cache import Scoring

# Not cuDNN's, which builds a plan for every new length.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SCORES_AT_ONCE = 1 << 24


def attend_span(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """The queries are those of the last keys. No key lies before the first query's window."""
    size, length = len(query), len(keys)
    # [key heads, queries that share one, tokens, size]. Every fused kernel takes a head that is repeated by stride
    # alone, while `enable_gqa` falls back to the unfused one on a T4.
    grouped = torch.unflatten(query, 1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = keys.transpose(0, 1)[:, None], values.transpose(0, 1)[:, None]
    if scoring.softcap or scoring.sinks is not None or keys.shape[-1] != values.shape[-1]:
        return _unfused(grouped, keys, values, scoring).permute(2, 0, 1, 3).flatten(1, 2)
    if size == 1:  # the group's heads stand in for tokens, so each key is read once
        return _fused(grouped.transpose(1, 2), keys, values, None, scoring).flatten(0, 2)[None]
    if scoring.window and length > scoring.window:
        mask = _visible(length - size, length, length, scoring.window, query.device)
    else:
        mask = causal_lower_right(size, length)
    keys, values = (part.expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
    return _fused(grouped, keys, values, mask, scoring).permute(2, 0, 1, 3).flatten(1, 2)


def capped(scores: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def _fused(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, scoring: Scoring
) -> torch.Tensor:
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, keys, values, mask, scale=scoring.scale)


def _unfused(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    heads, group, size, _ = query.shape
    length = keys.shape[2]
    parts, position = [], length - size
    for part in torch.split(query * scoring.scale, max(1, _SCORES_AT_ONCE // (heads * group * length)), dim=2):
        count = part.shape[2]
        scores = (part.flatten(1, 2) @ keys[:, 0].mT).float().view(heads, group, count, length)
        scores = capped(scores, scoring.softcap)
        scores.masked_fill_(~_visible(position, position + count, length, scoring.window, query.device), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            total = total.logaddexp(scoring.sinks.float().view(heads, group, 1, 1))
        weights = (scores - total).exp_().to(values.dtype)
        parts.append((weights.flatten(1, 2) @ values[:, 0]).view(heads, group, count, -1))
        position += count
    return torch.cat(parts, dim=2)


def _visible(first: int, stop: int, length: int, window: int | None, device: torch.device) -> torch.Tensor:
    mask = torch.ones(stop - first, length, dtype=torch.bool, device=device).tril_(first)
    return mask.triu_(first - window + 1) if window else mask
