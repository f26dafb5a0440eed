"""How a batch job's time and memory grow with its rows, and its speed beside the same rows handed over all at once.

usage: python benchmarks/batch.py [MODEL] [--rows 300]
       python benchmarks/batch.py [MODEL] --rows 100000 --against OTHER/src

With no MODEL it makes a tiny random Llama, beside which the job's own costs show most. It runs on one thread
and counts CPU time, which other work on the machine changes little.

With --against, it runs `handrail batch` from this checkout and from another at the same time, with one new token a row,
and compares their CPU time, peak memory and output. That needs Linux. Give both their bytecode first, with compileall.
"""

import argparse
import csv
import filecmp
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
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


def write_rows(path: Path, count: int, as_chats: bool) -> None:
    with path.open("w", newline="") as file:
        table, column = csv.writer(file), "messages" if as_chats else "inputs"
        if path.suffix == ".csv":
            table.writerow(["id", column])
        for number, text in enumerate(prompts(count)):
            chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
            if path.suffix == ".csv":
                table.writerow([number, json.dumps(chat) if as_chats else text])
            else:
                print(json.dumps({"id": number, column: chat if as_chats else text}), file=file)


def start_command(checkout: Path, model: str, source: Path, output: Path) -> subprocess.Popen[bytes]:
    flags = ["--max-new-tokens", "1", "--no-do-sample", "--threads", "1"]
    command = [sys.executable, "-m", "handrail", "batch", model, str(source), str(output), *flags]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout)}, stderr=subprocess.DEVNULL)


def cost(process: subprocess.Popen[bytes]) -> tuple[float, float]:
    """Wait for the process, and return its seconds of CPU and its peak resident megabytes."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This command failed: {process.args}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def compare(other: Path, model: str, folder: Path, count: int) -> None:
    checkouts = {"this": Path(__file__).resolve().parents[1] / "src", "other": other.resolve()}
    for kind, suffix in itertools.product(("strings", "chats"), (".jsonl", ".csv")):
        write_rows(source := folder / f"{kind}{suffix}", count, as_chats=kind == "chats")
        outputs = {name: folder / f"{name}-{source.name}" for name in checkouts}
        processes = [start_command(checkouts[name], model, source, outputs[name]) for name in checkouts]
        (seconds, size), (other_seconds, other_size) = map(cost, processes)
        same = filecmp.cmp(outputs["this"], outputs["other"], shallow=False)
        print(
            f"{source.name}: {seconds:.1f} s of CPU against {other_seconds:.1f} ({seconds / other_seconds:.3f}), "
            f"{size:.1f} MB against {other_size:.1f} ({size / other_size:.3f}), {'same' if same else 'OTHER'} output"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--against", type=Path, help="the src folder of another checkout")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), arguments.rows
        with ProcessPoolExecutor(1) as pool:  # torch stays out of this process, whose peak its children would inherit
            model = arguments.model or pool.submit(tiny_model, folder / "model").result()
        if arguments.against:
            compare(arguments.against, model, folder, rows)
            return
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
