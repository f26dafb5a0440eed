"""How a batch job's time and memory grow with its rows, and its speed beside the same rows handed over all at once.

usage: python benchmarks/batch.py [MODEL] [--rows 300]

With no MODEL it makes a tiny random Llama, beside which the job's own costs show most. It runs on one thread
and counts CPU time, which other work on the machine changes little.
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
from soak import resident, tiny_model

from handrail import EndpointHandler
from handrail.batch.job import Runs, run_job
from handrail.batch.model import JobModel
from handrail.batch.spec import JobSpec
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source

SETTINGS = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "max_inputs": 1024, "threads": 1}


def prompts(count: int) -> list[str]:
    return [f"Question {number} of {count}: what comes next?" for number in range(count)]


def job(worker: JobModel, folder: Path, count: int) -> float:
    def loaded(job_spec: JobSpec, skip: int) -> Runs:
        yield worker.provenance, worker.answer(job_spec.source.rows(skip))

    source, process, sizes = folder / f"{count}.jsonl", psutil.Process(), [0]
    source.write_text("".join(json.dumps({"id": text, "inputs": text}) + "\n" for text in prompts(count)))

    def watch(_: object) -> None:
        sizes[0] = max(sizes[0], resident(process))

    began = time.process_time()
    run_job(JobSpec("", {}, Source.survey(source, ColumnMapping())), folder / f"{count}.out", loaded, watch)
    seconds = time.process_time() - began
    print(f"{count:,} rows: {seconds:.2f} s of CPU, at most {sizes[0] / 1e6:.1f} MB resident")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), arguments.rows
        model = arguments.model or tiny_model(folder / "model")
        (folder / "empty.jsonl").touch()
        with closing(
            JobModel(JobSpec(model, SETTINGS, Source.survey(folder / "empty.jsonl", ColumnMapping())))
        ) as worker:
            _, few, many = (job(worker, folder, count) for count in (rows // 2, rows, 10 * rows))  # the first warms up
        with EndpointHandler(model, **SETTINGS) as handler:
            handler({"inputs": prompts(rows // 2)})
            began = time.process_time()
            handler({"inputs": prompts(rows)})
            at_once = time.process_time() - began
    print(f"Ten times the rows take {many / few:.1f} times as long. Speed beside one call: {at_once / few:.2f}.")


if __name__ == "__main__":
    main()
