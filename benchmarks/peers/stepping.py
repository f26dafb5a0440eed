"""Times a peer that is driven one step at a time."""

import time

from handrail.bench.local import Speed


def time_steps(first_step, next_step, sequences, new_tokens):
    began = time.perf_counter()
    first_step()
    first = time.perf_counter()
    for _ in range(new_tokens - 1):
        next_step()
    return Speed(first - began, sequences * (new_tokens - 1) / (time.perf_counter() - first))
