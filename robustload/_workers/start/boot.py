"""The first steps of a worker that starts as a new interpreter, under spawn or forkserver.

This module imports nothing heavy. So the worker is tied to its parent at once, and a script's
imports come in the script's own order.
"""

import multiprocessing
import multiprocessing.spawn
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any

from robustload import _platform
from robustload._workers.start.main_module import MainModule


def main(child_end: Any, libraries: list[str]) -> None:
    """A spare imports `libraries` while it waits to be needed."""
    channel, memory = _platform.connect(child_end)
    for name in libraries:
        with suppress(Exception):  # a dataset that still needs the module will say so
            import_module(name)
    script, failure = _platform.await_message(channel), None
    try:
        _import_script(script.module, script.start_method)
    except BaseException as error:
        failure = error
    try:
        import_module("robustload._workers.worker_main").spawned(channel, memory, failure)
    except Exception:
        # Python would close the channel and then take its time, which looks like a kill.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def _import_script(script: MainModule, start_method: str) -> None:
    """In the state in which multiprocessing imports a script: before the process has begun."""
    if not script.is_imported:
        return
    key = "init_main_from_name" if script.name else "init_main_from_path"
    process: Any = multiprocessing.current_process()
    own_method = multiprocessing.get_start_method()
    process.daemon, process._inheriting = False, True
    try:
        multiprocessing.spawn.prepare(
            {"start_method": start_method, key: script.name or script.path}
        )
    finally:
        del process._inheriting
        process.daemon = True
        multiprocessing.set_start_method(own_method, force=True)
