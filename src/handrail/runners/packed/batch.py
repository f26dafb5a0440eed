"""A step's works as index tensors. They are views of one array, so a step costs one upload."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch

from handrail.core.runner import BLOCK_SIZE, Work

TILE_TOKENS = 32
LONGEST_DRAFT = 8  # a work of up to this many tokens is decoded, for the kernels' purposes
_FIELDS = 7


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, which attend together."""

    first: int  # place in the batch
    size: int
    start: int  # position in the sequence
    table: int  # where the sequence's blocks begin in `Batch.blocks`
    slot: int | None  # the slot of position 0, if the blocks are adjacent and can be read where they lie


@dataclass(frozen=True)
class Batch:
    """The tokens before the first chunk are *rows*: one call of the paged kernel serves them all."""

    tokens: torch.Tensor
    positions: torch.Tensor
    rotary: torch.Tensor  # the positions as the model's rotary embedding is told them
    slots: torch.Tensor  # where each token's key and value go
    tables: torch.Tensor  # for each token, where its sequence's blocks begin in `blocks`
    wanted: torch.Tensor  # the tokens that need logits, in the order of the works; then zeros
    offsets: torch.Tensor  # each token's place in its work
    blocks: torch.Tensor
    tiles: torch.Tensor  # 0, 1, 2, ...: at least as many as the rows' contexts fill
    chunks: tuple[Chunk, ...] = ()
    prefill: bool = False  # the rows include a long work. A hint: a kernel is right either way

    @classmethod
    def over(
        cls, buffer: torch.Tensor, size: int, tiles: int, chunks: tuple[Chunk, ...] = (), prefill: bool = False
    ) -> Self:
        fields = buffer[: head_length(size)].view(_FIELDS, -1)[:, :size]
        tokens, positions, rotary, slots, tables, wanted, offsets = fields
        blocks = buffer[head_length(size) :]
        numbers = torch.arange(tiles, device=buffer.device)
        return cls(tokens, positions, rotary, slots, tables, wanted, offsets, blocks, numbers, chunks, prefill)

    def on(self, device: torch.device) -> Self:
        """For a layer on another device. It needs only what attention reads."""
        names = ("positions", "slots", "tables", "offsets", "blocks", "tiles")
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    def slots_at(self, tables: torch.Tensor | int, positions: torch.Tensor) -> torch.Tensor:
        return self.blocks[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class BatchBuilder:
    spare_block: int  # belongs to no sequence: padding writes to it and attends to it
    rope_switch: int | None = None  # see `RotaryTable`

    def pack(self, works: Sequence[Work], rows: Sequence[bool], size: int) -> tuple[torch.Tensor, tuple[Chunk, ...]]:
        """The buffer that `Batch.over` reads, on the host, padded to `size` tokens. `rows` has a flag for each work."""
        order = sorted(range(len(works)), key=lambda index: not rows[index])
        firsts = dict(zip(order, accumulate((works[index].size for index in order), initial=0), strict=False))
        fields = np.zeros(head_length(size), np.int64).reshape(_FIELDS, -1)
        tokens, positions, rotary, _, tables, _, offsets = fields
        blocks, wanted, chunks = [self.spare_block], list[int](), []
        for index, work in enumerate(works):
            first, last, end = firsts[index], firsts[index] + work.size, work.start + work.size
            own = list(work.block_table[: -(-end // BLOCK_SIZE)])
            if len(own) * BLOCK_SIZE < end:
                raise ValueError(f"{len(own)} blocks cannot hold {end} tokens")
            tokens[first:last] = work.tokens
            rotary[first:last] = positions[first:last] = range(work.start, end)
            if self.rope_switch is not None and len(work.token_ids) > self.rope_switch:
                rotary[first:last] += self.rope_switch
            tables[first:last] = len(blocks)
            offsets[first:last] = range(work.size)
            wanted += range(last - work.logit_rows, last)
            if not rows[index]:
                adjacent = own == list(range(own[0], own[0] + len(own)))
                chunks.append(
                    Chunk(first, work.size, work.start, len(blocks), own[0] * BLOCK_SIZE if adjacent else None)
                )
            blocks += own
        flat = np.array(blocks, np.int64)
        fields[3] = flat[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        fields[5, : len(wanted)] = wanted
        return torch.from_numpy(np.concatenate([fields.ravel(), flat])), tuple(chunks)


def head_length(size: int) -> int:
    """Of the buffer before the blocks. Fields begin 16 bytes apart, since Triton compiles anew for each alignment."""
    return _FIELDS * (size + size % 2)


def has_prefill(works: Iterable[Work]) -> bool:
    return any(work.size > LONGEST_DRAFT for work in works)


def tiles_in(work: Work) -> int:
    """How many tiles the contexts of this work's tokens fill, if they go as rows."""
    return sum(position // TILE_TOKENS + 1 for position in range(work.start, work.start + work.size))
