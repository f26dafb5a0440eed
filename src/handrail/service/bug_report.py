"""The text with which `bench` and `check --verify` end, for pasting into a bug report.

It tells of the machine, the libraries and how the model was loaded. It has no model's name, path, setting or prompt.
"""

import importlib.metadata
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from handrail.core.resources import available_cores
from handrail.core.terminal import printable
from handrail.core.version import VERSION
from handrail.planning.devices import cuda_gpus
from handrail.planning.option import size

_LIBRARIES = {"torch": "torch", "triton": "Triton", "transformers": "transformers", "bitsandbytes": "bitsandbytes"}
# A library's error may quote a path, an address or a Hub token. This matches a quoted text or a word that has a slash
# in it, but for the unit "/s", and a token.
_PRIVATE = re.compile(r"""(?<!\w)(['"])[^'",]*[/\\][^'"]*\1|(?<!\S)(?!\w+/s(?!\S))\S*[/\\]\S*|\bhf_\w{20,}""")


def bug_report(command: str, family: str | None, plan: Mapping[str, Any] | None, results: Iterable[str]) -> str:
    """Return a block of Markdown with the machine, the versions, the plan and its parts, and then the `results`.

    `plan` is a service's, or that of a model which did not load, or None if there is none.
    """
    lines = [command, *machine_lines(plan["gpus"] if plan else ())]
    if family:
        lines.append(f"Model: {family}")
    lines += [*(_plan_lines(plan) if plan else ()), "", *results]
    return "\n".join(["```text", *map(_shareable, lines), "```"])


def machine_lines(gpus: Sequence[int]) -> Iterator[str]:
    """Yield lines on the host, the GPUs of these numbers, and the versions of Handrail and its libraries."""
    yield f"Host: {platform.system()} {platform.machine()}, {available_cores()} cores"
    if gpus:
        for number, gpu in enumerate(cuda_gpus()):
            if number in gpus:
                yield f"GPU {number}: {gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}"
        yield f"Driver: {_driver()}, CUDA {sys.modules['torch'].version.cuda}"  # `cuda_gpus` has imported torch
    versions = (f"{title} {_version(package)}" for package, title in _LIBRARIES.items())
    yield f"Versions: Handrail {VERSION}, Python {platform.python_version()}, {', '.join(versions)}"


def part_lines(parts: Sequence[Mapping[str, Any]], step_seconds: Mapping[str, float]) -> Iterator[str]:
    """Yield lines on a runner's parts, and on the times of its steps if they were measured at load."""
    yield from (f"In use: {part['name']}: {part['in_use']}" for part in parts)
    for part in parts:
        if part["stepped_down"]:
            yield f"Stepped down: {part['name']}: {part['stepped_down']}"
    if step_seconds:
        steps = (f"{rows}: {1000 * step_seconds[rows]:.1f}" for rows in sorted(step_seconds, key=int))
        yield f"Milliseconds a step, by rows: {', '.join(steps)}"


def _plan_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    yield f"Plan: {plan['summary']}; " + (f"runner {plan['runner']}" if "runner" in plan else "not run")
    yield f"Memory: the weights take {size(plan['weight_bytes'])} of {size(plan['room_bytes'])} free"
    yield from (f"Passed over: {option}" for option in plan.get("passed_over", ()))
    yield from part_lines(plan.get("parts", ()), plan.get("step_seconds", {}))


def _shareable(line: str) -> str:
    """Return the text as one line, which cannot end the block, and without what `_PRIVATE` matches."""
    line = line.replace(str(Path.home()), "/") if Path.home().name else line  # a user's name may have spaces
    return printable(_PRIVATE.sub("[hidden]", " ".join(line.splitlines())))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
