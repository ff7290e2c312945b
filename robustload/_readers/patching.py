"""Send the calls of another library's function to a handler, without harm to the program.

A library's Python function is changed in place: it gets code that calls the handler. It stays the
same object, so each alias of it is patched too, and `pickle` still finds it by its name. `inspect`,
and so TorchScript, follows `__wrapped__` to the original.

Anything else, such as a function written in C, is replaced by a `StandIn` under its name.
"""

import copyreg
import functools
import inspect
import operator
import pkgutil
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Self

from robustload._platform import after_each_fork
from robustload._readers import aliases

Handler = Callable[..., Any]
"""Called in place of a function, as `handler(function, *args, **kwargs)`."""

_MARK = "_robustload_target"
_lock: Any = threading.RLock()
after_each_fork(lambda: _lock._at_fork_reinit())

_originals: dict[int, tuple[object, str]] = {}
"""By id, each of the libraries' own functions that a handler is given, and its target."""


def is_original(function: object) -> bool:
    """Whether a handler's function is the library's own. One that the program has put in its place
    may do anything, so its results are never cached."""
    return id(function) in _originals


class Patch:
    """One function, as `"module:dotted.name"`. A library that lacks it is left alone.

    `after` names a further module, without which the patch is not needed. With `find_aliases`, the
    program's aliases of a function written in C are replaced as well.
    """

    def __init__(
        self, target: str, handler: Handler, *, after: str = "", find_aliases: bool = False
    ) -> None:
        module, _, path = target.partition(":")
        *self._owners, self.name = path.split(".")
        self.modules = (module, after) if after else (module,)
        self.target, self._handler, self._find_aliases = target, handler, find_aliases

    def apply(self) -> None:
        holder: Any = sys.modules.get(self.modules[0])
        for name in self._owners:
            holder = getattr(holder, name, None)
        names = getattr(holder, "__dict__", {})
        with _lock:
            if not callable(names.get(self.name)) or hasattr(names[self.name], _MARK):
                return
            search = self._find_aliases and aliases.exist(names, self.name)
            function = names[self.name]
            own = self._is_own(function)
            if own and type(function) is FunctionType and not function.__closure__:
                self._change_in_place(function)
                return
            stand_in = StandIn(self._handler, function, self.target)
            if own:
                _originals[id(function)] = function, self.target
            if type(function) is BuiltinFunctionType:
                copyreg.pickle(BuiltinFunctionType, _reduce_builtin)
            setattr(holder, self.name, stand_in)
            if own and search:
                aliases.replace(function, stand_in)

    def _is_own(self, function: object) -> bool:
        if type(function) is not FunctionType:
            return type(function) is BuiltinFunctionType
        package: str = function.__globals__.get("__name__", "").partition(".")[0]
        return package == self.modules[0].partition(".")[0]

    def _change_in_place(self, function: FunctionType) -> None:
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        functools.update_wrapper(original, function)
        del original.__wrapped__  # type: ignore[attr-defined]
        _originals[id(original)] = original, self.target
        signature = inspect.signature(function)
        vars(function).update(__wrapped__=original, __signature__=signature, **{_MARK: self.target})
        # In this order, the function works at every moment for a thread that calls it.
        handle = functools.partial(self._handler, original)
        function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_robustload": handle}
        function.__code__ = _forward.__code__
        function.__defaults__ = None


def _forward(*args: Any, _robustload: Callable[..., Any], **kwargs: Any) -> Any:
    """The code of each function that is changed in place. It runs with that function's globals."""
    return _robustload(*args, **kwargs)


class StandIn(functools.partial[Any]):
    """Takes a function's place, and passes for it when it is compared, copied or pickled."""

    _robustload_target: str

    def __new__(cls, handler: Handler, function: Any, target: str) -> Self:
        self = super().__new__(cls, handler, function)
        self._robustload_target, self.__doc__ = target, function.__doc__
        self.__module__ = target.partition(":")[0]
        return self

    @property
    def __wrapped__(self) -> Any:
        return self.args[0]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and type(self.__wrapped__) is FunctionType
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is (other.__wrapped__ if isinstance(other, StandIn) else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __copy__(self, memo: object = None) -> Self:
        return self

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        target = self._robustload_target
        if type(self.__wrapped__) is BuiltinFunctionType and pkgutil.resolve_name(target) is self:
            return target.partition(":")[2]
        return operator.getitem, ((self.__wrapped__,), 0)


def _reduce_builtin(function: Any) -> Any:
    """`pickle` refuses a function whose name now leads to another object."""
    found = _originals.get(id(function))
    return function.__reduce__() if found is None else (pkgutil.resolve_name, (found[1],))
