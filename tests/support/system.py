"""What the tests need of the operating system. This imports nothing heavy, so that a worker which
uses it alone starts quickly."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

WINDOWS = sys.platform == "win32"
LINUX = sys.platform == "linux" and "ROBUSTLOAD_TEST_LIKE_MACOS" not in os.environ
SEGFAULT = "access violation" if WINDOWS else "SIGSEGV"
"""The name that a crash report gives to `segfault()`."""

_ABILITIES = {
    "fork": (
        lambda: multiprocessing.get_start_method() == "fork",
        "workers must inherit this process's objects and patches",
    ),
    "posix": (lambda: not WINDOWS, "it uses POSIX signals, limits, permissions or special files"),
    "linux": (lambda: LINUX, "it uses /proc, memfd, cgroups or namespaces"),
    "windows": (lambda: WINDOWS, "it is about Windows"),
    "any_name": (
        lambda: LINUX,
        "it uses file names that Windows or macOS refuses, or that differ only in letter case",
    ),
}


def lacks(ability):
    """Why a test that is marked `needs(ability)` cannot run here, or `None` if it can."""
    is_there, reason = _ABILITIES[ability]
    return None if is_there() else reason


def segfault():
    """Not through a call of ctypes', which on Windows turns the crash into an exception."""
    return ctypes.c_char.from_address(8).value


def hang_with_the_gil():
    if WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(600_000)
    else:
        ctypes.PyDLL(None).sleep(600)


def kill_this_process():
    """As the out-of-memory killer or another program would."""
    psutil.Process().kill()
    time.sleep(600)


OWN_CONSOLE = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
)
"""Options for `start_script`, without which `press_ctrl_c` would reach pytest."""


def press_ctrl_c():
    """In a script that has a console of its own: interrupt it and all that it has started."""
    if WINDOWS:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # it may be inherited as ignored
        os.kill(0, signal.CTRL_C_EVENT)
    else:
        assert os.getsid(0) == os.getpid()
        os.killpg(0, signal.SIGINT)


def handles():
    """How many descriptors or handles this process has open."""
    return psutil.Process().num_handles() if WINDOWS else psutil.Process().num_fds()


def has_ended(process, seconds=20):
    """Whether a psutil process ends within that time. If it does not, it is killed."""
    end = time.monotonic() + seconds
    try:
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > end:
                process.kill()
                return False
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
    return True


def start_python(*arguments, before=(), python=sys.executable, env=None, **options):
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return subprocess.Popen(
        [*before, python, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def start_script(folder, source, **options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source), encoding="utf-8")
    return start_python(script, **options)
