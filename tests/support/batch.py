"""Jobs on one loaded tiny model, so that a test pays for its rows and not for a load."""

import csv
import json
from contextlib import closing

from handrail.batch.job import run_job
from handrail.batch.spec import JobSpec
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def mixed_rows(count):
    """Greedy, sampled with no seed, scored and bad rows, of uneven lengths so that they finish out of order."""
    for number in range(count):
        parameters = {"temperature": number % 2, "max_new_tokens": 1 + number * 7 % 9, "details": number % 10 == 3}
        prompt = "" if number % 50 == 7 else f"Question {number % 40}"
        yield {"id": f'"{number}"\n,é', "inputs": prompt, "parameters": parameters}


def run_on(worker, source, output, provenance=None, progress=lambda _: None, **mapping):
    def where(job_spec, skip):
        with closing(worker.answer(job_spec.source.rows(skip))) as answered:
            yield provenance or worker.provenance, answered

    return run_job(JobSpec("", {}, Source.survey(source, ColumnMapping(**mapping))), output, where, progress)
