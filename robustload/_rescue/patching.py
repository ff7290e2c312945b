"""Changes to other libraries that last exactly as long as some thread needs them.

Nothing is imported in order to be patched: a module that is missing on entry is patched as soon as
the program imports it.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, cast

Handler = Callable[..., Any]
"""Called in place of a function, as `handler(function, *args, **kwargs)`."""


class Patch:
    """One place that holds `new` for a while. What someone else has put there is left alone."""

    __slots__ = ("get", "new", "old", "put")

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], Any], old: Any, new: Any):
        self.get, self.put, self.old, self.new = get, put, old, new

    def holds(self, value: object) -> bool:
        try:
            return self.get() is value
        except (LookupError, AttributeError, ValueError):  # The place itself is gone.
            return False


Plan = Callable[[ModuleType], Sequence[Patch]]


def attribute(holder: object, name: str, old: object, new: object) -> Patch:
    """A patch of an attribute, which goes round the holder's own `__setattr__`."""
    return Patch(
        partial(getattr, holder, name), partial(object.__setattr__, holder, name), old, new
    )


def divert(function: FunctionType, handler: Handler) -> Patch:
    """Send a Python function's calls to `handler`, under whatever name they are made."""
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    # The new code must have as many free variables as the old. It runs in the function's own
    # globals, so the handler travels as a constant.
    cells = ", ".join(f"cell{number}" for number in range(len(code.co_freevars)))
    scope: dict[str, Any] = {}
    source = (
        f"def make({cells}):\n"
        " def diverted(*args, **kwargs):\n"
        "  handler = 'handler'\n"
        "  return handler(*args, **kwargs)\n"
        f"  [{cells}]\n"
        " return diverted"
    )
    exec(compile(source, "<robustload>", "exec"), scope)
    stub = scope["make"](*code.co_freevars).__code__
    constants = tuple(partial(handler, original) if c == "handler" else c for c in stub.co_consts)
    stub = stub.replace(co_consts=constants, co_name=code.co_name)
    return attribute(function, "__code__", code, stub)


class Switch:
    """Holds patches in place from the first `enter` to the last `leave`, over all threads."""

    def __init__(self) -> None:
        self._depth = 0
        self._applied: list[Patch] = []
        self._awaited: dict[str, Plan] = {}
        self._finders: list[Any] | None = None
        self._loading: set[str] = set()
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def enter(self, plans: Mapping[str, Plan]) -> None:
        """Apply each module's plan, unless the switch is on already."""
        with self._lock:
            self._depth += 1
            if self._depth > 1:
                return
            try:
                for name, plan in plans.items():
                    if (module := sys.modules.get(name)) is None:
                        self._awaited[name] = plan
                    else:
                        self._apply(plan(module))
            except BaseException:
                self.leave()
                raise
            if self._awaited:
                # A new list, since another thread may be walking through the old one.
                self._finders = sys.meta_path
                sys.meta_path = [self, *self._finders]

    def leave(self) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth:
                return
            while self._applied:
                patch = self._applied.pop()
                if patch.holds(patch.new):
                    patch.put(patch.old)
            self._awaited.clear()
            if self._finders is not None:
                finders = sys.meta_path.copy()
                if self in finders:
                    finders.remove(self)
                self._finders[:] = finders
                sys.meta_path, self._finders = self._finders, None

    def _apply(self, patches: Sequence[Patch]) -> None:
        self._applied += patches
        for patch in patches:
            if patch.holds(patch.old):
                patch.put(patch.new)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As an import finder: let an awaited module load as usual, and patch it afterwards."""
        finders: list[Any] = sys.meta_path
        if name not in self._awaited or name in self._loading or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _ThenPatch(spec.loader, partial(self._load, name))
                return cast(ModuleSpec, spec)
        return None

    def _load(self, name: str, execute: Callable[[], None]) -> None:
        self._loading.add(name)  # OpenCV imports its extension under its own name.
        try:
            execute()
        finally:
            self._loading.discard(name)
        with self._lock:
            if (plan := self._awaited.pop(name, None)) is not None:
                self._apply(plan(sys.modules[name]))


class _ThenPatch:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, load: Callable[[Callable[[], None]], None]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._load(partial(self._loader.exec_module, module))


class Patched:
    """A reusable, re-entrant context in which a switch is on."""

    def __init__(self, switch: Switch, plans: Mapping[str, Plan]) -> None:
        self._switch, self._plans = switch, plans

    def __enter__(self) -> None:
        self._switch.enter(self._plans)

    def __exit__(self, *exception: object) -> None:
        self._switch.leave()
