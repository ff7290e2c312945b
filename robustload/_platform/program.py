"""Run another program as if it had been started in this one's place."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_WITNESS = """
import os, signal, sys
for name in sys.argv[2:]:
    signal.signal(getattr(signal, name), lambda *_: os._exit(0))
if sys.platform == "win32":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.stdin.read()
os.kill(int(sys.argv[1]), 9)
"""
_SECONDS_TO_END = 0.3


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Wait for the program, pass signals on to it, and return its `Popen.returncode`.

    Ctrl-C, like any signal for the whole process group, reaches the program by itself, and a second
    one would interrupt the saving of a checkpoint. A small idle process, the witness, tells such a
    signal from one for this process alone: it ends only on the former. The witness also kills the
    program if this process is killed.
    """
    names = [name for name in _SIGNALS if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, stays so for the program.
    names = [name for name in names if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN]
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.Signals[name] for name in names)
    }
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        while child.returncode is None:
            _pass_signals_on(child, names, received)
        return child.returncode
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _pass_signals_on(child: subprocess.Popen[bytes], names: list[str], received: list[int]) -> None:
    """Until the program or the witness has ended."""
    command = [sys.executable, "-I", "-S", "-c", _WITNESS, str(child.pid), *names]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as witness:
        try:
            while not _ends_within(child, 0.05):
                if received:
                    number, for_group = received.pop(0), _ends_within(witness, _SECONDS_TO_END)
                    if sys.platform != "win32" and not (for_group and _in_our_group(child)):
                        child.send_signal(number)
                    if for_group:
                        return
        finally:
            witness.kill()
            witness.wait()  # before its pipe is closed, at which it would kill the program


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _in_our_group(child: subprocess.Popen[bytes]) -> bool:
    return sys.platform == "win32" or os.getpgid(child.pid) == os.getpgrp()


def end_like(returncode: int) -> int:
    """The exit status for this process. If a signal ended the program, it ends this process too."""
    if sys.platform == "win32":
        return returncode - 2**32 if returncode >= 2**31 else returncode  # exit takes a C long
    if returncode < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or it would replace the program's
        with suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-returncode, signal.SIG_DFL)
        signal.raise_signal(-returncode)
    return returncode
