import os

import psutil
import pytest

from handrail.core.resources import available_cores, available_memory

pytestmark = pytest.mark.once

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "10",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "700",
    "sys/fs/cgroup/pod/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.fixture(autouse=True)
def sixteen_threads_on_eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_cgroup_limits_count_and_the_page_cache_does_not(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (available_memory(tmp_path), available_cores(tmp_path)) == (600, 3)


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    assert available_cores(tmp_path) == 8
    assert available_memory(tmp_path) > 1e6
