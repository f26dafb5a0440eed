"""Packs a step's works into index tensors. They are views of one array, so a step costs one upload.

Attention takes a work either as *rows*, which one call of the paged kernel serves together, or as a *chunk*, which is a
call of its own. In the same way, the recurrent layers take a work either as *steps* or as recurrent chunks.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.runner import BLOCK_SIZE, PENDING, Work
from handrail.runners.gpu.images import pieces_of, rope_positions
from handrail.runners.sampling.device import Sampled

TILE_TOKENS = 32
LONGEST_DRAFT = 8  # the kernels treat a work of up to this many tokens as decoding, and a longer one as prefill
ZERO_STATE, NO_STATE = -2, -1  # the slots that a sequence's first work reads, and that an unwanted state goes to
_FIELDS = (
    "tokens", "positions", "last_visible", "rotary", "wanted", "offsets", "sizes", "state_sources", "state_targets",
    "slots", "tables", "window_slots", "window_tables",
)  # fmt: skip

_Fields = dict[str, NDArray[np.int64]]
_Placed = Sequence[tuple[Work, int, bool]]  # in the batch's order, each work with its place and whether it goes as rows


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, whose attention is one call of torch's own."""

    first: int  # place in the batch
    size: int
    start: int  # position in the sequence
    table: int  # where the sequence's blocks begin in `Batch.blocks`
    slot: int | None  # the slot of position 0, if the blocks are adjacent and can be read where they lie


class RecurrentChunk(NamedTuple):
    """Consecutive tokens of one sequence, which go through a recurrent layer in one call.

    The call starts from the state in the slot `source`, and leaves the new state in the slot `target`.
    """

    first: int
    stop: int
    source: int
    target: int


class Parts(NamedTuple):
    """The parts of a batch that each take a call of their own in every layer. A graph's batch has none."""

    chunks: tuple[Chunk, ...] = ()
    window_chunks: tuple[Chunk, ...] = ()  # the same tokens, in the window blocks
    recurrent_chunks: tuple[RecurrentChunk, ...] = ()


@dataclass(frozen=True)
class Batch:
    """The index tensors of one step. The tokens that go as rows come first, and the chunks follow."""

    tokens: torch.Tensor
    positions: torch.Tensor
    last_visible: torch.Tensor  # the last position that each token sees: its own, or a bidirectional image's last
    rotary: torch.Tensor  # the positions as the rotary embedding is told them. With images, maybe [axes, tokens]
    wanted: torch.Tensor  # the tokens that need logits, in the order of the works; then zeros
    offsets: torch.Tensor  # each token's place in its work
    sizes: torch.Tensor  # the size of each token's work; 0 for padding
    state_sources: torch.Tensor  # for each token, the slot of the state that its work begins from
    state_targets: torch.Tensor  # the slot for the state after each token
    slots: torch.Tensor  # where each token's key and value go
    tables: torch.Tensor  # for each token, where its sequence's blocks begin in `blocks`
    window_slots: torch.Tensor  # `slots` and `tables` for the layers that have window blocks
    window_tables: torch.Tensor
    blocks: torch.Tensor
    tiles: torch.Tensor  # 0, 1, 2, ...: a number for each tile of the rows' contexts, and perhaps spare ones
    parts: Parts
    prefill: bool = False  # whether the rows include a long work, which affects only a kernel's speed
    bidirectional: bool = False  # whether some token sees positions after its own

    @classmethod
    def over(
        cls, buffer: torch.Tensor, size: int, tiles: int, parts: Parts | None = None, prefill: bool = False
    ) -> Self:
        """Return a batch of `size` tokens whose tensors are views of `buffer`, which `BatchBuilder.pack` lays out."""
        fields = dict(zip(_FIELDS, buffer[: head_length(size)].view(len(_FIELDS), -1)[:, :size], strict=True))
        numbers = torch.arange(tiles, device=buffer.device)
        return cls(**fields, blocks=buffer[head_length(size) :], tiles=numbers, parts=parts or Parts(), prefill=prefill)

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        return self.parts.chunks

    def feed(self, sampled: Sampled | None) -> None:
        """Put the tokens that the step before sampled in the places that `BatchBuilder.pack` marked with their rows."""
        if sampled:
            torch.where(self.tokens < 0, sampled.tokens[(~self.tokens).clamp_min(0)], self.tokens, out=self.tokens)

    def windowed(self) -> Self:
        """Return the batch for a sliding layer, which keeps its keys and values in window blocks."""
        parts = self.parts._replace(chunks=self.parts.window_chunks)
        return replace(self, slots=self.window_slots, tables=self.window_tables, parts=parts)

    def causal(self) -> Self:
        """Return the batch for a layer in which no token sees a later one, even within an image."""
        return replace(self, last_visible=self.positions, bidirectional=False)

    def on(self, device: torch.device) -> Self:
        """Return the batch for a layer on another device. Only the tensors that attention reads are copied there."""
        names = ("positions", "last_visible", "slots", "tables", "offsets", "sizes", "blocks", "tiles")
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    def slots_at(self, tables: torch.Tensor | int, positions: torch.Tensor) -> torch.Tensor:
        """Return the cache slots of these positions, in the sequences whose blocks begin at `tables`."""
        return self.blocks[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class BatchBuilder:
    """Lays out a step's works in the buffer that a `Batch` reads."""

    spare_block: int  # belongs to no sequence: padding writes to it and attends to it
    rope_switch: int | None = None  # see `RotaryTable`
    spare_window_block: int | None = None  # if there are window blocks
    longest_steps: int | None = None  # if there are recurrent layers: a longer work goes through them in chunks

    def pack(
        self, works: Sequence[Work], rows: Sequence[bool], size: int, sampled: Sampled | None = None
    ) -> tuple[torch.Tensor, Parts]:
        """Return the host buffer for `Batch.over`, padded to `size` tokens, and the batch's chunks.

        `rows` says for each work whether attention takes it as rows. With `sampled`, call `Batch.feed` afterwards.
        """
        order = self.order(works, rows)
        sizes = np.array([works[index].size for index in order], np.int64)
        ends = sizes.cumsum()
        firsts = ends - sizes
        placed = [(works[index], first, rows[index]) for index, first in zip(order, firsts.tolist(), strict=True)]
        head = np.zeros(head_length(size), np.int64)
        fields = dict(zip(_FIELDS, head.reshape(len(_FIELDS), -1), strict=True))
        tokens, starts = list[int](), np.array([work.start for work, _, _ in placed], np.int64)
        for work, _, _ in placed:
            tokens += work.tokens
            if sampled and tokens[-1] == PENDING:
                tokens[-1] = ~sampled.rows.get(work.sequence, 0)  # a work that failed has no row, and is dropped
        real = slice(len(tokens))
        fields["tokens"][real], fields["sizes"][real] = tokens, sizes.repeat(sizes)
        fields["offsets"][real] = offsets = np.arange(len(tokens)) - firsts.repeat(sizes)
        positions = offsets + starts.repeat(sizes)
        fields["rotary"][real] = fields["positions"][real] = fields["last_visible"][real] = positions
        for work, first, _ in placed:
            if work.request.image_spans or work.request.rope_positions is not None or self.rope_switch is not None:
                self._shift_positions(work, fields, slice(first, first + work.size))
        end_of = dict(zip(order, ends.tolist(), strict=True))
        wanted = [row for at, work in enumerate(works) for row in range(end_of[at] - work.logit_rows, end_of[at])]
        fields["wanted"][: len(wanted)] = wanted

        counts = (-(-(starts + sizes) // BLOCK_SIZE)).tolist()
        blocks, chunks = _pack_blocks(placed, sizes, counts, fields, "", self.spare_block, 0)
        parts = Parts(chunks)
        if self.spare_window_block is not None:
            more, chunks = _pack_blocks(placed, sizes, counts, fields, "window_", self.spare_window_block, len(blocks))
            blocks, parts = np.concatenate([blocks, more]), parts._replace(window_chunks=chunks)
        if self.longest_steps is not None:
            parts = parts._replace(recurrent_chunks=self._pack_states(placed, fields))
        return torch.from_numpy(np.concatenate([head, blocks])), parts

    def _shift_positions(self, work: Work, fields: _Fields, own: slice) -> None:
        """Apply what images and LongRoPE do to the positions of a work, whose tokens lie at `own`."""
        if work.request.image_spans:
            fields["last_visible"][own] = _last_visible(work)
        if work.request.rope_positions is not None:  # the axes of text agree
            fields["rotary"][own] = rope_positions(work.request, work.start, work.start + work.size)[0]
        if self.rope_switch is not None and len(work.token_ids) > self.rope_switch:
            fields["rotary"][own] += self.rope_switch

    def order(self, works: Sequence[Work], rows: Sequence[bool]) -> list[int]:
        """Return the works' indices in the batch's order: rows before chunks, then steps first, then by adapter."""

        def key(index: int) -> tuple[bool, bool, str]:
            adapter = works[index].request.adapter
            return not rows[index], not self.takes_as_steps(works[index]), adapter.digest if adapter else ""

        alike = all(rows) and self.longest_steps is None and not any(work.request.adapter for work in works)
        return list(range(len(works))) if alike else sorted(range(len(works)), key=key)

    def takes_as_steps(self, work: Work) -> bool:
        return self.longest_steps is None or work.size <= self.longest_steps

    def _pack_states(self, placed: _Placed, fields: _Fields) -> tuple[RecurrentChunk, ...]:
        """Fill in the slots of state for the tokens that go as steps, and return the other tokens' chunks."""
        sources, targets, chunks = fields["state_sources"], fields["state_targets"], list[RecurrentChunk]()
        sources[:], targets[:] = ZERO_STATE, NO_STATE
        for work, first, _ in placed:
            source, last = ZERO_STATE if work.state_source is None else work.state_source, first + work.size
            stops = {first + length - work.start: slot for length, slot in work.state_targets}
            if not chunks and self.takes_as_steps(work):
                sources[first:last] = source
                for stop, target in stops.items():
                    targets[stop - 1] = target
                continue
            stops.setdefault(last, NO_STATE)
            for stop, target in stops.items():
                chunks.append(RecurrentChunk(first, stop, source, target))
                first, source = stop, target
        return tuple(chunks)


def _pack_blocks(
    placed: _Placed, sizes: NDArray[np.int64], counts: list[int], fields: _Fields, kind: str, spare: int, begin: int
) -> tuple[NDArray[np.int64], tuple[Chunk, ...]]:
    """Fill in the slots and tables of the full blocks, or of the window blocks if `kind` is "window_".

    `sizes` has each work's tokens, and `counts` the blocks that its context fills. Return the blocks' numbers, which
    must lie in `Batch.blocks` from `begin` on, and the works that go as chunks.
    """
    blocks, places, chunks = array("q", [spare]), [], []
    for (work, first, row), count in zip(placed, counts, strict=True):
        own = ((kind and work.window_table) or work.block_table)[:count]
        if len(own) < count:
            raise ValueError(f"{len(own)} blocks cannot hold {work.start + work.size} tokens")
        places.append(len(blocks))
        if not row:
            slot = own[0] * BLOCK_SIZE if list(own) == list(range(own[0], own[0] + count)) else None
            chunks.append(Chunk(first, work.size, work.start, begin + len(blocks), slot))
        blocks.extend(own)
    flat, tables, positions = np.asarray(blocks), fields[f"{kind}tables"], fields["positions"]
    tables[: sizes.sum()] = np.array(places, np.int64).repeat(sizes)
    fields[f"{kind}slots"][:] = flat[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    tables += begin
    return flat, tuple(chunks)


def head_length(size: int) -> int:
    """Return the length of the part of the buffer that comes before the blocks, for `size` tokens.

    Every field is aligned to 16 bytes, since Triton compiles a kernel anew for each alignment.
    """
    return len(_FIELDS) * (size + size % 2)


def has_prefill(works: Iterable[Work]) -> bool:
    return any(work.size > LONGEST_DRAFT for work in works)


def tiles_in(work: Work) -> int:
    """Return how many tiles the contexts of this work's tokens fill, if they go as rows."""
    return sum(last_seen // TILE_TOKENS + 1 for last_seen in _last_visible(work))


def _last_visible(work: Work) -> list[int]:
    """Return the last position that each of the work's tokens attends to."""
    last_visible = list(range(work.start, work.start + work.size))
    for span, _, rows in pieces_of(work.request, work.start, work.stop):
        if span.bidirectional:
            if span.stop > work.stop:
                raise ValueError("a work stops inside a bidirectional span")
            last_visible[rows] = [span.stop - 1] * (rows.stop - rows.start)
    return last_visible
