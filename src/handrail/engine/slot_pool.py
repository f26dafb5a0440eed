"""A pool of window blocks or recurrent states, which sequences hold and the prefix cache keeps while there is room."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping

Tail = tuple[int, ...]  # the tokens between the end of a block and a snapshot; empty for a window block


class SlotPool:
    """A pool of numbered slots with reference counts.

    A slot can be attached to a block of the prefix tree. After its last holder releases it, an attached slot stays
    cached, or idle, until it is evicted or its block leaves the tree.
    """

    def __init__(self, num_slots: int, max_idle_slots: int) -> None:
        self.num_slots = num_slots
        self._max_idle_slots = max_idle_slots
        self._ref_counts: Counter[int] = Counter()  # has entries only for held slots
        self._free = list(reversed(range(num_slots)))  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # attached and not held, least recently used first
        self._slots: dict[Hashable, dict[Tail, int]] = {}
        self._places: dict[int, tuple[Hashable, Tail]] = {}

    @property
    def num_free_slots(self) -> int:
        """Return how many slots can be allocated. Idle slots count, because they are evicted on demand."""
        return self.num_slots - len(self._ref_counts)

    @property
    def num_idle_slots(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        if not self._free:
            self._evict()
        return self.hold(self._free.pop())

    def hold(self, slot: int) -> int:
        self._ref_counts[slot] += 1
        self._idle.pop(slot, None)
        return slot

    def release(self, slot: int) -> None:
        self._ref_counts[slot] -= 1
        if self._ref_counts[slot]:
            return
        del self._ref_counts[slot]
        if slot not in self._places:
            self._free.append(slot)
            return
        self._idle[slot] = None
        if len(self._idle) > self._max_idle_slots:
            self._evict()

    def is_private(self, slot: int) -> bool:
        return self._ref_counts[slot] == 1 and slot not in self._places

    def attached(self, block: Hashable) -> Mapping[Tail, int]:
        return self._slots.get(block, {})

    def attach(self, slot: int, block: Hashable, tail: Tail = ()) -> None:
        """Cache a held slot under `block` and `tail`, unless that key has a slot or the slot has a key already."""
        if tail not in self.attached(block) and slot not in self._places:
            self._slots.setdefault(block, {})[tail], self._places[slot] = slot, (block, tail)

    def detach(self, block: Hashable) -> None:
        for slot in list(self.attached(block).values()):
            self._forget(slot)

    def _evict(self) -> None:
        self._forget(next(iter(self._idle)))

    def _forget(self, slot: int) -> None:
        block, tail = self._places.pop(slot)
        del self._slots[block][tail]
        if not self._slots[block]:
            del self._slots[block]
        if slot in self._idle:
            del self._idle[slot]
            self._free.append(slot)
