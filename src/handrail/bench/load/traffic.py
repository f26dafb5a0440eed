"""The requests of a load test: which rows are sent, and when."""

import logging
import random
from collections.abc import Mapping
from itertools import accumulate, cycle, islice
from typing import Any

from handrail.client.bodies import to_body
from handrail.client.server import Post, Server
from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.data.source import Source

logger = logging.getLogger(__name__)


def arrival_times(rate: float, count: int, seed: int) -> list[float]:
    """Return the seconds at which requests arrive, in a Poisson process that has `count` arrivals in `count / rate`.

    Fixing the count keeps the bursts of such a process, and makes even a short run offer exactly the rate.
    """
    draws = random.Random(seed)
    *sums, whole = accumulate(draws.expovariate(1) for _ in range(count + 1))
    return [each / whole * count / rate for each in sums]


class Traffic:
    """Up to `most` rows from all over a data set, in a seeded order. No row is given again until all have been.

    In a file that is sorted by length, the rows' own order would look like a growing queue.
    """

    def __init__(
        self, source: Source, server: Server, most: int, seed: int, defaults: Mapping[str, Any], extra_body: Json
    ) -> None:
        numbers = random.Random(seed).sample(range(1, source.count + 1), min(most, source.count))
        wanted, posts, faults = set(numbers), dict[int, Post](), list[str]()
        for row in (row for row in source.rows_as_written() if row.number in wanted):
            try:
                body = to_body(source.images.attach(row) if source.images else row, defaults)
                posts[row.number] = server.prepare(body | extra_body)
            except InputError as error:
                faults.append(f"row {row.number:,}: {error}")
        if not posts:
            first = f" The first is {faults[0]}" if faults else ""
            raise BatchError(f"{source.data} has no row that can be sent to a server.{first}")
        if faults:
            logger.warning(
                "%s: %d rows cannot be sent, and are left out. The first is %s", source.data, len(faults), faults[0]
            )
        self._posts = cycle([posts[number] for number in numbers if number in posts])
        self._sent: set[Post] = set()

    def take(self, count: int) -> list[Post]:
        return list(islice(self._posts, count))

    def count_repeats(self, sent: list[Post]) -> int:
        """Record that these requests were sent, and return how many of them had been sent before."""
        before = len(self._sent)
        self._sent.update(sent)
        return len(sent) - (len(self._sent) - before)
