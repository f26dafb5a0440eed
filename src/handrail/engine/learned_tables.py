"""The draft tables that the engine learns from its own replies."""

from collections.abc import Hashable, Sequence

from handrail.core.draft_table import DraftTable, ReplyCounter
from handrail.core.engine_request import EngineRequest

_NGRAMS_PER_TABLE = 20_000  # about 5 MB
_NGRAMS_IN_ALL = 200_000
_MOST_TABLES = 1024
_LONGEST_REPLY = 1024  # only this many of a reply's tokens are counted, so that no step waits long for it


class LearnedTables:
    """One table for each adapter and caller. When they hold too much, the least recently used is dropped.

    Callers are told apart as in the prefix cache, because a reply's speed shows whether its text was in the table.
    """

    def __init__(self) -> None:
        self._counters: dict[Hashable, ReplyCounter] = {}  # from the least to the most recently used
        self._size = 0

    def table_for(self, request: EngineRequest) -> DraftTable:
        return self._counter(request).table

    def learn(self, request: EngineRequest, reply: Sequence[int]) -> None:
        counter = self._counter(request)
        self._size -= len(counter)
        counter.add(reply[:_LONGEST_REPLY])
        self._size += len(counter)

    def _counter(self, request: EngineRequest) -> ReplyCounter:
        owners = tuple(division.owner for division in request.cache_divisions)
        key = (request.adapter and request.adapter.digest, request.cache_salt, owners)
        counter = self._counters.pop(key, None)
        while self._counters and (self._size > _NGRAMS_IN_ALL or len(self._counters) >= _MOST_TABLES):
            self._size -= len(self._counters.pop(next(iter(self._counters))))
        self._counters[key] = counter = ReplyCounter(_NGRAMS_PER_TABLE) if counter is None else counter
        return counter
