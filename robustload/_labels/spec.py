"""What all label specs share: a label either comes out in final form or raises `LabelError`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

from robustload._faults.types import LabelError
from robustload._labels.arrays import InvalidLabel
from robustload._labels.summary import Summary
from robustload._labels.table import Table


class Spec(ABC):
    """The base of the label specs. A spec is immutable, and its `repr` is code that makes it."""

    def __call__(self, label: Any) -> Any:
        """The label in its final form."""
        try:
            return self._convert(label)
        except InvalidLabel as invalid:
            raise Evidence(self, str(invalid), Summary.of(label)).error(invalid.unknown) from None

    @abstractmethod
    def _convert(self, label: Any) -> Any:
        """The label in its final form, or `InvalidLabel`."""

    @abstractmethod
    def _advise(self, summary: Summary) -> str:
        """A diagnosis and a fix for the labels in `summary`, or an empty string."""

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that differ from their defaults."""

    def _for_output(self) -> Self:
        """The spec that checks this spec's output, and changes none of that output."""
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._arguments(), **changes})

    def _key(self) -> Hashable:
        return tuple(self._arguments().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and type(other) is type(self) and other._key() == self._key()

    def __hash__(self) -> int:
        return hash((type(self), self._key()))

    def __repr__(self) -> str:
        arguments = self._arguments().items()
        shown = [repr(v) if name == "classes" else f"{name}={v!r}" for name, v in arguments]
        return f"{type(self).__name__}({', '.join(shown)})"


class TableSpec(Spec):
    """A spec that maps raw values to class ids."""

    _table: Table

    def _raw_classes(self) -> list[Any]:
        """The raw value of each class, in id order. The background of `Boxes` is not a class."""
        return self._table.raws()

    def _arguments(self) -> dict[str, Any]:
        arguments = {"classes": self._table.argument(), "ignore_index": self._table.ignore}
        return {name: value for name, value in arguments.items() if value is not None}

    def _for_output(self) -> Self:
        return self._replace(classes=self._table.count)

    def _key(self) -> Hashable:
        options = [item for item in self._arguments().items() if item[0] != "classes"]
        return (self._table.key(), *options)


@dataclass(frozen=True)
class Evidence:
    """Why a spec refused a label. It travels with the error, so that errors can be pooled."""

    spec: Spec
    problem: str
    summary: Summary
    note: str = ""
    mostly_bad: bool = False
    """Most of the labels that this process had checked until then were refused."""

    def error(self, unknown: tuple[Hashable, ...]) -> LabelError:
        name = repr(self.spec)
        name = name if len(name) <= 200 else f"{name[:150]} ... {name[-45:]}"
        parts = [f"{name}: {self.problem}.", self.spec._advise(self.summary), self.note]
        error = LabelError(" ".join(filter(None, parts)))
        vars(error).update(_unknown=unknown, _evidence=self)
        return error


def evidence_of(error: LabelError) -> Evidence | None:
    """The evidence of an error that a spec raised."""
    return getattr(error, "_evidence", None)
