"""The sampler's arithmetic in torch. Nothing here waits for the device, or branches on a value that it holds.

Rows go in slabs, so that the temporaries as wide as the vocabulary do not grow with the batch.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.engine_request import EngineRequest
from handrail.planning.step_memory import LIGHT_SLAB_ROWS, SLAB_ROWS
from handrail.runners.sampling.device_draws import needs_sort, random_sample
from handrail.runners.sampling.sampler import (
    MAX_LOGIT,
    MIN_LOGPROB,
    banned_token_ids,
    needs_logprobs,
    repeatable_ids,
    uniform,
)
from handrail.runners.transfers import upload


@dataclass(slots=True)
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
        if (named := [*banned, *request.params.logit_bias]) and not 0 <= min(named) <= max(named) < vocab_size:
            raise IndexError(f"A token id is outside the vocabulary of {vocab_size}.")
        if allowed is not None and allowed.shape != (vocab_size,):
            raise IndexError(f"The grammar's mask does not fit the vocabulary of {vocab_size}.")
        return cls(request, token_ids, banned, allowed)

    @property
    def has_penalties(self) -> bool:
        """Whether a bias, a penalty, a ban or a grammar changes the row's logits."""
        params = self.request.params
        penalties = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        return bool(penalties or params.logit_bias or self.banned) or self.allowed is not None


def sample_positions(logits: torch.Tensor, positions: Sequence[Position]) -> torch.Tensor:
    """Sample a token from each row of `logits`, which may be in 16 bits, and return a table with a row for each.

    Its columns are the token and the highest logit. If any request needs logprobs, `logprob_columns` follow, which are
    zeros in the other rows. The token is inside the vocabulary even if the highest logit is not finite.
    """
    vocab_size = logits.shape[1]
    max_logits, tokens = logits.max(-1)
    max_logits = max_logits.float()
    # Rows that need the same work share their slabs, so that none pays for another's penalties or sort.
    groups: dict[tuple[bool, bool, bool, bool], list[int]] = {}
    for row, position in enumerate(positions):
        params = position.request.params
        if not params.greedy:
            kind = (position.has_penalties, True, needs_sort(params, vocab_size), 0 < params.top_k < vocab_size)
            groups.setdefault(kind, []).append(row)
        elif position.has_penalties:
            groups.setdefault((True, False, False, False), []).append(row)
    for (has_penalties, is_random, sorts, _), rows in groups.items():
        for at, own in _slabs(rows, SLAB_ROWS if has_penalties or sorts else LIGHT_SLAB_ROWS, logits.device):
            slab, chosen = logits[at], [positions[row] for row in own]
            if has_penalties:
                slab = slab.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
                _apply_penalties(slab, chosen)
                max_logits[at], tokens[at] = slab.max(-1)
            if is_random:
                fractions = [uniform(each.request.params.seed, len(each.token_ids)) for each in chosen]
                tokens[at] = random_sample(slab, max_logits[at], [each.request.params for each in chosen], fractions)
            del slab
    table = torch.stack([tokens.double(), max_logits.double()], dim=1)
    if scored := [row for row, position in enumerate(positions) if needs_logprobs(position.request.params)]:
        num_top_tokens = max(positions[row].request.params.top_n_tokens for row in scored)
        table = torch.cat([table, _scores(logits, tokens, num_top_tokens, scored)], dim=1)
    return table


def score_rows(logits: torch.Tensor, tokens: torch.Tensor, num_top_tokens: int) -> torch.Tensor:
    """Return the `logprob_columns` of each row of `logits`, which may be in 16 bits, and its token."""
    return _scores(logits, tokens, num_top_tokens, range(len(logits)))


def _scores(logits: torch.Tensor, tokens: torch.Tensor, num_top_tokens: int, rows: Sequence[int]) -> torch.Tensor:
    """Return a table that has the `logprob_columns` of `rows`, and zeros in the other rows."""
    table = logits.new_zeros(len(logits), 1 + 2 * min(num_top_tokens, logits.shape[1]), dtype=torch.double)
    for at, _ in _slabs(rows, SLAB_ROWS, logits.device):
        table[at] = logprob_columns(log_softmax(logits[at]), tokens[at], num_top_tokens)
    return table


def _slabs(
    rows: Sequence[int], size: int, device: torch.device
) -> Iterator[tuple[slice | torch.Tensor, Sequence[int]]]:
    """Cut rising `rows` into slabs, and yield each one's index with its rows. Adjacent rows need no copy."""
    for first in range(0, len(rows), size):
        own = rows[first : first + size]
        yield slice(own[0], own[-1] + 1) if own[-1] - own[0] < len(own) else upload(own, device), own


def logprob_columns(logprobs: torch.Tensor, tokens: torch.Tensor, num_top_tokens: int) -> torch.Tensor:
    """Return a table whose rows hold the token's logprob, then the top tokens' ids, then the top tokens' logprobs."""
    top = logprobs.topk(min(num_top_tokens, logprobs.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None]).double(), top.indices.double(), top.values.double()], dim=1)


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).clamp_min_(MIN_LOGPROB)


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
