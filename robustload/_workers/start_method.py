"""Which start method the program has, and a way to start a process that leaves that choice open.

multiprocessing fixes its default method at the first use, by tqdm's lock for one, and keeps no
record of whether the program asked for that method. This module tells the two cases apart.
"""

import gc
import multiprocessing
import multiprocessing.context
import multiprocessing.spawn
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from robustload import _platform

_contexts: Any = vars(multiprocessing.context)["_default_context"]
_FORK_SERVER_IMPORTS = ("torchvision",)
"""Besides torch, where the program has imported them."""


def _mark_the_default() -> None:
    """Give the default a context object of its own, which `set_start_method` never picks."""
    default = _contexts._default_context
    marked = _contexts._default_context = type(default)()
    # If the method is fixed already, a lock, a queue or a pool is the sign of a mere use.
    if _contexts._actual_context is default and "multiprocessing.synchronize" in sys.modules:
        _contexts._actual_context = marked


_mark_the_default()


def current() -> str:
    """The program's method. Unlike `multiprocessing.get_start_method()`, this does not fix it."""
    return str((_contexts._actual_context or _contexts._default_context).get_start_method())


def is_chosen() -> bool:
    """Whether the program has called `set_start_method`."""
    return _contexts._actual_context not in (None, _contexts._default_context)


def start(context: Any, process: Any) -> None:
    """Start a process, in which multiprocessing does not import the program's main module."""
    method = context.get_start_method()
    if method == "forkserver":
        _preload_in_fork_server()
    with _not_daemonic(), _without_collection() if method == "fork" else _without_main():
        _platform.between_steps(process.start)


def _preload_in_fork_server() -> None:
    """This has no effect on a server that is running already."""
    from multiprocessing import forkserver

    wanted = ["robustload._workers.preload", *(sys.modules.keys() & _FORK_SERVER_IMPORTS)]
    listed = vars(forkserver)["_forkserver"]._preload_modules
    forkserver.set_forkserver_preload([*listed, *(name for name in wanted if name not in listed)])


@contextmanager
def _not_daemonic() -> Iterator[None]:
    """A daemonic process may have no children, lest they be orphaned. Ours die with it."""
    process = multiprocessing.current_process()
    if not process.daemon:
        yield
        return
    process.daemon = False
    try:
        yield
    finally:
        process.daemon = True


@contextmanager
def _without_collection() -> Iterator[None]:
    """A forked child must not collect garbage before it has frozen what it inherits."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class _Starting(threading.local):
    worker = False


_starting = _Starting()
_usual_preparation = multiprocessing.spawn.get_preparation_data


@contextmanager
def _without_main() -> Iterator[None]:
    try:
        _starting.worker = True
        yield
    finally:
        _starting.worker = False


def _preparation(name: str) -> dict[str, Any]:
    """What multiprocessing tells a new process. For the program's own processes it is as ever."""
    if not _starting.worker:
        return _usual_preparation(name)
    fixed = _contexts._actual_context
    try:
        data = _usual_preparation(name)
    finally:
        _contexts._actual_context = fixed
    return {key: value for key, value in data.items() if not key.startswith("init_main_")}


multiprocessing.spawn.get_preparation_data = _preparation
