"""How long a sample of a large data set takes, and how much memory, for each kind of file.

usage: python benchmarks/sample.py [--megabytes 1000]

It writes one file at a time into the temporary folder, and reads it in a new process. It runs on Linux.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

READ = """
import re, sys, time
began = time.perf_counter()
from handrail.data.sample import read_sample
last = read_sample(sys.argv[1], 200).rows[-1].number
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
print(f"{time.perf_counter() - began:.1f} s, at most {peak:.0f} MB resident, up to row {last:,}")
"""


def write(path: Path, rows: list[dict[str, str]], size: float) -> None:
    """Repeat the rows until the file has `size` bytes."""
    if path.suffix == ".parquet":
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
            while path.stat().st_size < size:
                writer.write_table(table)
        return
    lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    start, block, end = {
        ".jsonl": (b"", lines, b""),
        ".gz": (b"", gzip.compress(lines, 1), b""),
        ".json": (b"[\n", lines.replace(b"\n", b",\n"), json.dumps(rows[0]).encode() + b"]"),
        ".csv": (b"instruction,output\n", "".join(",".join(row.values()) + "\n" for row in rows).encode(), b""),
    }[path.suffix]
    with path.open("wb") as stream:
        stream.writelines([start, *[block] * (int(size) // len(block) + 1), end])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000)
    size, chance = parser.parse_args().megabytes * 1e6, random.Random(0)
    rows = [{name: chance.randbytes(120).hex(" ", 3) for name in ("instruction", "output")} for _ in range(10_000)]
    for name in ("rows.jsonl", "rows.json", "rows.csv", "rows.jsonl.gz", "rows.parquet"):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), rows, size)
            print(f"{name}: {subprocess.check_output([sys.executable, '-c', READ, path], text=True)}", end="")


if __name__ == "__main__":
    main()
