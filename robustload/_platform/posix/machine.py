"""The facts that `robustload doctor` gives of this kind of system."""

import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path

from robustload._platform.posix.memory import has_memfd
from robustload._platform.types import Machine


def machine() -> Machine:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (None if limit == resource.RLIM_INFINITY else limit for limit in limits)
    return Machine(
        cgroup_cores=_cpu_quota(),
        dev_shm_free=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        memfd=has_memfd(),
        open_files=soft,
        open_files_hard=hard,
    )


def _cpu_quota() -> float | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files)
            quota, period = map(int, text.split())
            return quota / period if quota > 0 else None
    return None
