"""The memory and the CPU cores that this process may use, taking its cgroup's limits into account."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can allocate without swapping or exceeding a cgroup's limit."""
    room = [int(psutil.virtual_memory().available)]
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _read(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Usage counts the page cache, which the kernel gives back on demand. Version 1 sums children as total_*.
            files = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in ("active_file", "inactive_file"))
            room.append(int(limit[0]) - max(0, int(used[0]) - files))
    return max(0, min(room))


def available_cores(root: Path = Path("/")) -> int:
    """Return the number of physical cores within the process's affinity mask and its cgroup's CPU quota.

    The quota is rounded down, because one throttled thread stalls all the others.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = [allowed, psutil.cpu_count(logical=False) or allowed]
    for folder in _cgroups(root, "cpu"):
        quota = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores.append(math.floor(int(quota[0]) / int(quota[1])))
    return max(1, min(cores))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders (v1 or v2) and their ancestors, any of which may hold the limit."""
    for line in _read(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            inside = Path(path.lstrip("/"))
            yield from (mount / part for part in (inside, *inside.parents))


def _read(file: Path) -> list[str]:
    """Return the whitespace-separated words of a file, or an empty list if it cannot be read."""
    try:
        return file.read_text().split()
    except OSError:
        return []
