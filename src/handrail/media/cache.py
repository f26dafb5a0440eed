"""A cache of computed results, within a budget of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from handrail.core.cancellation import check_cancelled

T = TypeVar("T")


class LruCache(Generic[T]):
    """A thread-safe cache that drops the least recently used values first. It keeps the newest whatever its size."""

    def __init__(self, max_bytes: int, size: Callable[[T], int]) -> None:
        self._max_bytes, self._size = max_bytes, size
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._bytes = 0
        self._computing: set[Hashable] = set()
        self._changed = threading.Condition()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key`, calling `compute` if it is not cached.

        Callers with the same key wait for the first. If the first fails or is cancelled, the next computes the value.
        """
        with self._changed:
            while key in self._computing:
                self._changed.wait(0.1)
                check_cancelled()
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            self._computing.add(key)
        try:
            value = compute()
            with self._changed:
                self._values[key] = value
                self._bytes += self._size(value)
                while self._bytes > self._max_bytes and len(self._values) > 1:
                    self.discard(next(iter(self._values)))
            return value
        finally:
            with self._changed:
                self._computing.remove(key)
                self._changed.notify_all()

    def discard(self, key: Hashable) -> None:
        with self._changed:
            if key in self._values:
                self._bytes -= self._size(self._values.pop(key))

    def clear(self) -> None:
        with self._changed:
            self._values.clear()
            self._bytes = 0
