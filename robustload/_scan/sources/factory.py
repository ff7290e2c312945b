"""The way to a user's dataset: by `module:name`, or as the object itself."""

import functools
import os
import sys
import traceback
import uuid
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from torch.utils.data import IterableDataset

from robustload._faults import classify
from robustload._scan.options import UsageError
from robustload._scan.paths import is_within
from robustload._scan.sources.snippets import Code


@dataclass(frozen=True)
class Given:
    """A dataset that was passed to `robustload.scan`."""

    value: Any
    variable: str
    """What the suggested code calls the dataset."""

    def dataset(self) -> Any:
        if not _is_loadable(self.value):
            raise UsageError(
                f"a scan takes a path, a DataFrame or a dataset, not a {type(self.value).__name__}."
            )
        return self.value

    def expression(self, code: Code) -> str:
        code.define(f"# `{self.variable}` is the dataset that was scanned.")
        return self.variable


@dataclass(frozen=True)
class Factory:
    """`module:name`, which any process can follow to the dataset."""

    target: str
    folder: str = field(default_factory=os.getcwd)
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A process makes the dataset once for each scan, however many shares of the work it gets."""

    def made(self) -> Any:
        """What the name stands for, or what it returns if it is a function or a class."""
        try:
            return _make(self)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            ours = frame.filename.startswith("<") or frame.filename == __file__
            where = "" if ours else f" (at {frame.filename}, line {frame.lineno})"
            problem = f"{self.target} gives no dataset: {classify.describe(error)}{where}"
            raise UsageError(problem) from None

    def dataset(self) -> Any:
        if not _is_loadable(dataset := self.made()):
            raise UsageError(
                f"{self.target} gives a {type(dataset).__name__}. Name a dataset, or a function or "
                "class that makes one without arguments."
            )
        return dataset

    def expression(self, code: Code) -> str:
        """Add the import to the code, which then runs from any folder."""
        folders, module = self._location()
        name, lines = self.target.rpartition(":")[2], []
        file = getattr(sys.modules[module], "__file__", None) or ""
        if any(is_within(file, folder) for folder in folders):
            code.imports.add("import sys")
            lines.append(f"sys.path[:0] = {folders!r}")
        if all(map(str.isidentifier, module.split("."))):
            lines.append(f"from {module} import {name.partition('.')[0]}")
        else:
            code.imports.add("from importlib import import_module")
            name = f"import_module({module!r}).{name}"
        code.define("\n".join(lines))
        return name + ("" if self.find() is self.made() else "()")

    def find(self) -> Any:
        """What the name stands for."""
        folders, name = self._location()
        sys.path[:0] = [folder for folder in folders if folder not in sys.path]
        module, (given, _, attribute) = import_module(name), self.target.rpartition(":")
        file = os.path.realpath(os.path.join(self.folder, os.path.expanduser(given)))
        if given.endswith(".py") and os.path.realpath(module.__file__ or "") != file:
            raise ImportError(f"the name {name} is taken by {module!r}. Rename the file.")
        return functools.reduce(getattr, attribute.split("."), module)

    def _location(self) -> tuple[list[str], str]:
        """The folders to import from, and the module's name. A file may be part of a package."""
        module = self.target.rpartition(":")[0]
        if not module.endswith(".py"):
            return [self.folder], module
        file = os.path.abspath(os.path.join(self.folder, os.path.expanduser(module)))
        home, name = os.path.split(file.removesuffix(".py"))
        top = home
        while os.path.isfile(os.path.join(top, "__init__.py")) and os.path.basename(top):
            top, package = os.path.split(top)
            name = f"{package}.{name}"
        return list(dict.fromkeys([top, home, self.folder])), name


Maker = Factory | Given


@functools.lru_cache(maxsize=4)
def _make(factory: Factory) -> Any:
    found = factory.find()
    is_dataset = not isinstance(found, type) and _is_loadable(found)
    return found if is_dataset or not callable(found) else found()


def _is_loadable(thing: object) -> bool:
    indexed = hasattr(thing, "__getitem__") and hasattr(thing, "__len__")
    return isinstance(thing, IterableDataset) or (indexed and not isinstance(thing, str | bytes))
