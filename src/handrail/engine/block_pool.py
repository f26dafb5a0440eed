"""The blocks of the KV cache, and the prefix cache: the filled blocks form a tree of prefixes."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from weakref import WeakValueDictionary

from handrail.core.runner import BLOCK_SIZE, blocks_for
from handrail.engine.cache_keys import CacheKeys
from handrail.engine.slot_pool import SlotPool

_BY_TOKEN_IDS = attrgetter("token_ids")
_NO_TOKEN = 1 << 62  # no cache key is as large


@dataclass(eq=False, slots=True, weakref_slot=True)
class Block:
    """One block of the KV cache.

    A block that has a parent is in the prefix tree. It then holds the keys and values of `token_ids`, computed after
    the tokens of its ancestors.
    """

    id: int
    ref_count: int = 0
    token_ids: tuple[int, ...] = ()
    parent: "Block | None" = None
    children: list["Block"] = field(default_factory=list)  # sorted by token_ids


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """The longest cached prefix: whole blocks to share, then part of one block, to copy."""

    shared: list[Block] = field(default_factory=list)
    source: Block | None = None
    length: int = 0


class BlockPool:
    """The allocator of KV blocks, with a prefix cache that evicts the least recently used block.

    A block is idle if it is cached but no sequence holds it. A sequence that holds a block also holds the block's
    ancestors and releases them last, so the oldest idle block is always a leaf and can be evicted.
    """

    def __init__(self, num_blocks: int, max_idle_blocks: int, attachments: Sequence[SlotPool] = ()) -> None:
        self.num_blocks = num_blocks
        self._max_idle_blocks = max_idle_blocks
        self._attachments = attachments
        # Each cache salt has its own tree, so that a cache hit never tells one caller what another sent. A root lives
        # as long as it has children, which refer to it.
        self._roots: WeakValueDictionary[Hashable, Block] = WeakValueDictionary()
        self._num_created, self._hidden = 0, count()
        self._free: list[Block] = []  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[Block, None] = OrderedDict()  # cached and unused, least recently used first

    @property
    def num_free_blocks(self) -> int:
        """Return how many blocks can be allocated. Idle blocks count, because they are evicted on demand."""
        return self.num_blocks - self._num_created + len(self._free) + len(self._idle)

    @property
    def num_idle_blocks(self) -> int:
        return len(self._idle)

    def allocate(self) -> Block:
        if not self._free and self._num_created < self.num_blocks:
            self._free.append(Block(self._num_created))
            self._num_created += 1
        if not self._free:
            self._evict()
        block = self._free.pop()
        block.ref_count = 1
        return block

    def hold(self, block: Block) -> Block:
        block.ref_count += 1
        self._idle.pop(block, None)
        return block

    def release(self, block_table: Sequence[Block]) -> None:
        for block in reversed(block_table):
            block.ref_count -= 1
            if block.ref_count:
                continue
            if block.parent is None or self._redundant(block.parent, block):
                self._unlink(block)
                self._free.append(block)
            else:
                self._idle[block] = None
        while len(self._idle) > self._max_idle_blocks:
            self._evict()

    def match(self, token_ids: Sequence[int], salt: Hashable) -> PrefixMatch:
        shared: list[Block] = []
        parent = self._root(salt)
        while True:
            start = len(shared) * BLOCK_SIZE
            block, length = _nearest(parent.children, tuple(token_ids[start : start + BLOCK_SIZE]))
            if block is None or length < BLOCK_SIZE:
                return PrefixMatch(shared, block, start + length)
            shared.append(parent := block)

    def cache_blocks(self, block_table: list[Block], keys: CacheKeys, start: int, stop: int, salt: Hashable) -> None:
        """Add the blocks of the newly computed positions from `start` to `stop` to the prefix tree.

        If the tree already has a full block with the same tokens, that block replaces the new one in `block_table`.
        """
        for index in range(start // BLOCK_SIZE, blocks_for(stop)):
            block, parent = block_table[index], block_table[index - 1] if index else self._root(salt)
            content = tuple(keys[index * BLOCK_SIZE : min(stop, (index + 1) * BLOCK_SIZE)])
            if block.parent is parent and len(parent.children) == 1:  # it grows, and has no twin and no order to keep
                block.token_ids = content
                continue
            self._unlink(block)
            twin, length = _nearest(parent.children, content)
            if twin is not None and length == BLOCK_SIZE:
                block_table[index] = self.hold(twin)
                self.release([block])
            else:
                block.token_ids, block.parent = content, parent
                insort(parent.children, block, key=_BY_TOKEN_IDS)

    def hide(self, block: Block) -> None:
        """Keep any later sequence from finding a cached block, and with it all that follow it in the tree."""
        if parent := block.parent:
            length = len(block.token_ids)
            self._unlink(block)
            block.token_ids, block.parent = (_NO_TOKEN + next(self._hidden),) * length, parent
            insort(parent.children, block, key=_BY_TOKEN_IDS)

    def _root(self, salt: Hashable) -> Block:
        return self._roots.setdefault(salt, Block(-1))

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        self._unlink(block)
        self._free.append(block)

    @staticmethod
    def _redundant(parent: Block, block: Block) -> bool:
        """Return whether a sibling starts with all of `block`'s tokens. Such a sibling sorts next to `block`."""
        first = bisect_left(parent.children, block.token_ids, key=_BY_TOKEN_IDS)
        others = (other for other in parent.children[first : first + 2] if other is not block)
        return any(other.token_ids[: len(block.token_ids)] == block.token_ids for other in others)

    def _unlink(self, block: Block) -> None:
        for pool in self._attachments:
            pool.detach(block)
        if block.parent is not None:
            siblings = block.parent.children
            del siblings[siblings.index(block, bisect_left(siblings, block.token_ids, key=_BY_TOKEN_IDS))]
            block.token_ids, block.parent = (), None


def _nearest(siblings: list[Block], token_ids: tuple[int, ...]) -> tuple[Block | None, int]:
    """Return the sibling that has the longest common prefix with `token_ids`, and the length of that prefix.

    `siblings` is sorted, so only the two neighbours of the insertion point need to be compared.
    """
    place = bisect_left(siblings, token_ids, key=_BY_TOKEN_IDS)
    best, longest = None, 0
    for block in siblings[max(0, place - 1) : place + 1]:
        if block.token_ids == token_ids:
            return block, len(token_ids)
        pairs = list(zip(block.token_ids, token_ids, strict=False))
        length = next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
        if length > longest:
            best, longest = block, length
    return best, longest
