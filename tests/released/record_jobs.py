"""Has a release write batch jobs on rows whose columns have gained a meaning since, for test_jobs.py to resume.

    git archive RELEASE src | tar -x -C OLD
    PYTHONPATH=OLD/src python -m tests.released.record_jobs tests/released/jobs/RELEASE

Never record a folder again: add another. This file runs under each release, so it uses only the command line.
"""

import subprocess
import sys
from pathlib import Path

MODEL = Path(__file__).parent / "0.1.0/model"
INPUTS = Path(__file__).parent / "jobs"
# Each output's input and flags.
JOBS = {
    "chats.jsonl": ["chats.jsonl"],
    "chats.csv": ["chats.jsonl"],
    "table.csv": ["table.csv"],
    "fields.jsonl": ["table.csv", "--prompt-template", "{topic}: {input}"],
}
FLAGS = ["--threads", "1", "--max-new-tokens", "6", "--temperature", "0.9"]


def arguments(output):
    source, *flags = JOBS[output.name]
    return ["batch", str(MODEL), str(INPUTS / source), str(output), *FLAGS, *flags]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    for name in JOBS:
        subprocess.run([sys.executable, "-m", "handrail", *arguments(folder / name)], check=True)
