"""Cache accounting and the prefix cache: a pool of blocks, of which the filled ones form a tree of prefixes."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from handrail.core.runner import BLOCK_SIZE

_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    """In the tree when it has a parent: its keys and values are then those of `tokens`, after its ancestors'."""

    id: int
    ref_count: int = 0
    tokens: tuple[int, ...] = ()
    parent: "Block | None" = None
    children: list["Block"] = field(default_factory=list)  # sorted by tokens


@dataclass(frozen=True, slots=True)
class Match:
    """The longest cached prefix: whole blocks to share, then part of one block, to copy."""

    shared: list[Block] = field(default_factory=list)
    source: Block | None = None
    length: int = 0


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """Whoever holds a block holds its ancestors and lets go of them last, so the oldest idle block is a leaf."""

    def __init__(self, size: int, keep: int) -> None:
        self.size = size
        self._keep = keep
        self._root = Block(-1)
        self._made = 0
        self._free: list[Block] = []  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[Block, None] = OrderedDict()  # cached and unused, least recently used first

    @property
    def available(self) -> int:
        return self.size - self._made + len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def take(self) -> Block:
        if not self._free and self._made < self.size:
            self._free.append(Block(self._made))
            self._made += 1
        if not self._free:
            self._evict()
        block = self._free.pop()
        block.ref_count = 1
        return block

    def hold(self, block: Block) -> Block:
        block.ref_count += 1
        self._idle.pop(block, None)
        return block

    def release(self, chain: Sequence[Block]) -> None:
        for block in reversed(chain):
            block.ref_count -= 1
            if block.ref_count:
                continue
            if block.parent is None or self._redundant(block.parent, block):
                self._unlink(block)
                self._free.append(block)
            else:
                self._idle[block] = None
        while len(self._idle) > self._keep:
            self._evict()

    def match(self, tokens: Sequence[int]) -> Match:
        shared: list[Block] = []
        parent = self._root
        while True:
            start = len(shared) * BLOCK_SIZE
            block, length = _nearest(parent.children, tuple(tokens[start : start + BLOCK_SIZE]))
            if block is None or length < BLOCK_SIZE:
                return Match(shared, block, start + length)
            shared.append(parent := block)

    def publish(self, chain: list[Block], tokens: Sequence[int], start: int, stop: int) -> None:
        """Positions from `start` to `stop` are computed. A full block that has a twin becomes that twin."""
        for index in range(start // BLOCK_SIZE, blocks_for(stop)):
            block, parent = chain[index], chain[index - 1] if index else self._root
            content = tuple(tokens[index * BLOCK_SIZE : min(stop, (index + 1) * BLOCK_SIZE)])
            self._unlink(block)
            twin, length = _nearest(parent.children, content)
            if twin is not None and length == BLOCK_SIZE:
                chain[index] = self.hold(twin)
                self.release([block])
            else:
                block.tokens, block.parent = content, parent
                insort(parent.children, block, key=_BY_TOKENS)

    def check(self, held: Iterable[Block]) -> None:
        """Raise unless the books agree with `held`, which lists each block once for each of its holders."""
        users = Counter(held)
        everything = [*users, *self._idle, *self._free]
        faults = {
            "a block is lost or listed twice": sorted(block.id for block in everything) != list(range(self._made)),
            "a count of users is wrong": any(block.ref_count != users[block] for block in everything),
            "a free block is in the tree": any(block.parent or block.children for block in self._free),
            "too many blocks are kept": len(self._idle) > self._keep,
        }
        if found := [fault for fault, present in faults.items() if present]:
            raise AssertionError("; ".join(found))

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        self._unlink(block)
        self._free.append(block)

    @staticmethod
    def _redundant(parent: Block, block: Block) -> bool:
        """Whether a sibling holds all of this block's tokens. Such siblings sort from the same place on."""
        first = bisect_left(parent.children, block.tokens, key=_BY_TOKENS)
        others = (other for other in parent.children[first : first + 2] if other is not block)
        return any(other.tokens[: len(block.tokens)] == block.tokens for other in others)

    @staticmethod
    def _unlink(block: Block) -> None:
        if block.parent is not None:
            siblings = block.parent.children
            del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_BY_TOKENS))]
            block.tokens, block.parent = (), None


def _nearest(siblings: list[Block], tokens: tuple[int, ...]) -> tuple[Block | None, int]:
    """The sibling that starts with most of `tokens`, and how many. In a sorted list it is next to their place."""
    place = bisect_left(siblings, tokens, key=_BY_TOKENS)
    best, longest = None, 0
    for block in siblings[max(0, place - 1) : place + 1]:
        if block.tokens == tokens:
            return block, len(tokens)
        pairs = list(zip(block.tokens, tokens, strict=False))
        length = next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
        if length > longest:
            best, longest = block, length
    return best, longest
