"""An import finder that lets chosen modules load as usual, and makes a call after each."""

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from typing import Any, cast


class ImportHook:
    """Stands first in `sys.meta_path` from `install` to `remove`. Both make a new list, since
    another thread may be walking through the old one."""

    def __init__(self, imported: Callable[[], None], modules: Iterable[str] = ()) -> None:
        self.imported = imported
        self.modules = set(modules)
        """The names of the modules whose import is followed by a call of `imported`."""
        self.running: set[str] = set()
        """Those of the modules whose code is running now."""

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]

    def remove(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders: list[Any] = sys.meta_path
        # OpenCV's package imports its extension under the package's own name.
        if name not in self.modules or name in self.running or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)
                return cast(ModuleSpec, spec)
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._hook.running.add(name := module.__spec__.name)
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.running.discard(name)
        self._hook.imported()
