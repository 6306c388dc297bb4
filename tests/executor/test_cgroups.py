"""Limits in control groups, read from trees that imitate /proc and /sys."""

import pytest

from einfold.executor import cgroups, free_memory, host
from einfold.executor.backends import get_backend
from einfold.server.settings import Settings, fit_to_machine

MIB = 2**20
NONE = 2**63 - 4096
VERSION_2 = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"


def version_1(top):
    return (
        "25 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"31 25 0:27 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        f"32 25 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"33 25 0:29 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
        "34 25 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    )


# In each, 256 MiB are allowed, 56 of them are used, and there is half a core's time.
HOSTS = {
    "container": (
        "0::/",
        VERSION_2,
        {"memory.max": 256 * MIB, "memory.stat": f"anon {56 * MIB}\nfile 9", "cpu.max": "50 100"},
    ),
    "nested": (
        "0::/slurm/job:7/step/task",
        VERSION_2,
        {
            "slurm/memory.max": 900 * MIB,
            "slurm/cpu.max": "400 100",
            "slurm/job:7/memory.max": 256 * MIB,
            "slurm/job:7/memory.stat": f"anon {56 * MIB}",
            "slurm/job:7/step/cpu.max": "50 100",
            "slurm/job:7/step/task/memory.max": "max",
            "slurm/job:7/step/task/cpu.max": "max 100",
            "slurm/other/memory.max": MIB,
        },
    ),
    "throttled": (
        "0::/a",
        VERSION_2,
        {"a/memory.high": 256 * MIB, "a/memory.stat": f"anon {56 * MIB}", "a/cpu.max": "50 100"},
    ),
    "version 1, nested": (
        "5:cpuset:/\n4:memory:/job/step\n3:cpu,cpuacct:/user/job\n0::/",
        version_1("/"),
        {
            "memory/memory.limit_in_bytes": NONE,
            "memory/job/memory.limit_in_bytes": 256 * MIB,
            "memory/job/memory.stat": f"rss 1\ntotal_rss {56 * MIB}",
            "memory/job/step/memory.limit_in_bytes": NONE,
            "cpu,cpuacct/user/cpu.cfs_quota_us": 50,
            "cpu,cpuacct/user/cpu.cfs_period_us": 100,
            "cpu,cpuacct/user/job/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/user/job/cpu.cfs_period_us": 100,
        },
    ),
    "version 1, container in a limited pod": (
        "4:memory:/my pod/c\n3:cpu,cpuacct:/my pod/c",
        version_1("/my\\040pod/c"),
        {
            "memory/memory.limit_in_bytes": NONE,
            "memory/memory.stat": f"hierarchical_memory_limit {256 * MIB}\ntotal_rss {56 * MIB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 50,
            "cpu,cpuacct/cpu.cfs_period_us": 100,
        },
    ),
}


@pytest.fixture
def imitate(monkeypatch, tmp_path):
    def build(own, mounts, files):
        texts = {"proc/self/cgroup": own, "proc/self/mountinfo": mounts.rstrip()}
        for name, text in (texts | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    backend = get_backend("numpy")  # Loaded first, so that it keeps this machine's own capacity.
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    for name in host._THREAD_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    host._thread_limit.cache_clear()
    yield build, backend
    host._thread_limit.cache_clear()


@pytest.mark.parametrize("name", HOSTS)
def test_the_tightest_limits_hold_for_the_library_and_the_server(imitate, name):
    build, backend = imitate
    build(*HOSTS[name])
    assert host.memory_bytes() == 256 * MIB
    assert host.worker_count() == 1
    assert 100 * MIB < free_memory.budget(backend, 2**40) <= 200 * MIB
    assert fit_to_machine(Settings(max_memory_bytes=0), 2**40).max_memory_bytes == 128 * MIB


def test_without_control_groups_there_are_no_limits(imitate):
    assert cgroups.memory_limits() == cgroups.core_limits() == []
