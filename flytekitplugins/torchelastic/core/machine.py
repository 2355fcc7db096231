"""What this container may use. Each answer is None where the system has no such thing."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil

SHM_PATH = "/dev/shm"
FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
RDMA_DEVICES = Path("/dev/infiniband")
RDMA_CLASS = Path("/sys/class/infiniband_verbs")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# cgroup v1 has no word for "none", only a very large number.
_NO_LIMIT = 2**60


class Usage(NamedTuple):
    total: int
    used: int


def shared_memory(path: str = SHM_PATH) -> Usage | None:
    try:
        return Usage(*shutil.disk_usage(path)[:2])
    except OSError:
        return None


def boot_id() -> str | None:
    """Returns the running kernel's id, which all of a machine's containers share."""
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return None


def rdma_drivers() -> list[str]:
    """Returns the name of the kernel's driver for each RDMA device that this container has been given."""
    return [(RDMA_CLASS / device.name / "device/driver").resolve().name for device in RDMA_DEVICES.glob("uverbs*")]


def largest_files(folder: str) -> list[tuple[int, str]]:
    """Returns the size and path of the three largest files, of the first 10,000 below the folder."""
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = []
    for path in itertools.islice(paths, 10_000):
        with contextlib.suppress(OSError):
            found.append((os.lstat(path).st_blocks * 512, path))
    return sorted(found, reverse=True)[:3]


def _read_cgroups(controller: str, v1_file: str, v2_file: str | None) -> list[str]:
    """Returns a file's content in this process's cgroup, and then in each above it that can be seen."""
    try:
        memberships = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return []
    v1 = [(CGROUPS / controller, path, v1_file) for _, names, path in memberships if controller in names.split(",")]
    v2 = [(CGROUPS, path, v2_file) for _, names, path in memberships if not names and v2_file]
    found = []
    for root, path, name in v1 or v2:
        # A container may be told its path on the host, and yet have its own cgroup mounted as the root.
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError):
                found.append((root / folder / name).read_text())
    return found


def memory_limit() -> int | None:
    limits = [
        int(text) for text in _read_cgroups("memory", "memory.limit_in_bytes", "memory.max") if text.strip().isdigit()
    ]
    return min((limit for limit in limits if limit < _NO_LIMIT), default=None)


def free_memory() -> int:
    """Returns the bytes that may still be used. Page cache is free, since the kernel takes it back before it kills."""
    available = psutil.virtual_memory().available
    limit = memory_limit()
    statistics = next(iter(_read_cgroups("memory", "memory.stat", "memory.stat")), "")
    used = sum(map(int, re.findall(r"^(?:anon|shmem|rss) (\d+)", statistics, re.M)))
    return available if limit is None else min(available, limit - used)


def oom_kills() -> int | None:
    counts = (
        re.search(r"^oom_kill (\d+)", text, re.M)
        for text in _read_cgroups("memory", "memory.oom_control", "memory.events")
    )
    return next((int(count[1]) for count in counts if count), None)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    periods = _read_cgroups("cpu", "cpu.cfs_period_us", None)
    for level, text in enumerate(_read_cgroups("cpu", "cpu.cfs_quota_us", "cpu.max")):
        quota, *period = text.split()
        if quota.isdigit():
            cpus = min(cpus, max(1, math.floor(int(quota) / int(period[0] if period else periods[level]))))
    return cpus
