"""`penalties` and `drawing` for a batch of rows on a device. Nothing here waits for the device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.request import Request
from handrail.runners.drawing import uniform
from handrail.runners.penalties import banned_tokens

_LARGEST = torch.finfo(torch.float32).max
# Weights are summed as integers: a parallel sum of floats can vary between runs, and can rise at a weight of 0.
_WEIGHT_UNITS = 2.0**32


@dataclass(frozen=True, slots=True)
class Row:
    """What the host works out for one position, while the device is still busy with the logits."""

    request: Request
    token_ids: Sequence[int]
    banned: list[int]
    allowed: NDArray[np.bool_] | None


def row_for(request: Request, history: Sequence[int], vocab_size: int) -> Row:
    banned = banned_tokens(request, history)
    allowed = np.array(request.constraint.allowed()) if request.constraint else None
    # On CUDA an index out of range ends every request, and the process's use of the GPU with them.
    if any(not 0 <= token < vocab_size for token in (*banned, *request.params.logit_bias)):
        raise IndexError(f"A token id is outside the vocabulary of {vocab_size}.")
    if allowed is not None and allowed.shape != (vocab_size,):
        raise IndexError(f"The grammar's mask does not fit the vocabulary of {vocab_size}.")
    return Row(request, history, banned, allowed)


def upload(values: Any, like: torch.Tensor) -> torch.Tensor:
    """Integers and floats go as 64 bits."""
    return torch.from_numpy(np.asarray(values)).to(like.device, non_blocking=True)


def penalise_rows(logits: torch.Tensor, rows: Sequence[Row]) -> None:
    """In place, and in the host's order. Within a kind of change no entry comes twice."""
    biases, repeats, uses, bans = (_Entries(logits) for _ in range(4))
    for index, row in enumerate(rows):
        sampling = row.request.params
        biases.add(index, list(sampling.logit_bias), list(sampling.logit_bias.values()))
        if sampling.repetition_penalty != 1:
            repeats.add(index, list(set(row.token_ids)), sampling.repetition_penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = Counter(row.token_ids[len(row.request.prompt_token_ids) :])
            amounts = np.array(list(counts.values())) * sampling.frequency_penalty + sampling.presence_penalty
            uses.add(index, list(counts), amounts)
        bans.add(index, row.banned, 0)
    flat = logits.view(-1)
    if entries := biases.uploaded():
        flat[entries[0]] += entries[1].float()
    if entries := repeats.uploaded():
        values, penalty = flat[entries[0]].double(), entries[1]
        flat[entries[0]] = (
            torch.where(values < 0, values * penalty, values / penalty).clamp(-_LARGEST, _LARGEST).float()
        )
    if entries := uses.uploaded():
        flat[entries[0]] -= entries[1].float()
    if entries := bans.uploaded():
        flat.index_fill_(0, entries[0], -torch.inf)
    if masks := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}:
        at = upload(list(masks), logits)
        logits[at] = logits[at].masked_fill_(~upload(list(masks.values()), logits), -torch.inf)


def draw_rows(logits: torch.Tensor, best: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """`best` is each row's highest logit. A row where it is not finite gets some token, which the caller discards."""
    size = logits.shape[1]
    samplings = [row.request.params for row in rows]
    ranks = [min(sampling.top_k or size, size) for sampling in samplings]
    numbers = [
        (
            min(max(1 / it.temperature, 1e-30), 1e30),
            it.top_p,
            it.min_p,
            it.typical_p,
            uniform(it.seed, len(row.token_ids)),
        )
        for it, row in zip(samplings, rows, strict=True)
    ]
    coldness, top_p, min_p, typical_p, fraction = upload(numbers, logits).T[..., None]
    weights = ((logits - best[:, None]) * coldness.float()).exp_().nan_to_num_(0.0, 0.0)
    if limited := [rank for rank in ranks if rank < size]:
        rank = upload(ranks, logits)[:, None]
        edge = logits.topk(max(limited)).values.gather(1, rank.clamp_max(max(limited)) - 1)
        weights.masked_fill_((logits < edge) & (rank < size), 0)
    if any(sampling.top_p < 1 for sampling in samplings):
        falling = weights.sort(descending=True).values
        weights.masked_fill_((weights < falling.gather(1, _reaching(falling, top_p))) & (top_p < 1), 0)
    weights.masked_fill_(weights < min_p.float(), 0)  # the highest weight is 1
    if any(sampling.typical_p < 1 for sampling in samplings):
        chances = weights / weights.sum(-1, keepdim=True)
        distance = (-chances.log() - torch.special.entr(chances).sum(-1, keepdim=True)).abs_()
        nearest, order = distance.sort()
        edge = nearest.gather(1, _reaching(weights.gather(1, order), typical_p))
        weights.masked_fill_((distance > edge) & (typical_p < 1), 0)
        weights = (weights / weights.amax(-1, keepdim=True)).nan_to_num_(0.0)  # the likeliest may be gone
    mass = _mass(weights)
    target = (fraction * mass[:, -1:]).long().minimum(mass[:, -1:] - 1)
    return torch.searchsorted(mass, target, right=True).clamp_max(size - 1)[:, 0]


def _mass(weights: torch.Tensor) -> torch.Tensor:
    return (weights * _WEIGHT_UNITS).long().cumsum(-1)


def _reaching(weights: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """For each row, the first place at which the running sum reaches that share of the total."""
    mass = _mass(weights)
    return torch.searchsorted(mass, (share * mass[:, -1:]).ceil().long()).clamp_max(weights.shape[1] - 1)


class _Entries:
    """Scattered logits, each with an amount."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self._places: list[NDArray[np.int64]] = []
        self._amounts: list[NDArray[np.float64]] = []

    def add(self, row: int, tokens: list[int], amounts: Any) -> None:
        if tokens:
            self._places.append(np.array(tokens, np.int64) + row * self._logits.shape[1])
            self._amounts.append(np.broadcast_to(np.asarray(amounts, np.float64), len(tokens)))

    def uploaded(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not self._places:
            return None
        return upload(np.concatenate(self._places), self._logits), upload(np.concatenate(self._amounts), self._logits)
