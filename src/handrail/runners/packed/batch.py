"""A step's works as index tensors. They are views of one array, so a step costs one upload."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.runner import BLOCK_SIZE, Work
from handrail.runners.gpu.images import pieces_of, rope_positions

TILE_TOKENS = 32
LONGEST_DRAFT = 8  # a work of up to this many tokens is decoded, for the kernels' purposes
ZERO_STATE, NO_STATE = -2, -1  # the slots that a sequence's first work reads, and that an unwanted state goes to
_FIELDS = (
    "tokens", "positions", "horizons", "rotary", "wanted", "offsets", "state_sources", "state_targets",
    "slots", "tables", "window_slots", "window_tables",
)  # fmt: skip

_Fields = dict[str, NDArray[np.int64]]
_Placed = Sequence[tuple[Work, int, bool]]  # in the batch's order, each work with its place and whether it goes as rows


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, which attend together."""

    first: int  # place in the batch
    size: int
    start: int  # position in the sequence
    table: int  # where the sequence's blocks begin in `Batch.blocks`
    slot: int | None  # the slot of position 0, if the blocks are adjacent and can be read where they lie


class Span(NamedTuple):
    """Consecutive tokens of one sequence, which take the recurrent layers from one slot's state to another's."""

    first: int
    stop: int
    source: int
    target: int


class Parts(NamedTuple):
    """What takes a call of its own in each layer. A graph's batch has none."""

    chunks: tuple[Chunk, ...] = ()
    window_chunks: tuple[Chunk, ...] = ()  # the same tokens, in the window blocks
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Batch:
    """The tokens before the first chunk are *rows*: one call of the paged kernel serves them all."""

    tokens: torch.Tensor
    positions: torch.Tensor
    horizons: torch.Tensor  # the last position that each token sees: its own, or the last of a bidirectional span
    rotary: torch.Tensor  # the positions as the rotary embedding is told them. With images, maybe [axes, tokens]
    wanted: torch.Tensor  # the tokens that need logits, in the order of the works; then zeros
    offsets: torch.Tensor  # each token's place in its work
    state_sources: torch.Tensor  # for each token, the slot of the state that its work begins from
    state_targets: torch.Tensor  # the slot for the state after each token
    slots: torch.Tensor  # where each token's key and value go
    tables: torch.Tensor  # for each token, where its sequence's blocks begin in `blocks`
    window_slots: torch.Tensor  # the same two, for the layers that have window blocks
    window_tables: torch.Tensor
    blocks: torch.Tensor
    tiles: torch.Tensor  # 0, 1, 2, ...: at least as many as the rows' contexts fill
    parts: Parts
    prefill: bool = False  # the rows include a long work. A hint: a kernel is right either way
    bidirectional: bool = False  # some horizons lie ahead

    @classmethod
    def over(
        cls, buffer: torch.Tensor, size: int, tiles: int, parts: Parts | None = None, prefill: bool = False
    ) -> Self:
        fields = dict(zip(_FIELDS, buffer[: head_length(size)].view(len(_FIELDS), -1)[:, :size], strict=True))
        numbers = torch.arange(tiles, device=buffer.device)
        return cls(**fields, blocks=buffer[head_length(size) :], tiles=numbers, parts=parts or Parts(), prefill=prefill)

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        return self.parts.chunks

    def windowed(self) -> Self:
        """As a layer with window blocks sees it."""
        parts = self.parts._replace(chunks=self.parts.window_chunks)
        return replace(self, slots=self.window_slots, tables=self.window_tables, parts=parts)

    def causal(self) -> Self:
        """As a layer sees it in which no span is bidirectional."""
        return replace(self, horizons=self.positions, bidirectional=False)

    def on(self, device: torch.device) -> Self:
        """For a layer on another device. It needs only what attention reads."""
        names = ("positions", "horizons", "slots", "tables", "offsets", "blocks", "tiles")
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    def slots_at(self, tables: torch.Tensor | int, positions: torch.Tensor) -> torch.Tensor:
        return self.blocks[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class BatchBuilder:
    spare_block: int  # belongs to no sequence: padding writes to it and attends to it
    rope_switch: int | None = None  # see `RotaryTable`
    spare_window_block: int | None = None  # if there are window blocks
    longest_steps: int | None = None  # if there are recurrent layers: a longer work goes through them as spans

    def pack(self, works: Sequence[Work], rows: Sequence[bool], size: int) -> tuple[torch.Tensor, Parts]:
        """The buffer that `Batch.over` reads, on the host, padded to `size` tokens. `rows` has a flag for each work."""
        order = self.order(works, rows)
        firsts = dict(zip(order, accumulate((works[index].size for index in order), initial=0), strict=False))
        placed = [(works[index], firsts[index], rows[index]) for index in order]
        head = np.zeros(head_length(size), np.int64)
        fields = dict(zip(_FIELDS, head.reshape(len(_FIELDS), -1), strict=True))
        for work, first, _ in placed:
            own = slice(first, first + work.size)
            fields["tokens"][own], fields["offsets"][own] = work.tokens, range(work.size)
            positions = range(work.start, work.start + work.size)
            fields["rotary"][own] = fields["positions"][own] = fields["horizons"][own] = positions
            if work.request.image_spans:
                fields["horizons"][own] = _horizons(work)
            if work.request.rope_positions is not None:  # the axes of text agree
                fields["rotary"][own] = rope_positions(work.request, positions.start, positions.stop)[0]
            if self.rope_switch is not None and len(work.token_ids) > self.rope_switch:
                fields["rotary"][own] += self.rope_switch
        ends = ((work, firsts[index] + work.size) for index, work in enumerate(works))
        wanted = [row for work, end in ends for row in range(end - work.logit_rows, end)]
        fields["wanted"][: len(wanted)] = wanted

        blocks, chunks = _pack_blocks(placed, fields, "", self.spare_block, 0)
        parts = Parts(chunks)
        if self.spare_window_block is not None:
            window_blocks, chunks = _pack_blocks(placed, fields, "window_", self.spare_window_block, len(blocks))
            blocks, parts = np.concatenate([blocks, window_blocks]), parts._replace(window_chunks=chunks)
        if self.longest_steps is not None:
            parts = parts._replace(spans=self._pack_states(placed, fields))
        return torch.from_numpy(np.concatenate([head, blocks])), parts

    def order(self, works: Sequence[Work], rows: Sequence[bool]) -> list[int]:
        """The works' indices in the batch's order, in which those with one adapter are neighbours where they can be."""

        def key(index: int) -> tuple[bool, bool, str]:
            adapter = works[index].request.adapter
            return not rows[index], not self.takes_as_steps(works[index]), adapter.digest if adapter else ""

        return sorted(range(len(works)), key=key)

    def takes_as_steps(self, work: Work) -> bool:
        return self.longest_steps is None or work.size <= self.longest_steps

    def _pack_states(self, placed: _Placed, fields: _Fields) -> tuple[Span, ...]:
        sources, targets, spans = fields["state_sources"], fields["state_targets"], list[Span]()
        sources[:], targets[:] = ZERO_STATE, NO_STATE
        for work, first, _ in placed:
            source, last = ZERO_STATE if work.state_source is None else work.state_source, first + work.size
            stops = {first + length - work.start: slot for length, slot in work.state_targets}
            if not spans and self.takes_as_steps(work):
                sources[first:last] = source
                targets[[stop - 1 for stop in stops]] = list(stops.values())
                continue
            stops.setdefault(last, NO_STATE)
            for stop, target in stops.items():
                spans.append(Span(first, stop, source, target))
                first, source = stop, target
        return tuple(spans)


def _pack_blocks(
    placed: _Placed, fields: _Fields, kind: str, spare: int, begin: int
) -> tuple[NDArray[np.int64], tuple[Chunk, ...]]:
    """Fills one kind's slots and tables. Returns its blocks, which are to lie in `Batch.blocks` from `begin` on."""
    tables, positions, blocks, chunks = fields[f"{kind}tables"], fields["positions"], [spare], []
    for work, first, row in placed:
        end = work.start + work.size
        own = list(((kind and work.window_table) or work.block_table)[: -(-end // BLOCK_SIZE)])
        if len(own) * BLOCK_SIZE < end:
            raise ValueError(f"{len(own)} blocks cannot hold {end} tokens")
        tables[first : first + work.size] = len(blocks)
        if not row:
            slot = own[0] * BLOCK_SIZE if own == list(range(own[0], own[0] + len(own))) else None
            chunks.append(Chunk(first, work.size, work.start, begin + len(blocks), slot))
        blocks += own
    flat = np.array(blocks, np.int64)
    fields[f"{kind}slots"][:] = flat[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    tables += begin
    return flat, tuple(chunks)


def head_length(size: int) -> int:
    """Of the buffer before the blocks. Fields begin 16 bytes apart, since Triton compiles anew for each alignment."""
    return len(_FIELDS) * (size + size % 2)


def has_prefill(works: Iterable[Work]) -> bool:
    return any(work.size > LONGEST_DRAFT for work in works)


def tiles_in(work: Work) -> int:
    """How many tiles the contexts of this work's tokens fill, if they go as rows."""
    return sum(horizon // TILE_TOKENS + 1 for horizon in _horizons(work))


def _horizons(work: Work) -> list[int]:
    horizons = list(range(work.start, work.start + work.size))
    for span, _, rows in pieces_of(work.request, work.start, work.stop):
        if span.bidirectional:
            if span.stop > work.stop:
                raise ValueError("a work stops inside a bidirectional span")
            horizons[rows] = [span.stop - 1] * (rows.stop - rows.start)
    return horizons
