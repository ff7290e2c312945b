"""Crash reports: all that is needed to fix a dead or hung worker without running it again."""

import functools
import os
import platform
import signal
import socket
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from robustload._faults import store

FORMAT = 1

_PACKAGES = (
    "robustload",
    "torch",
    "torchvision",
    "numpy",
    "pillow",
    "imagecodecs",
    "simplejpeg",
    "tifffile",
    "imageio",
    "opencv-python",
    "opencv-python-headless",
)


@dataclass(frozen=True)
class Death:
    """What the main process could see of a worker that died, or that it killed for hanging."""

    worker: int
    pid: int
    exit_code: int
    hung_for: float | None
    stopped: bool
    """It hung because something had sent it SIGSTOP."""
    phase: str
    index: Any
    reading: str | None
    decoder: str | None
    opened: tuple[str, ...]
    traceback: str
    stderr: str
    rss: int | None

    @property
    def signal(self) -> str | None:
        if self.exit_code >= 0:
            return None
        try:
            return signal.Signals(-self.exit_code).name
        except ValueError:
            return f"signal {-self.exit_code}"

    @property
    def from_outside(self) -> bool:
        """Another program, not the sample, is the likely cause."""
        return self.stopped or (self.hung_for is None and self.signal in ("SIGKILL", "SIGTERM"))

    def __str__(self) -> str:
        if self.hung_for is not None:
            what = f"{'was stopped' if self.stopped else 'hung'} for {self.hung_for:g} s"
        elif self.signal is not None:
            what = f"died of {self.signal}"
        else:
            what = f"exited with code {self.exit_code}"
        return f"the worker {what}" + (f" in {self.decoder}" if self.decoder else "")


def crashed_thread(dump: str) -> str:
    """The stack of the thread that crashed, from faulthandler's dump of all threads."""
    return dump[max(dump.find("Current thread"), 0) :].split("\n\n")[0]


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def cgroup_memory() -> dict[str, int | None]:
    """The container's limit and use in bytes, and its count of out-of-memory kills."""

    def number(*files: str, key: str = "") -> int | None:
        for file in files:
            with suppress(OSError, ValueError):
                words = Path("/sys/fs/cgroup", file).read_text().split()
                value = int(words[words.index(key) + 1 if key else 0])
                return value if value < 2**60 else None  # version 1 writes "no limit" as a number
        return None

    return {
        "cgroup_limit": number("memory.max", "memory/memory.limit_in_bytes"),
        "cgroup_used": number("memory.current", "memory/memory.usage_in_bytes"),
        "cgroup_oom_kills": number("memory.events", "memory/memory.oom_control", key="oom_kill"),
    }


def _memory(worker_rss: int | None) -> dict[str, int | None]:
    import psutil

    system = psutil.virtual_memory()
    return {
        "worker_rss": worker_rss,
        "main_rss": psutil.Process().memory_info().rss,
        "system_total": system.total,
        "system_available": system.available,
        **cgroup_memory(),
    }


def write_report(directory: Path, death: Death, facts: dict[str, Any]) -> str:
    """`facts` are what the loader adds: `path`, `action`, `epoch`, `rank` and the like."""
    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{death.pid}-{uuid.uuid4().hex[:8]}"
    file = directory / "crashes" / f"{name}.json"
    record = {
        "format": FORMAT,
        "kind": "crash" if death.hung_for is None else "hang",
        "message": str(death),
        "index": store.plain_index(death.index),
        **facts,
        "signal": death.signal,
        "exit_code": death.exit_code if death.signal is None else None,
        "phase": death.phase,
        "decoder": death.decoder,
        "traceback": death.traceback,
        "stderr": death.stderr,
        "memory": _memory(death.rss),
        "versions": versions(),
        "time": store.now(),
        "host": socket.gethostname(),
        "worker": death.worker,
        "pid": death.pid,
        "main_pid": os.getpid(),
        "program": sys.argv[0] if sys.argv else None,
    }
    store.write_record(file, record)
    return str(file)
