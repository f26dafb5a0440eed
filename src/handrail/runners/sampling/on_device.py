"""The sampler's arithmetic in torch. Nothing here waits for the device.

A seed gives the same token as on the host, except under `top_p` alone, where only the distribution is the same.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.engine_request import EngineRequest
from handrail.runners.sampling.sampler import (
    MAX_LOGIT,
    MIN_LOGPROB,
    banned_token_ids,
    inverse_temperature,
    needs_logprobs,
    repeatable_ids,
    uniform,
)
from handrail.runners.transfers import upload

# Weights are summed as integers: a parallel sum of floats can vary between runs, and can rise at a weight of 0.
_WEIGHT_UNITS = 2.0**32


@dataclass(frozen=True, slots=True)
class Position:
    """The inputs for sampling one row of logits, which the host prepares while the device is still computing them."""

    request: EngineRequest
    token_ids: Sequence[int]
    banned: list[int]
    allowed: NDArray[np.bool_] | None

    @classmethod
    def after(cls, token_ids: Sequence[int], request: EngineRequest, vocab_size: int) -> Self:
        banned = banned_token_ids(request, token_ids, vocab_size)
        allowed = np.array(request.constraint.allowed()) if request.constraint else None
        # On CUDA an index out of range ends every request, and the process's use of the GPU with them.
        if any(not 0 <= token < vocab_size for token in (*banned, *request.params.logit_bias)):
            raise IndexError(f"A token id is outside the vocabulary of {vocab_size}.")
        if allowed is not None and allowed.shape != (vocab_size,):
            raise IndexError(f"The grammar's mask does not fit the vocabulary of {vocab_size}.")
        return cls(request, token_ids, banned, allowed)


def sampler_bytes(rows: int, vocab_size: int) -> int:
    """Return an upper bound on the bytes that sampling `rows` rows takes, for its sorts, 64-bit sums and copies."""
    return max(rows, 64) * vocab_size * 64


def sample_positions(logits: torch.Tensor, positions: Sequence[Position]) -> torch.Tensor:
    """Sample a token from each row of `logits`, and return a table with a row for each.

    Its columns are the token and the highest logit, followed by `logprob_columns` if any request needs logprobs.
    """
    params = [position.request.params for position in positions]
    logprobs = log_softmax(logits) if any(map(needs_logprobs, params)) else None
    _apply_penalties(logits, positions)
    max_logits, tokens = logits.max(-1)
    # Rows with top_k are sampled apart, so that they avoid the others' sort of the whole vocabulary.
    by_top_k: dict[bool, list[int]] = {}
    for row, one in enumerate(params):
        if not one.greedy:
            by_top_k.setdefault(0 < (one.top_k or 0) < logits.shape[1], []).append(row)
    for random in by_top_k.values():
        rows = upload(random, logits.device)
        tokens[rows] = _random_sample(logits[rows], max_logits[rows], [positions[row] for row in random])
    columns = [tokens[:, None], max_logits[:, None]]
    if logprobs is not None:
        columns.append(logprob_columns(logprobs, tokens, max(one.top_n_tokens for one in params)))
    return torch.cat([column.double() for column in columns], dim=1)


def logprob_columns(logprobs: torch.Tensor, tokens: torch.Tensor, num_top_tokens: int) -> torch.Tensor:
    """Return a table whose rows hold the token's logprob, then the top tokens' ids, then the top tokens' logprobs."""
    top = logprobs.topk(min(num_top_tokens, logprobs.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None]).double(), top.indices.double(), top.values.double()], dim=1)


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).clamp_min(MIN_LOGPROB)


def _apply_penalties(logits: torch.Tensor, positions: Sequence[Position]) -> None:
    """Apply logit biases, penalties, bans and grammar masks in place, in the same order as `host.apply_penalties`.

    No update names a logit twice, which an indexed `+=` would not sum.
    """
    biases, repetitions, frequencies, bans = (_SparseUpdate(logits) for _ in range(4))
    for row, position in enumerate(positions):
        params = position.request.params
        biases.add(row, list(params.logit_bias), list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            seen = repeatable_ids(list(set(position.token_ids)), logits.shape[1])
            repetitions.add(row, seen.tolist(), params.repetition_penalty)
        if params.frequency_penalty or params.presence_penalty:
            counts = Counter(position.token_ids[len(position.request.prompt_token_ids) :])
            penalties = np.array(list(counts.values())) * params.frequency_penalty + params.presence_penalty
            frequencies.add(row, list(counts), penalties)
        bans.add(row, position.banned, 0)

    flat = logits.view(-1)
    if biases:
        at, amounts = biases.upload()
        flat[at] += amounts.float()
    if repetitions:
        at, penalty = repetitions.upload()
        values = flat[at].double()
        flat[at] = torch.where(values < 0, values * penalty, values / penalty).clamp(-MAX_LOGIT, MAX_LOGIT).float()
    if frequencies:
        at, amounts = frequencies.upload()
        flat[at] -= amounts.float()
    if bans:
        at, _ = bans.upload()
        flat.index_fill_(0, at, -torch.inf)
    if masks := {row: position.allowed for row, position in enumerate(positions) if position.allowed is not None}:
        rows = upload(list(masks), logits.device)
        logits[rows] = logits[rows].masked_fill_(~upload(list(masks.values()), logits.device), -torch.inf)


def _random_sample(logits: torch.Tensor, max_logits: torch.Tensor, positions: Sequence[Position]) -> torch.Tensor:
    """Sample one token from each row, after temperature, top_k, top_p, min_p and typical_p.

    Either all rows have a `top_k` or none has. A row whose highest logit is not finite gets an arbitrary token, which
    `_read_token` refuses.
    """
    vocab_size = logits.shape[1]
    params = [position.request.params for position in positions]
    numbers = [
        (inverse_temperature(one), one.top_p, one.min_p, one.typical_p, uniform(one.seed, len(position.token_ids)))
        for one, position in zip(params, positions, strict=True)
    ]
    inverse_temperatures, top_p, min_p, typical_p, fraction = upload(numbers, logits.device).T[..., None]
    weights = ((logits - max_logits[:, None]) * inverse_temperatures.float()).exp_().nan_to_num_(0.0, 0.0)

    top_ks = [min(one.top_k or vocab_size, vocab_size) for one in params]
    candidates = None  # the only tokens that the later filters need to rank
    if max(top_ks) < vocab_size:
        highest, candidates = logits.topk(max(top_ks))
        weights.masked_fill_(logits < highest.gather(1, upload(top_ks, logits.device)[:, None] - 1), 0)
    if any(one.top_p < 1 for one in params):
        edge = -_edge(-weights, weights, top_p, candidates)
        weights.masked_fill_((weights < edge) & (top_p < 1), 0)
    weights.masked_fill_(weights < min_p.float(), 0)  # the highest weight is 1
    if any(one.typical_p < 1 for one in params):
        probs = weights / weights.sum(-1, keepdim=True)
        distance = (-probs.log() - torch.special.entr(probs).sum(-1, keepdim=True)).abs_()
        weights.masked_fill_((distance > _edge(distance, weights, typical_p, candidates)) & (typical_p < 1), 0)
        # Rescale, as typical_p may have removed the likeliest token.
        weights = (weights / weights.amax(-1, keepdim=True)).nan_to_num_(0.0)

    mass = _units(weights).cumsum(-1)
    target = (fraction * mass[:, -1:]).long().minimum(mass[:, -1:] - 1)
    return torch.searchsorted(mass, target, right=True).clamp_max(vocab_size - 1)[:, 0]


def _units(weights: torch.Tensor) -> torch.Tensor:
    return (weights * _WEIGHT_UNITS).long()


def _edge(
    keys: torch.Tensor, weights: torch.Tensor, share: torch.Tensor, candidates: torch.Tensor | None
) -> torch.Tensor:
    """Return each row's least key such that the tokens with keys up to it hold `share` of the row's weight."""
    units = _units(weights)
    total = units.sum(-1, keepdim=True)
    if candidates is not None:
        keys, units = keys.gather(1, candidates), units.gather(1, candidates)
        units[:, -1:] += total - units.sum(-1, keepdim=True)  # any other token with weight ties with the last
    rising, order = keys.sort()
    place = torch.searchsorted(units.gather(1, order).cumsum(-1), (share * total).ceil().long())
    return rising.gather(1, place.clamp_max(keys.shape[1] - 1))


class _SparseUpdate:
    """A list of positions in the logits, each with an amount to apply there. It is false while it is empty."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self._indices: list[NDArray[np.int64]] = []  # into the flattened logits
        self._amounts: list[NDArray[np.float64]] = []

    def __bool__(self) -> bool:
        return bool(self._indices)

    def add(self, row: int, token_ids: list[int], amounts: Any) -> None:
        if token_ids:
            self._indices.append(np.array(token_ids, np.int64) + row * self._logits.shape[1])
            self._amounts.append(np.broadcast_to(np.asarray(amounts, np.float64), len(token_ids)))

    def upload(self) -> tuple[torch.Tensor, torch.Tensor]:
        indices, amounts = np.concatenate(self._indices), np.concatenate(self._amounts)
        return upload(indices, self._logits.device), upload(amounts, self._logits.device)
