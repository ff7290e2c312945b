"""How a worker leaves its stack in a file, and how its parent waits for one."""

import faulthandler
import os
import time
from collections.abc import Callable
from typing import NoReturn

LONGEST_STACK = 65536
KEPT_OUTPUT = 16384
"""Bytes of a worker's stderr that a crash report holds."""
EXIT_HEADING = "Call of os._exit"


def leave_stack_in(descriptor: int) -> None:
    """From now on, a crash or a call of `os._exit` first writes the stack of every thread."""
    faulthandler.disable()
    faulthandler.enable(descriptor)
    real_exit, pid = os._exit, os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                os.write(descriptor, f"{EXIT_HEADING}\n\n".encode())
                faulthandler.dump_traceback(descriptor)
        finally:
            real_exit(status)

    os._exit = exit_with_stack


def once_written(read: Callable[[], str]) -> str:
    """What `read` gives when that has stopped growing, or after half a second."""
    dump = ""
    for _ in range(20):
        time.sleep(0.025)
        earlier, dump = dump, read()
        if dump and dump == earlier:
            break
    return dump
