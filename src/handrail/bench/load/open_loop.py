"""Sends requests at planned times, whether or not the earlier ones have been answered.

Every latency counts from the planned time. A client that waited for a slow server, or started its clock late, would
hide the very queue that a load test is to find.
"""

import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

from handrail.client.connection import TIMEOUT, RequestError
from handrail.client.server import Post, Server

MAX_OPEN = 500  # requests at once, each with a thread and a socket. A later one waits, and that counts as lag.


@dataclass(frozen=True, slots=True)
class Timing:
    """What happened to one request. `arrival` counts from the run's start, and the other times from the arrival."""

    arrival: float
    first_token: float
    total: float
    gaps: Sequence[float] = ()  # between the events of its stream
    lag: float = 0.0  # how late the client began to send it
    tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    error: RequestError | None = None

    @property
    def timed_out(self) -> bool:
        return self.error is not None and self.error.kind == TIMEOUT


def time_request(server: Server, post: Post, start: float, arrival: float, timeout: float) -> Timing:
    """Send a request that was due `arrival` seconds after `start`. An empty reply's end is its first token."""
    due = start + arrival
    lag = time.perf_counter() - due
    reply = server.send(post, due + timeout)
    first, gaps = (reply.times or [reply.ended])[0], array("d", (b - a for a, b in pairwise(reply.times)))
    counts = reply.tokens, reply.prompt_tokens, reply.cached_tokens
    return Timing(arrival, first - due, reply.ended - due, gaps, lag, *counts, reply.error)


def send_all(
    server: Server,
    posts: Sequence[Post],
    arrivals: Sequence[float],
    timeout: float,
    goes_on: Callable[[list[Timing], list[float]], bool],
) -> list[Timing]:
    """Send each request at its time, and return the timings of those that were sent, once all of them have ended.

    Before each arrival, `goes_on` gets the timings of the requests that have ended since it was last called, and the
    age of each open one. If it returns false, no more are sent.
    """
    sent: list[Future[Timing]] = []
    waiting: dict[Future[Timing], float] = {}
    with ThreadPoolExecutor(MAX_OPEN, "handrail-load") as threads:
        try:
            start = time.perf_counter()
            for post, arrival in zip(posts, arrivals, strict=True):
                if (now := time.perf_counter() - start) < arrival:  # a client that is behind spends no time on this
                    ended = [each for each in waiting if each.done()]
                    for each in ended:
                        del waiting[each]
                    if not goes_on([each.result() for each in ended], [now - due for due in waiting.values()]):
                        break
                    time.sleep(max(0.0, start + arrival - time.perf_counter()))
                sent.append(threads.submit(time_request, server, post, start, arrival, timeout))
                waiting[sent[-1]] = arrival
            return [each.result() for each in sent]
        except BaseException:  # such as Ctrl-C, which should not wait for the replies
            threads.shutdown(wait=False, cancel_futures=True)
            server.close()
            raise
