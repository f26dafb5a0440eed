"""Times `EndpointHandler.map` and its async forms against the job that `handrail batch` runs, on the same rows.

    python benchmarks/from_python.py [MODEL] [--rows N] [--max-new-tokens N] [--rounds N]

Each run gets a newly loaded model, so that none gains from the prefix cache, and loading is not timed. The forms take
turns, and the script fails if their replies differ.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from handrail import EndpointHandler, Result
from handrail.batch.job import run_job
from handrail.batch.spec import make_job_spec
from handrail.data.mapping import ColumnMapping

Timed = tuple[float, list[str | None]]


async def collect(handler: EndpointHandler, prompts: list[str]) -> list[Result]:
    return [result async for result in handler.aimap(prompts, progress=False)]


FORMS: dict[str, Callable[[EndpointHandler, list[str]], list[Result]]] = {
    "map": lambda handler, prompts: handler.map(prompts, progress=False),
    "amap": lambda handler, prompts: asyncio.run(handler.amap(prompts, progress=False)),
    "aimap": lambda handler, prompts: asyncio.run(collect(handler, prompts)),
}


def time_batch(model: str, tokens: int, prompts: list[str]) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        source, output, times = Path(folder, "in.jsonl"), Path(folder, "out.jsonl"), []
        source.write_text("".join(json.dumps({"inputs": prompt}) + "\n" for prompt in prompts))
        job_spec = make_job_spec(model, {"max_new_tokens": tokens}, source, ColumnMapping())
        run_job(job_spec, output, progress=lambda _: times.append(time.perf_counter()))
        return times[-1] - times[0], [json.loads(line)["generated_text"] for line in output.read_bytes().splitlines()]


def time_form(name: str, model: str, tokens: int, prompts: list[str]) -> Timed:
    with EndpointHandler(model, max_new_tokens=tokens) as handler:
        began = time.perf_counter()
        results = FORMS[name](handler, prompts)
        return time.perf_counter() - began, [result.text for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prompts = [f"Write one sentence about the number {number}." for number in range(options.rows)]
    work = options.model, options.max_new_tokens, prompts
    seconds: dict[str, list[float]] = {name: [] for name in ("batch", *FORMS)}
    for _ in range(options.rounds):
        runs = {"batch": time_batch(*work)} | {name: time_form(name, *work) for name in FORMS}
        for name, (taken, texts) in runs.items():
            if texts != runs["batch"][1]:
                raise SystemExit(f"The replies of {name} differ from those of batch.")
            seconds[name].append(taken)
    for name, taken in seconds.items():
        ratio = statistics.median(taken) / statistics.median(seconds["batch"])
        print(f"{name:6} {ratio:.2f} times batch's time. Seconds: {', '.join(f'{each:.2f}' for each in taken)}")


if __name__ == "__main__":
    main()
