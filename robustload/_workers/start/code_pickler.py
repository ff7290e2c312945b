"""Pickle by value the functions and classes that a new process could not import.

Those are lambdas, local classes, and whatever a notebook or a script defines that the worker does
not run. Their globals go with them, into the worker's own main module.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from robustload._workers.start.main_module import MainModule

_MAIN = ("__main__", "__mp_main__")
_CACHED_FUNCTION = type(functools.cache(len))
_PROTOCOL = 4
"""multiprocessing's. Under 5, a read-only array would arrive read-only."""


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For one object, which `load` rebuilds. `reducers` go before cloudpickle's."""

    def __init__(
        self, script: MainModule, reducers: Mapping[type, Callable[[Any], Any]] | None = None
    ) -> None:
        self._file, self._script = io.BytesIO(), script
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **(reducers or {})}
        super().__init__(self._file, _PROTOCOL)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _MainGlobals()
        self.by_value: list[Any] = []
        self.modules: set[str] = set()
        """Those that loading the pickle imports."""

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.dump([(one.__module__, one.__name__, one) for one in self.by_value if _is_named(one)])
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is functools.cached_property:  # it holds a lock
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is _CACHED_FUNCTION and not self._can_import(value):
            self.by_value.append(value)
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is CodeType:  # cloudpickle leaves out the file's name, which a stack must show
            return _from_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        if kind is ModuleType:
            if _is_loose(value.__name__):
                return _by_value(value, self.dispatch_table[ModuleType], value)
            self.modules.add(value.__name__)
        elif kind is FunctionType or kind is type(len) or issubclass(kind, type):
            return self._reduce_code(value)
        return NotImplemented

    def _reduce_code(self, code: Any) -> Any:
        module = code.__module__
        if module in _MAIN and self._can_import(code):
            return NotImplemented
        if _is_loose(module):
            reduced = _by_value(sys.modules[module], super().reducer_override, code)
        else:
            reduced = super().reducer_override(code)
        if reduced is not NotImplemented:
            self.by_value.append(code)
        elif isinstance(module, str):
            self.modules.add(module)
        return reduced

    def _can_import(self, code: Any) -> bool:
        if _look_up(code) is not code:
            return False
        if code.__module__ not in _MAIN:
            return not _is_loose(code.__module__)
        outermost = code.__qualname__.partition(".")[0]
        return self._script.is_imported and outermost not in self._script.guarded_names


def load(data: bytes) -> Any:
    """What came by value is also put under its name, so that a batch can hold its instances."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for module, name, code in unpickler.load():
        setattr(_module_named(module), name, code)
    return value


def _module_named(name: str) -> ModuleType:
    if package := name.rpartition(".")[0]:
        _module_named(package)
    return sys.modules.setdefault(name, ModuleType(name))


class _MainGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    """multiprocessing's main module is a copy of the globals that the script's functions use."""
    copy = vars(sys.modules["__main__"])
    spaces = (one.__globals__ for one in copy.values() if type(one) is FunctionType)
    return next((space for space in spaces if space.get("__name__") == "__mp_main__"), copy)


def _from_file(name: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=name)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _by_value(module: ModuleType, reduce: Callable[[Any], Any], value: Any) -> Any:
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return reduce(value)
    cloudpickle.register_pickle_by_value(module)
    try:
        return reduce(value)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _look_up(code: Any) -> Any:
    """What the function's or the class's own name leads to."""
    with suppress(Exception):
        return functools.reduce(getattr, code.__qualname__.split("."), sys.modules[code.__module__])
    return None


def _is_named(code: Any) -> bool:
    return _look_up(code) is code and code.__qualname__ == code.__name__


def _is_loose(name: Any) -> bool:
    """Whether a module was loaded from a Python file that `import` would not find."""
    module = sys.modules.get(name) if isinstance(name, str) and name not in _MAIN else None
    if module is None or not str(vars(module).get("__file__")).endswith(".py"):
        return False
    return not _is_found(name.partition(".")[0], tuple(sys.path))


@functools.lru_cache(256)
def _is_found(package: str, search_path: tuple[str, ...]) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) is not None for finder in finders)
