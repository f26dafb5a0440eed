"""What capture costs a server's throughput with 16 callers. Exits with 1 unless it is under 2%.

usage: python benchmarks/capture_cost.py [MODEL] [--seconds 120] [--tokens 32]

One server captures every request, except in the rounds whose requests have `store: false`. Rounds of both kinds take
turns, so that a change in the machine's speed meets both. The result is the median ratio of their throughputs, with its
95% interval. With no MODEL it makes a tiny random Llama, the worst case, as its replies cost almost nothing.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from soak import server, tiny_model
from soak_traffic import CHAT, WORDS, json_call, request

CALLERS = 16
MAX_COST = 0.02


async def timed_round(port: int, records: BinaryIO, chance: random.Random, tokens: int, store: bool) -> float:
    """Return the seconds until each caller has had one reply, and any records of them are in the file `records`."""
    chats = [[{"role": "user", "content": " ".join(chance.choices(WORDS[:3], k=16))}] for _ in range(CALLERS)]
    body = {"max_tokens": tokens, "ignore_eos": True, "store": store}
    calls = [json_call("chat", CHAT, body | {"messages": chat}) for chat in chats]
    began, written = time.perf_counter(), 0
    replies = await asyncio.gather(*(request(port, call, "cost") for call in calls))
    assert all(reply and reply.status == 200 for reply in replies), replies
    while (written := written + records.read().count(b"\n")) < CALLERS * store:
        assert time.perf_counter() - began < 60, "Records are being dropped."
        time.sleep(0.0001)
    assert written == CALLERS * store
    return time.perf_counter() - began


async def compare(port: int, records: BinaryIO, seconds: float, tokens: int) -> tuple[list[float], float]:
    """Return the ratio of throughputs in each group of four rounds, and the requests a second without capture."""
    chance, ratios, plain = random.Random(0), list[float](), 0.0
    await timed_round(port, records, chance, tokens, store=True)
    until = time.monotonic() + seconds
    while time.monotonic() < until or len(ratios) < 2:
        first = len(ratios) % 2 == 0
        spent = {True: 0.0, False: 0.0}
        for store in (first, not first, not first, first):
            spent[store] += await timed_round(port, records, chance, tokens, store)
        ratios.append(spent[False] / spent[True])
        plain += spent[False]
    return ratios, 2 * CALLERS * len(ratios) / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `handrail serve`, as --name=value.")
    parser.add_argument("model", nargs="?")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--tokens", type=int, default=32)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or tiny_model(Path(folder, "model"))
        # Drafts would make the time of a round depend on its text.
        own = [f"--capture-dir={folder}/captures", "--cache-tokens=8192", "--no-speculation"]
        with (
            server(model, Path(folder, "log"), [*own, *flags]) as (_, port),
            next(Path(folder, "captures").iterdir()).open("rb", buffering=0) as records,
        ):
            ratios, rate = asyncio.run(compare(port, records, arguments.seconds, arguments.tokens))
    # The ranks that lie the root of the count from the middle enclose the true median 95 times in 100.
    ratios.sort()
    ratio, rank = statistics.median(ratios), max(0, int(len(ratios) / 2 - len(ratios) ** 0.5))
    print(f"{rate:,.1f} requests a second without capture, in {4 * len(ratios)} rounds of {CALLERS} callers")
    print(f"With capture, throughput is {ratio:.2%} of that ({ratios[rank]:.2%} to {ratios[-1 - rank]:.2%}).")
    sys.exit(ratio < 1 - MAX_COST)


if __name__ == "__main__":
    main()
