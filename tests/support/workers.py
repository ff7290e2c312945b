"""Start methods, scripts and memory limits for the tests of workers."""

import json
import multiprocessing
import os
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from support.loader import start_script

LOCK = threading.Lock()
"""A forked worker inherits it as it is, and a spawned one imports a new one."""
NEW_PROCESS = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
"""Both get the dataset in the same way, and a fork server imports torch once for all tests."""


def run_script(folder, source, **options):
    """The JSON on a script's last line of output, and what it wrote to stderr."""
    with start_script(folder, source, cwd=folder, **options) as script:
        out, errors = script.communicate()
    assert script.returncode == 0, errors
    return json.loads(out.splitlines()[-1]), errors


needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="this system has no fork"
)


@contextmanager
def memory_limit(size):
    """A command's prefix that runs it in a new cgroup, inside this process's own, with `size`
    bytes and no swap. `None` where no such cgroup can be made."""
    folder = None
    try:
        with suppress(ImportError, OSError, IndexError):
            from robustload._platform.cgroups import _memory_cgroups

            wanted = _memory_cgroups()[0] / f"robustload-test-{os.getpid()}"
            wanted.mkdir()
            folder = wanted
        limits = folder and [folder / "memory.max", folder / "memory.limit_in_bytes"]
        if not (limit := next((file for file in limits or () if file.exists()), None)):
            yield None
            return
        limit.write_text(str(size))
        for name in ("memory.swap.max", "memory.swappiness"):
            if (folder / name).exists():
                (folder / name).write_text("0")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(folder)]
    finally:
        end = time.monotonic() + 10
        while folder is not None and folder.exists() and time.monotonic() < end:
            with suppress(OSError):  # its last process is still on its way out
                folder.rmdir()
            time.sleep(0.02)
