"""The bookkeeping of a runner's cache: which KV blocks, window blocks and recurrent states each sequence holds.

A window block holds the keys and values of sliding-window layers, and is released once the window has passed it. A
state is the memory of all recurrent layers at one position. A snapshot is a state kept in the prefix cache.
"""

import sys
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from handrail.core.engine_request import EngineRequest, ImageSpan
from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities, Work, blocks_for, sequences_with_states
from handrail.core.settings import Settings
from handrail.engine.block_pool import Block, BlockPool, PrefixMatch
from handrail.engine.cache_keys import CacheKeys
from handrail.engine.slot_pool import SlotPool, Tail

# Two prompts must share this many uncached tokens before one keeps a snapshot for the other, or waits for it.
WORTH_SHARING = 4
_PREFIX_CACHE_TOKENS = 8192
_TOKENS_PER_SNAPSHOT = 256  # one snapshot may be kept for each this many of `prefix_cache_tokens`
_MIN_SNAPSHOTS = 8


@dataclass(eq=False, slots=True)
class Allocation:
    """The KV blocks and recurrent states that one sequence holds in a runner's cache."""

    sequence: int
    request: EngineRequest
    token_ids: list[int]  # the sequence's own list, which grows
    num_computed_tokens: int = 0
    long: bool = False  # whether it was past the runner's `rope_switch` when it started
    block_table: list[Block] = field(default_factory=list)
    # Window block ids, keyed and ordered by index in the block table.
    window_blocks: dict[int, int] = field(default_factory=dict)
    # Both tables as a `Work` has them, kept up to date so that a step costs the same however long the sequence is.
    block_ids: "array[int]" = field(default_factory=lambda: array("q"))
    window_ids: "array[int]" = field(default_factory=lambda: array("q"))
    state: int | None = None  # the slot of the state after the computed tokens
    # The state slots that the current step fills, keyed by sequence length.
    next_states: dict[int, int] = field(default_factory=dict)
    snapshot_lengths: set[int] = field(default_factory=set)  # where another prompt is likely to branch off
    copy_source: Block | None = None  # a partly matching block, held until the first step has copied it
    window_copy_source: int | None = None
    first_own_block: Block | None = None  # the first cached block that it has computed since it started
    cache_keys: CacheKeys = field(init=False)

    def __post_init__(self) -> None:
        self.cache_keys = CacheKeys(self.request, self.token_ids)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def cache_scope(self) -> Hashable:
        """Return the cache salt and the adapter's digest. Sequences share a prefix only if both are equal."""
        return self.request.cache_salt, self.request.adapter and self.request.adapter.digest

    @property
    def next_span(self) -> ImageSpan | None:
        """Return the first bidirectional image span that has more than one token left to compute, or None.

        A step must feed all of that span's remaining tokens, or none of them.
        """
        if not self.request.image_spans:
            return None
        spans = (span for span in self.request.image_spans if span.bidirectional)
        return next((span for span in spans if span.stop > max(self.num_computed_tokens, span.start) + 1), None)

    @property
    def min_step_size(self) -> int:
        span = self.next_span
        return span.stop - self.num_computed_tokens if span and span.start <= self.num_computed_tokens else 1


class CacheManager:
    """The allocator of each sequence's KV blocks, window blocks and recurrent states.

    A sequence gets KV blocks for all of its tokens when it starts, and takes window blocks and states step by step. A
    state that may be needed again is never overwritten, so keeping a snapshot or undoing a draft needs no copy.
    """

    def __init__(self, capabilities: RunnerCapabilities, settings: Settings, has_draft_model: bool = False) -> None:
        # A draft model adds its tokens after `reserve`, and undoing them needs the old state.
        self._overwrites = capabilities.overwrites_states and not has_draft_model
        self._paged, self._prefix_cache = capabilities.paged, settings.prefix_cache
        self._window = capabilities.sliding_window if capabilities.num_window_blocks else 0
        self._rope_switch = capabilities.rope_switch or sys.maxsize
        self._recurrent = capabilities.num_states > 0
        kept = settings.prefix_cache_tokens or (
            capabilities.num_blocks * BLOCK_SIZE if capabilities.cache_reserved else _PREFIX_CACHE_TOKENS
        )
        self.windows = SlotPool(capabilities.num_window_blocks, blocks_for(kept))
        snapshots = min(max(_MIN_SNAPSHOTS, kept // _TOKENS_PER_SNAPSHOT), capabilities.num_states // 2)
        self.states = SlotPool(capabilities.num_states, snapshots)
        max_idle_blocks = blocks_for(kept) if settings.prefix_cache else 0
        self.blocks = BlockPool(capabilities.num_blocks, max_idle_blocks, attachments=(self.windows, self.states))
        with_states = sequences_with_states(capabilities.num_states)
        self.max_sequences = with_states if self._recurrent else capabilities.num_blocks
        self._started: set[Allocation] = set()

    def shares(self, request: EngineRequest) -> bool:
        """Return whether the request uses the prefix cache.

        Scored labels share their prompt even if the cache is off.
        """
        return self.is_paged(request) and (self._prefix_cache or request.task == "score")

    def is_paged(self, request: EngineRequest) -> bool:
        """Return whether the request's keys and values are in its blocks. If not, the blocks only count its size."""
        return self._paged and request.image_inputs is None

    def fits(self, span: ImageSpan) -> bool:
        """Return whether a sequence that runs alone would have enough window blocks to feed `span` in one step."""
        return not self._window or blocks_for(span.stop) - self._first_window_block(span.start) < self.windows.num_slots

    def match(self, allocation: Allocation, stop: int = -1) -> PrefixMatch:
        """Return the longest cached prefix of the sequence's first `stop` tokens.

        The default leaves out the last token, which must always be fed to get its logits.
        """
        if not self.shares(allocation.request):
            return PrefixMatch()
        return self.blocks.match(allocation.cache_keys[:stop], (allocation.cache_scope, self._is_long(allocation)))

    def resumable(self, match: PrefixMatch) -> PrefixMatch:
        """Shorten `match` to the longest prefix from which a sequence can continue.

        Sliding layers need the prefix's last window to be cached, and recurrent layers need a snapshot at its end.
        """
        if not self._window and not self._recurrent:
            return match
        blocks = [*match.shared, match.source] if match.source else match.shared
        best, gap = 0, -1
        for place, block in enumerate(blocks):
            start = place * BLOCK_SIZE
            matched = block.token_ids[: match.length - start]
            if self._window and not self.windows.attached(block):
                gap = place
            tails = self.states.attached(block.parent) if self._recurrent else [matched]
            length = start + max((len(tail) for tail in tails if matched[: len(tail)] == tail), default=0)
            if length > start and gap < min(place, self._first_window_block(length)):
                best = length
        whole, part = divmod(best, BLOCK_SIZE)
        return PrefixMatch(blocks[:whole], blocks[whole] if part else None, best)

    def start(self, allocation: Allocation, match: PrefixMatch) -> bool:
        """Give a sequence the resumable part of `match`, and new blocks for its other tokens.

        Return False if there is no room.
        """
        branch, match = match.length, self.resumable(match)
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        needed = blocks_for(len(allocation.token_ids)) - sum(block.ref_count > 0 for block in match.shared)
        spare = self.blocks.num_free_blocks - needed - len(self._started)
        if self._window:
            owed = sum(self._missing_window_blocks(each) for each in (allocation, *self._started))
            spare = min(spare, self.windows.num_free_slots - owed - len(self._started))
        # Other sequences' drafts may hold the spare states.
        has_states = not self._recurrent or self._num_spare_states() >= 2
        if spare < 0 or not has_states or len(self._started) == self.max_sequences:
            return False
        if match.source and not spare:
            match = self.resumable(PrefixMatch(match.shared, None, len(match.shared) * BLOCK_SIZE))
        self._started.add(allocation)
        allocation.long = self._is_long(allocation)
        self._resume(allocation, match)
        if self._recurrent and self.shares(allocation.request):
            allocation.snapshot_lengths = _likely_branches(allocation.request)
            allocation.snapshot_lengths |= {branch} if branch >= match.length + WORTH_SHARING else set()
        return self._make_room(allocation, 1)

    def is_outgrown(self, allocation: Allocation) -> bool:
        """Return whether the sequence has passed `rope_switch` since it started, so that its keys are stale."""
        return allocation.long != self._is_long(allocation)

    def make_room(self, allocation: Allocation) -> bool:
        """Allocate blocks for all of the sequence's tokens and for its smallest step. Return whether that succeeded."""
        return self._make_room(allocation, allocation.min_step_size)

    def reserve(self, allocation: Allocation, size: int, num_draft_tokens: int = 0) -> tuple[int, int]:
        """Reserve room for one step that feeds `size` tokens and then a draft. Return how many of each got room."""
        if not allocation.long:
            num_draft_tokens = min(num_draft_tokens, max(0, self._rope_switch - len(allocation.token_ids)))
        start, wanted = allocation.num_computed_tokens, size + num_draft_tokens
        if not self._allocate_blocks(allocation, start + wanted):
            wanted = size
        fed = self._allocate_window(allocation, wanted)
        size = min(size, fed)
        if self._recurrent:
            fed = self._allocate_states(allocation, size, fed)
        return size, fed - size

    def work(self, allocation: Allocation, size: int, draft: Sequence[int] = (), score: bool = False) -> Work:
        """Build the `Work` that feeds the next `size` tokens and `draft`.

        The caller must have reserved room for them.
        """
        start, block_table, window_table = allocation.num_computed_tokens, allocation.block_ids, allocation.window_ids
        first, end = start // BLOCK_SIZE, start + size + len(draft)
        source, window_source = allocation.copy_source, allocation.window_copy_source
        targets = allocation.next_states
        return Work(
            sequence=allocation.sequence,
            request=allocation.request,
            token_ids=allocation.token_ids,
            start=start,
            stop=start + size,
            block_table=block_table[:],
            draft=tuple(draft),
            copy=(source.id, block_table[first]) if source else None,
            score=score,
            window_table=window_table[:],
            window_copy=None if window_source is None else (window_source, window_table[first]),
            state_source=allocation.state,
            state_targets=tuple(sorted(target for target in targets.items() if target[0] <= end)) if targets else (),
        )

    def advance(self, allocation: Allocation, computed: int) -> None:
        """Record that the first `computed` tokens are now in the cache, and release what only the step needed."""
        self._release_copy_sources(allocation)
        if self.shares(allocation.request):
            self._cache(allocation, computed)
        allocation.num_computed_tokens = computed
        if self._window:
            self._release_window(allocation, self._first_window_block(computed))
        if self._recurrent:
            self._release_states(allocation, keep=computed)

    def discard(self, allocation: Allocation) -> None:
        """Take what a failed sequence has computed out of the prefix cache.

        If one token overflows, attention spreads its NaN to the tokens before it in the same step.
        """
        if block := allocation.first_own_block:
            if block.parent:  # the snapshots within a block hang on its parent
                self.states.detach(block.parent)
            self.blocks.hide(block)

    def free(self, allocation: Allocation) -> None:
        """Release all that a sequence holds.

        If it uses the prefix cache, its last state is kept as a snapshot, from which the chat's next turn or the
        preempted sequence itself can resume.
        """
        if allocation not in self._started:
            return
        self._started.remove(allocation)
        if self.shares(allocation.request) and allocation.state is not None and not allocation.copy_source:
            self._snapshot(allocation, allocation.state, allocation.num_computed_tokens)
        self._release_copy_sources(allocation)
        self._release_window(allocation, len(allocation.block_table))
        self._release_states(allocation)
        self.blocks.release(allocation.block_table)
        allocation.num_computed_tokens = 0
        del allocation.block_table[:], allocation.block_ids[:], allocation.window_ids[:]

    def _make_room(self, allocation: Allocation, size: int) -> bool:
        has_blocks = self._allocate_blocks(allocation, len(allocation.token_ids))
        return has_blocks and self._allocate_window(allocation, size) == size

    def _is_long(self, allocation: Allocation) -> bool:
        return len(allocation.token_ids) > self._rope_switch

    def _resume(self, allocation: Allocation, match: PrefixMatch) -> None:
        allocation.num_computed_tokens, allocation.first_own_block = match.length, None
        self._add_blocks(allocation, [self.blocks.hold(block) for block in match.shared])
        allocation.copy_source = match.source and self.blocks.hold(match.source)
        if self._window:
            for place in range(self._first_window_block(match.length), len(match.shared)):
                allocation.window_blocks[place] = allocation.window_ids[place] = self._hold_window(match.shared[place])
            if match.source:
                allocation.window_copy_source = self._hold_window(match.source)
        if self._recurrent and match.length:
            parent, tail = _snapshot_key(match.source or match.shared[-1], match.length)
            allocation.state = self.states.hold(self.states.attached(parent)[tail])

    def _hold_window(self, block: Block) -> int:
        return self.windows.hold(self.windows.attached(block)[()])

    def _snapshot(self, allocation: Allocation, slot: int, length: int) -> None:
        self.states.attach(slot, *_snapshot_key(allocation.block_table[blocks_for(length) - 1], length))

    def _cache(self, allocation: Allocation, computed: int) -> None:
        start, table = allocation.num_computed_tokens, allocation.block_table
        self.blocks.cache_blocks(
            table, allocation.cache_keys, start, computed, (allocation.cache_scope, allocation.long)
        )
        if allocation.first_own_block is None or not allocation.first_own_block.parent:  # or a twin has replaced it
            allocation.first_own_block = table[start // BLOCK_SIZE]
        for place in range(start // BLOCK_SIZE, blocks_for(computed)):
            allocation.block_ids[place] = table[place].id  # the tree may have had a block with the same tokens
            if self._window:
                self.windows.attach(allocation.window_blocks[place], table[place])
        for length in allocation.snapshot_lengths & allocation.next_states.keys() if self._recurrent else ():
            if length <= computed:
                self._snapshot(allocation, allocation.next_states[length], length)

    def _first_window_block(self, position: int) -> int:
        """Return the block-table index of the earliest block in the sliding window of the token at `position`."""
        return max(0, position - self._window + 1) // BLOCK_SIZE

    def _missing_window_blocks(self, allocation: Allocation) -> int:
        """Return how many more window blocks the sequence will hold once all of its tokens are computed."""
        most = min(blocks_for(len(allocation.token_ids)), blocks_for(self._window) + 1)
        return max(0, most - len(allocation.window_blocks)) if self.is_paged(allocation.request) else 0

    def _allocate_blocks(self, allocation: Allocation, num_tokens: int) -> bool:
        if num_tokens <= BLOCK_SIZE * len(allocation.block_table):
            return True
        missing = blocks_for(num_tokens) - len(allocation.block_table)
        if missing > self.blocks.num_free_blocks:
            return False
        self._add_blocks(allocation, [self.blocks.allocate() for _ in range(missing)])
        return True

    def _add_blocks(self, allocation: Allocation, blocks: list[Block]) -> None:
        allocation.block_table += blocks
        allocation.block_ids.extend(block.id for block in blocks)
        if self._window:
            allocation.window_ids.extend([0] * len(blocks))

    def _allocate_window(self, allocation: Allocation, size: int) -> int:
        """Allocate window blocks for the next `size` tokens. Return how many of those tokens have a block."""
        if not (self._window and self.is_paged(allocation.request)):
            return size
        start = allocation.num_computed_tokens
        for place in range(start // BLOCK_SIZE, blocks_for(start + size)):
            if place not in allocation.window_blocks:
                if not self.windows.num_free_slots:
                    return max(0, place * BLOCK_SIZE - start)
                allocation.window_blocks[place] = allocation.window_ids[place] = self.windows.allocate()
        return size

    def _allocate_states(self, allocation: Allocation, size: int, fed: int) -> int:
        """Allocate the state slots that a step writes, and return `fed` less the drafted tokens that got no slot.

        The step feeds `fed` tokens, of which the first `size` are not drafted. The state after those `size` tokens
        always gets a slot. Drafted tokens and snapshots get one each while slots are spare.
        """
        start, next_states = allocation.num_computed_tokens, allocation.next_states
        if self._overwrites and fed == 1 and allocation.state is not None and self.states.is_private(allocation.state):
            next_states[start + 1] = self.states.hold(allocation.state)
            return fed
        spare = self._num_spare_states()
        fed = min(fed, size + max(0, spare - self.states.num_idle_slots))  # never evict a snapshot for a draft
        snapshots = [length for length in sorted(allocation.snapshot_lengths) if start < length < start + size]
        for length in (*snapshots[: spare - (fed - size)], *range(start + size, start + fed + 1)):
            if length not in next_states:
                next_states[length] = self.states.allocate()
        return fed

    def _num_spare_states(self) -> int:
        return self.states.num_slots - sum(1 + max(1, len(each.next_states)) for each in self._started)

    def _release_window(self, allocation: Allocation, stop: int) -> None:
        while (place := next(iter(allocation.window_blocks), stop)) < stop:
            self.windows.release(allocation.window_blocks.pop(place))

    def _release_states(self, allocation: Allocation, keep: int | None = None) -> None:
        old, allocation.state = allocation.state, None if keep is None else allocation.next_states.pop(keep)
        for slot in (old, *allocation.next_states.values()):
            if slot is not None:
                self.states.release(slot)
        allocation.next_states = {}

    def _release_copy_sources(self, allocation: Allocation) -> None:
        if allocation.window_copy_source is not None:
            self.windows.release(allocation.window_copy_source)
        if allocation.copy_source:
            self.blocks.release([allocation.copy_source])
        allocation.copy_source = allocation.window_copy_source = None


def _likely_branches(request: EngineRequest) -> set[int]:
    """Return the prefix lengths at which a later prompt is likely to diverge from this one.

    They are the end of each turn and the position before the last token, kept at least a block apart.
    """
    ends = [0]
    for end in (*request.turn_ends, len(request.prompt_token_ids) - 1):
        ends += [end] if end >= ends[-1] + BLOCK_SIZE else []
    return set(ends[1:])


def _snapshot_key(block: Block, length: int) -> tuple[Block | None, Tail]:
    """Return the `SlotPool` key of the snapshot after `length` tokens, the last of which is in `block`.

    The key is the block's parent and the tokens after it, so that siblings which start alike find the same snapshot.
    """
    return block.parent, block.token_ids[: (length - 1) % BLOCK_SIZE + 1]
