"""Replace attributes of other libraries for exactly as long as some thread needs it.

Nothing is imported in order to be patched: a module that is missing is patched as soon as the
program imports it. A value that the program has put over one of ours is left in place.
"""

import functools
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

from robustload._import_hook import ImportHook

Handler = Callable[..., Any]
"""Called in place of a function, as `handler(function, *args, **kwargs)`."""

Wrap = Callable[[Any, str], Any]
"""Makes an attribute's replacement from its value and its target."""

_MISSING: Any = object()

LOCK: Any = threading.RLock()
"""Held while anything is patched or put back."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOCK._at_fork_reinit)


class StandIn(functools.partial[Any]):
    """Takes a function's place and sends its calls to a handler. It is pickled by name.

    A program that imports the function's name meanwhile keeps the stand-in for good, so a handler
    must check that its switch is on. As a `partial` it adds no frame of its own to each read.
    """

    __slots__ = ("__wrapped__", "target")
    __wrapped__: Callable[..., Any]
    target: str

    def __new__(cls, handler: Handler, original: Callable[..., Any], target: str) -> Self:
        # A traceback that held the function itself would look like a new alias of it.
        self = super().__new__(cls, handler, original.__call__)  # type: ignore[operator]
        self.__wrapped__, self.target = original, target
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """In a class it stays a plain function, as one written in C does."""
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.target,)


def function(handler: Handler) -> Wrap:
    """Send the calls of a module's function to `handler`."""
    return functools.partial(StandIn, handler)


def method(handler: Handler) -> Wrap:
    """Send the calls of a class's method to `handler`."""

    def wrap(original: Callable[..., Any], target: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        return wrapper

    return wrap


def cached(name: str) -> Handler:
    """The handler `"module:function"` of this package, which only a loader with a cache imports."""
    find = functools.cache(functools.partial(pkgutil.resolve_name, f"{__package__}.{name}"))
    return lambda *args, **kwargs: find()(*args, **kwargs)


def above(handler: Handler, cache_handler: Handler) -> Handler:
    """The guard `handler`, with the cache between it and the library: no hit gets past a guard."""

    def handle(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not GUARDING.depth:
            return (cache_handler if CACHING.depth else handler)(original, *args, **kwargs)
        if CACHING.depth:
            original = functools.partial(cache_handler, original)
        return handler(original, *args, **kwargs)

    return handle


class Patch:
    """One attribute, as `"module:dotted.name"`, that is replaced while any of its switches is on.

    With `adds`, the attribute need not exist. Otherwise a library that lacks it is left alone.
    """

    # With no `__dict__`, the search for aliases can tell `old` from the program's own references.
    __slots__ = (
        "_adds",
        "_owners",
        "_target",
        "_wrap",
        "get",
        "holder",
        "module",
        "name",
        "new",
        "old",
        "switches",
    )

    def __init__(self, target: str, wrap: Wrap, *switches: "Switch", adds: bool = False) -> None:
        self.module, _, path = target.partition(":")
        *self._owners, self.name = path.split(".")
        self.switches = switches
        self.holder: Any = None
        self.get: Callable[..., Any] = {}.get
        """Looks a name up in the holder's own namespace."""
        self.old = self.new = _MISSING
        self._target, self._wrap, self._adds = target, wrap, adds

    def locate(self) -> bool:
        """Find the object that has the attribute. False if there is none yet."""
        holder = sys.modules.get(self.module)
        for name in self._owners:
            holder = getattr(holder, name, None)
        if holder is None or not (self._adds or hasattr(holder, self.name)):
            return False
        self.holder, self.get = holder, vars(holder).get
        self.adopt(self.get(self.name, _MISSING))
        return True

    def is_wanted(self) -> bool:
        """Whether another switch is on, when one has just gone off."""
        return len(self.switches) > 1 and any(switch.depth for switch in self.switches)

    def adopt(self, value: Any) -> None:
        """Wrap what the attribute holds now."""
        if isinstance(value, StandIn) and value.target == self._target:
            self.old, self.new = value.__wrapped__, value  # The program saved and restored ours.
        elif value is _MISSING and not self._adds:
            self.old = self.new = _MISSING
        else:
            self.old, self.new = value, self._wrap(value, self._target)


class Switch:
    """A context that keeps its patches applied from the first entry to the last exit.

    One is entered for every batch, so its loops make no calls that they can do without.
    """

    def __init__(self) -> None:
        self.depth = 0
        """Entries that have not been left, over all threads."""
        self._located: list[Patch] = []
        self._awaited: dict[str, list[Patch]] = {}
        """By module, the patches whose attributes have not been found."""

    def add(self, patch: Patch) -> None:
        self._awaited.setdefault(patch.module, []).append(patch)

    def __enter__(self) -> None:
        with LOCK:
            self.depth += 1
            if self.depth == 1:
                try:
                    self.apply()
                except BaseException:
                    self.__exit__(None, None, None)
                    raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with LOCK:
            self.depth -= 1
            if self.depth:
                return
            others = WATCHING.depth or GUARDING.depth or CACHING.depth
            for patch in self._located:
                if others and patch.is_wanted():
                    continue
                if patch.get(patch.name) is patch.new:
                    if patch.old is _MISSING:
                        delattr(patch.holder, patch.name)
                    else:
                        setattr(patch.holder, patch.name, patch.old)
            if not others:
                _imports.remove()

    def apply(self) -> None:
        """Apply every patch whose module is imported, and wait for the other modules."""
        for module in self._awaited:
            if module in sys.modules:
                self._locate()
                break
        for patch in self._located:
            value = patch.get(patch.name, _MISSING)
            if value is not patch.old and value is not patch.new:
                patch.adopt(value)
            if patch.new is not _MISSING:
                setattr(patch.holder, patch.name, patch.new)
        if self._awaited:
            _imports.install()

    def _locate(self) -> None:
        for module in (self._awaited.keys() & sys.modules.keys()) - _imports.running:
            for patch in self._awaited.pop(module):
                if patch.locate():
                    self._located.append(patch)
                else:
                    self.add(patch)


def _after_import() -> None:
    with LOCK:
        for switch in (WATCHING, GUARDING, CACHING):
            if switch.depth:
                switch.apply()


def connect(patches: Iterable[Patch]) -> None:
    """Give each patch to its switches."""
    for patch in patches:
        _imports.modules.add(patch.module)
        for switch in patch.switches:
            switch.add(patch)


_imports = ImportHook(_after_import)
WATCHING, GUARDING, ROUTING, CACHING = Switch(), Switch(), Switch(), Switch()
