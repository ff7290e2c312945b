"""Crash reports: all that is needed to fix a dead or hung worker without running it again."""

import functools
import os
import platform
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from robustload import _platform
from robustload._faults import store
from robustload._faults.file_state import FileState
from robustload._faults.types import Cause, Kind

FORMAT = 1

_OUR_FILES = f"{os.sep}robustload{os.sep}_"
_PACKAGES = (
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
class WorkerExit:
    """What the main process could see of a worker that died, or that it ended for hanging."""

    worker: int
    pid: int
    exit: _platform.Exit
    hung_for: float | None
    suspended: bool
    """It hung because another program had suspended it."""
    phase: str
    index: Any
    position: int
    """How far it had come in its batch, its stream, or the replay of its stream."""
    key: str | None
    """The sample that a stage of a pipeline had in hand."""
    reading: str | None
    """The file that `decoder` was reading."""
    decoder: str | None
    opened: Mapping[str, FileState | None]
    """The files that a watched try had opened, each as it was before."""
    traceback: str
    stderr: str
    rss: int | None

    @property
    def cause(self) -> Cause:
        """`"killed"` where another program, not the sample, is the likely cause."""
        if self.hung_for is not None:
            return "killed" if self.suspended else "hang"
        return "killed" if self.exit.from_outside else "crash"

    @property
    def kind(self) -> Kind:
        return "crash" if self.hung_for is None else "hang"

    def __str__(self) -> str:
        what = self.exit.words
        if self.hung_for is not None:
            what = f"{'was stopped' if self.suspended else 'hung'} for {self.hung_for:g} s"
        return f"the worker {what}" + (f" in {self.decoder}" if self.decoder else "")


def crashed_thread(dump: str) -> str:
    """The stack of the thread that crashed, from faulthandler's dump of all threads."""
    return dump[max(dump.find("Current thread"), 0) :].split("\n\n")[0]


def innermost_frames(dump: str) -> str:
    """The three innermost frames of the thread that crashed, without this library's own."""
    frames = [line for line in crashed_thread(dump).splitlines() if line.startswith("  File ")]
    return "\n".join([frame for frame in frames if _OUR_FILES not in frame][:3])


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    # The metadata of an editable install goes stale.
    found["robustload"] = sys.modules["robustload"].__version__
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _memory(worker_rss: int | None) -> dict[str, int | None]:
    import psutil

    system = psutil.virtual_memory()
    return {
        "worker_rss": worker_rss,
        "main_rss": psutil.Process().memory_info().rss,
        "system_total": system.total,
        "system_available": system.available,
        **_platform.limits()._asdict(),
    }


def write_report(directory: Path, death: WorkerExit, facts: dict[str, Any]) -> str:
    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{death.pid}-{uuid.uuid4().hex[:8]}"
    file = directory / "crashes" / f"{name}.json"
    store.write_record(file, record_of(death, facts), filter(None, [facts.get("path")]))
    return str(file)


def record_of(death: WorkerExit, facts: dict[str, Any]) -> dict[str, Any]:
    """`facts` are what the loader adds: `path`, `action`, `epoch`, `rank` and the like."""
    return {
        "format": FORMAT,
        "kind": death.kind,
        "cause": death.cause,
        "message": str(death),
        "index": store.plain_index(death.index),
        **facts,
        "signal": death.exit.signal,
        "exit_code": death.exit.code,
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
