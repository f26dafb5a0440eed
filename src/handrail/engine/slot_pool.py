"""Window blocks and recurrent states: held by running sequences, and kept for the prefix cache while there is room."""

from collections import Counter, OrderedDict
from collections.abc import Hashable


class SlotPool:
    """Numbered slots. One that is attached to a block of the prefix tree outlives its holders, but not that block."""

    def __init__(self, num_slots: int, max_idle_slots: int) -> None:
        self.num_slots = num_slots
        self._max_idle_slots = max_idle_slots
        self._ref_counts: Counter[int] = Counter()  # of the held slots alone
        self._free = list(reversed(range(num_slots)))  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # attached and not held, least recently used first
        self._slots: dict[Hashable, int] = {}
        self._blocks: dict[int, Hashable] = {}

    @property
    def num_free_slots(self) -> int:
        """Idle slots count, as they are evicted on demand."""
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
        if slot not in self._blocks:
            self._free.append(slot)
            return
        self._idle[slot] = None
        if len(self._idle) > self._max_idle_slots:
            self._evict()

    def __contains__(self, block: Hashable) -> bool:
        return block in self._slots

    def __getitem__(self, block: Hashable) -> int:
        return self._slots[block]

    def is_private(self, slot: int) -> bool:
        return self._ref_counts[slot] == 1 and slot not in self._blocks

    def attach(self, slot: int, block: Hashable) -> None:
        """Keep a held slot with the block whose tokens it was computed for, unless that has one."""
        if block not in self._slots and slot not in self._blocks:
            self._slots[block], self._blocks[slot] = slot, block

    def detach(self, block: Hashable) -> None:
        if (slot := self._slots.pop(block, None)) is None:
            return
        del self._blocks[slot]
        if slot in self._idle:
            del self._idle[slot]
            self._free.append(slot)

    def _evict(self) -> None:
        self.detach(self._blocks[next(iter(self._idle))])
