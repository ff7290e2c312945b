"""Pickle a worker's dataset and functions for a new interpreter, or say what cannot be sent."""

import io
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch

from robustload import _torch
from robustload._user import attributes
from robustload._user.boundary import call_user_code
from robustload._workers.start import reopening
from robustload._workers.start.code_pickler import CodePickler
from robustload._workers.start.main_module import MainModule
from robustload._workers.start.settings import Settings

_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_SHARED_TENSORS = 64
_SMALL = 2**20
"""Each shared tensor takes a descriptor. After so many, those below this size are copied."""


class CannotSend(TypeError):
    """The dataset holds something that exists only in this process."""


@dataclass(frozen=True)
class Pickled:
    """A `WorkerConfig`, ready for `code_pickler.load`."""

    data: bytes
    settings: Settings
    modules: frozenset[str]
    reusable: bool
    """It holds no handle that is meant for one process, so every worker can have the same."""


def pickle_config(config: Any, script: MainModule) -> Pickled:
    pickler = _ConfigPickler(script)
    data, error = call_user_code(pickler.dumps, config)
    if error is not None:
        raise CannotSend(_explain(config, pickler, error)) from error
    like_fork = script.unguarded or bool(pickler.by_value)
    settings = Settings.of_this_process(with_dtype=like_fork)
    reusable = not any(map(_may_have_handle, pickler.kinds))
    return Pickled(data, settings, frozenset(pickler.modules), reusable)


class _ConfigPickler(CodePickler):
    def __init__(self, script: MainModule) -> None:
        reducers = _torch.process_reducers()
        del reducers[MethodType]  # it takes only methods that a class has under their own name
        super().__init__(script, reducers)
        self.latest: Any = None
        self.kinds: set[type] = set()
        self._storages = 0
        main = vars(sys.modules["__main__"])
        self._global_locks = {id(value) for value in list(main.values()) if type(value) in _LOCKS}

    def reducer_override(self, value: Any) -> Any:
        self.latest, kind = value, type(value)
        if id(value) in self._global_locks:  # a new one, as an import of the script would make
            return _new_lock, (_LOCKS[kind],)
        if value is sys.stdout or value is sys.stderr:
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            self._storages += 1
            if self._storages > _SHARED_TENSORS and _is_small_and_private(value):
                return _storage, (torch.empty(0, dtype=torch.uint8).set_(value).numpy().tobytes(),)
        self.kinds.add(kind)
        reduced = reopening.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _may_have_handle(kind: type) -> bool:
    packages = ("multiprocessing.", "torch.storage", "torch.cuda", "socket")
    reducer_from = getattr(_torch.users_reducer(kind), "__module__", None)
    return (
        issubclass(kind, torch.Tensor)
        or any(str(base.__module__).startswith(packages) for base in kind.__mro__)
        or reducer_from not in (None, "multiprocessing.reduction")
    )


def _is_small_and_private(storage: Any) -> bool:
    return 0 < storage.nbytes() < _SMALL and not storage.is_shared()


def _storage(data: bytes) -> torch.UntypedStorage:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


def _new_lock(name: str) -> Any:
    return getattr(threading, name)()


def _explain(config: Any, pickler: _ConfigPickler, error: BaseException) -> str:
    culprit = pickler.latest
    paths = (
        path
        for name, root in _roots(config, pickler.by_value)
        for path, part in attributes.walk(root, name, items=1024)
        if part is culprit
    )
    path = next(paths, "Something that the dataset, collate_fn or worker_init_fn holds")
    fix = (
        "Make it in the worker: at its first use in __getitem__, or in worker_init_fn. If this "
        "process uses it too, leave it out in __getstate__."
    )
    if isinstance(culprit, io.IOBase):
        fix = f"Keep the file's path in its place. {fix}"
    return (
        f"robustload: {path} cannot be sent to a worker, which is a new process here "
        f"({type(culprit).__name__}: {error}). {fix}"
    )


def _roots(config: Any, by_value: list[Any]) -> Iterator[tuple[str, Any]]:
    """All that the user's objects may hang from, by the names that the user knows."""
    yield "dataset", config.fetch.dataset
    yield "collate_fn", config.fetch.collate_fn
    yield "worker_init_fn", config.init
    yield "labels", config.fetch.checker
    for code in by_value:
        if isinstance(code, FunctionType):
            yield code.__qualname__, code
        elif isinstance(code, type):
            yield from ((f"{code.__name__}.{name}", part) for name, part in vars(code).items())
    for code in by_value:
        if isinstance(code, FunctionType):
            used = _names_in(code.__code__) & code.__globals__.keys()
            yield from ((f"the global {name}", code.__globals__[name]) for name in sorted(used))


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if type(one) is type(code))
    return set(code.co_names).union(*inner)
