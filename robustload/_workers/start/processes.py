"""Start a process as multiprocessing does, but without having it import the program's script.

`boot.py` imports that script itself, where torch's worker would have.
"""

import gc
import multiprocessing.context
import multiprocessing.spawn
import sys
import threading
import types
from collections.abc import Callable
from functools import cache
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any

from robustload import _platform

_contexts: Any = vars(multiprocessing.context)["_default_context"]
_FORK_SERVER_IMPORTS = ("torchvision",)
"""Besides torch, where the program has imported them."""
_lock: Any = threading.RLock()
"""Starting changes the state of the whole process for a moment."""
_platform.after_each_fork(lambda: _lock._at_fork_reinit())


def default_method() -> str:
    """The program's method. Unlike `multiprocessing.get_start_method()`, this does not fix it."""
    return str((_contexts._actual_context or _contexts._default_context).get_start_method())


def method_of(context: Any) -> str | None:
    """How to start a loader's workers, given its `multiprocessing_context`. `None` for a context
    that makes something other than a process, such as MONAI's threads."""
    if context is None:
        return default_method()
    if isinstance(context.Process, type) and issubclass(context.Process, BaseProcess):
        return str(context.get_start_method())
    return None


def start(method: str, target: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """A daemonic process that runs `target(*arguments)`."""
    if method == "forkserver":
        _preload_in_fork_server()
    with _lock:
        parent = multiprocessing.current_process()
        daemonic, collecting = parent.daemon, gc.isenabled()
        if method == "fork":
            kind = _contexts.get_context("fork").Process
            target, arguments = _thaw, (collecting, target, arguments)
        else:
            kind = ForkServerProcess if method == "forkserver" else SpawnProcess
        process = kind(target=target, args=arguments, daemon=True)
        try:
            parent.daemon = False  # a daemon may have no children to orphan, but ours die with it
            gc.disable()  # a forked child must not collect before it has frozen what it inherits
            _platform.between_steps(process.start)
        finally:
            parent.daemon = daemonic
            if collecting:
                gc.enable()
    return process


def _thaw(collecting: bool, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked child must not free
    if collecting:
        gc.enable()
    target(*arguments)


class SpawnProcess(multiprocessing.context.SpawnProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        if sys.platform == "win32":
            return _popen("spawn_win32", "__init__")(process)
        return _popen("spawn_posix", "_launch")(process)


class ForkServerProcess(BaseProcess):
    _start_method = "forkserver"

    @staticmethod
    def _Popen(process: Any) -> Any:
        return _popen("forkserver", "_launch")(process)


@cache
def _popen(name: str, method: str) -> type:
    """A subclass of one of multiprocessing's `Popen` classes. The method that asks its `spawn`
    module what to tell the new process is the same code, and asks `_preparation`."""
    module = import_module(f"multiprocessing.popen_{name}")
    spawn = types.SimpleNamespace(
        **vars(multiprocessing.spawn) | {"get_preparation_data": _preparation}
    )
    launch = types.FunctionType(
        getattr(module.Popen, method).__code__, vars(module) | {"spawn": spawn}
    )
    return type("Popen", (module.Popen,), {method: launch})


def _preparation(name: str) -> dict[str, Any]:
    fixed = _contexts._actual_context
    try:
        data = multiprocessing.spawn.get_preparation_data(name)
    finally:
        _contexts._actual_context = fixed
    return {key: value for key, value in data.items() if not key.startswith("init_main_")}


def _preload_in_fork_server() -> None:
    """This has no effect on a server that is running already."""
    from multiprocessing import forkserver

    wanted = [f"{__package__}.preload", *(sys.modules.keys() & _FORK_SERVER_IMPORTS)]
    listed = vars(forkserver)["_forkserver"]._preload_modules
    forkserver.set_forkserver_preload([*listed, *(name for name in wanted if name not in listed)])
