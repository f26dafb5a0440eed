"""How close `handrail bench URL` comes to the true percentiles of a server whose delays and queue are known.

    python -m benchmarks.load_accuracy [--duration 8] [--rates 10 18 30] [--search] [--port 0]

The server has 8 slots, which take requests in order. Each request has its own seeded delays, of 0.4 s in all on
average, so the server can answer 20 requests a second. The truth is worked out from those delays and the planned
arrivals, with no clock. `bench` runs as its own process. The exit status is 1 if any percentile is off by over 5%.
"""

import argparse
import heapq
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from itertools import count, islice
from pathlib import Path

import numpy as np

from benchmarks.mock_server import END, mock_server, piece
from handrail.bench.load.traffic import arrival_times

SLOTS, CAPACITY, TOLERANCE = 8, 20, 0.05
WARM_UPS = 3


def delays():
    """Yield each request's seconds to its first token, its seconds between tokens, and its number of such gaps."""
    draws = random.Random(0)
    for _ in count():
        yield draws.uniform(0.1, 0.3), draws.uniform(0.03, 0.07), draws.randint(2, 6)


class Queue:
    """Says when each request starts, from when it arrives and how long those before it take."""

    def __init__(self, skip=0):
        self._free, self._delays = [0.0] * SLOTS, islice(delays(), skip, None)

    def token_times(self, arrival):
        first, gap, gaps = next(self._delays)
        times = [max(arrival, self._free[0]) + first + gap * index for index in range(gaps + 1)]
        heapq.heapreplace(self._free, times[-1])
        return times


def queued_replies():
    queue, lock = Queue(), threading.Lock()

    def stream(times):
        for due in times:
            time.sleep(max(0, due - time.perf_counter()))
            yield piece("a") + (END if due == times[-1] else b"")

    def reply(_):
        with lock:
            return stream(queue.token_times(time.perf_counter()))

    return reply


def truth(rate, requests):
    queue, found = Queue(skip=WARM_UPS), {"first_token": [], "between_tokens": [], "total": []}
    for arrival in arrival_times(rate, requests, seed=0):
        times = queue.token_times(arrival)
        found["first_token"].append(times[0] - arrival)
        found["between_tokens"] += list(np.diff(times))
        found["total"].append(times[-1] - arrival)
    return found


def bench(port, data, *flags):
    with mock_server(queued_replies(), port=port) as server:
        command = [sys.executable, "-m", "handrail", "bench", server.url, "--data", data, "--json", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout or sys.exit(done.stderr))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--duration", type=float, default=8)
    parser.add_argument("--rates", type=float, nargs="*", default=[10, 18, 30])
    parser.add_argument("--search", action="store_true", help="Also search, with a limit that only a queue can break.")
    parser.add_argument("--port", type=int, default=0)
    options, worst = parser.parse_args(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "rows.jsonl")).write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(10_000)))
        for rate in options.rates:
            [run] = bench(options.port, data, "--rate", rate, "--duration", options.duration)["runs"]
            print(f"{rate / CAPACITY:.0%} of capacity: {run['answered']} answered. {'; '.join(run['problems'])}")
            for name, values in truth(rate, run["planned"]).items():
                cells = []
                for percentile, measured in run[name].items():
                    true = np.percentile(values, int(percentile[1:]), method="inverted_cdf")
                    worst = max(worst, abs(measured / true - 1))
                    cells.append(f"{percentile} {1000 * true:7.1f} ms {measured / true - 1:+6.1%}")
                print(f"  {name:15}", "   ".join(cells))
        if options.search:
            results = bench(options.port, data, "--max-latency", 30, "--duration", options.duration)
            tried = ", ".join(f"{run['rate']:g}" for run in results["runs"])
            print(f"The search found {results['highest_rate']} for a capacity of {CAPACITY}. It tried {tried}.")
    print(f"The largest error of a percentile is {worst:.1%}.")
    sys.exit(int(worst > TOLERANCE))


if __name__ == "__main__":
    main()
