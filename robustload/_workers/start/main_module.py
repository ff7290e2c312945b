"""Whether a new process may import the program's main module, and what it would find there.

A script is guarded if the statement that is running lies under `if __name__ == "__main__"`. A
worker imports such a script, as under torch, for the settings at its top. A script without that
guard, or a notebook, must not run again.
"""

import ast
import functools
import multiprocessing.process
import os
import sys
import threading
import tokenize
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

_unguarded: set[str] = set()
"""Scripts that have started a worker outside their guard, as they would again on import."""


class MainModule(NamedTuple):
    """With neither `name` nor `path`, a worker does not import the main module."""

    name: str | None = None
    path: str | None = None
    guarded_names: frozenset[str] = frozenset()
    """What the script defines under its guard, which an import leaves out."""
    unguarded: bool = False
    """It is a script that multiprocessing would have run again."""

    @property
    def is_imported(self) -> bool:
        return bool(self.name or self.path)


def examine() -> MainModule:
    module = sys.modules["__main__"]
    name: str | None = getattr(getattr(module, "__spec__", None), "name", None)
    file: str | None = getattr(module, "__file__", None)
    if file is None or (name or "").rpartition(".")[2] == "__main__":
        return MainModule()  # a notebook, a prompt, or a package's `__main__`
    path = os.path.normpath(os.path.join(vars(multiprocessing.process)["ORIGINAL_DIR"] or "", file))
    guards, lines = _guards(path), list(_running_lines(module))
    inside = any(
        guard.lineno <= line <= (guard.end_lineno or 0) for guard in guards for line in lines
    )
    imported_here = module.__name__ == "__mp_main__"
    if path in _unguarded or not (imported_here or inside or (guards and not lines)):
        _unguarded.add(path)
        return MainModule(unguarded=True)
    return MainModule(name, path, frozenset().union(*map(_defined, guards)))


def _running_lines(module: ModuleType) -> Iterator[int]:
    """The lines of the module that the main thread is in. None once the script has ended."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals is vars(module):
            yield frame.f_lineno
        frame = frame.f_back


@functools.cache
def _guards(path: str) -> list[ast.If]:
    try:
        with tokenize.open(path) as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return []
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.If))
    return [node for node in tests if _asks_for_main(node.test)]


def _asks_for_main(test: ast.expr) -> bool:
    words = {getattr(node, "id", getattr(node, "value", None)) for node in ast.walk(test)}
    return {"__name__", "__main__"} <= words and "__mp_main__" not in words


def _defined(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        else:
            yield from _defined(child)
