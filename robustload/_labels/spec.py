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
            raise Evidence(self, str(invalid), Summary.of(label), invalid.unknown).error() from None

    @abstractmethod
    def _convert(self, label: Any) -> Any:
        """The label in its final form, or `InvalidLabel`."""

    @abstractmethod
    def _advise(self, summary: Summary) -> str:
        """A diagnosis and a fix for the labels in `summary`, or an empty string."""

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that differ from their defaults, in their shortest form."""

    def _for_output(self) -> Self:
        """The spec that checks this spec's output, and changes none of that output."""
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._arguments() | changes)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._arguments() == self._arguments()

    def __hash__(self) -> int:
        return hash((type(self), *self._arguments()))

    def __repr__(self) -> str:
        arguments = self._arguments().items()
        shown = [repr(v) if name == "classes" else f"{name}={v!r}" for name, v in arguments]
        return f"{type(self).__name__}({', '.join(shown)})"


class TableSpec(Spec):
    """A spec that maps raw values to class ids."""

    _table: Table

    def _arguments(self) -> dict[str, Any]:
        arguments = {"classes": self._table.argument(), "ignore_index": self._table.ignore}
        return {name: value for name, value in arguments.items() if value is not None}

    def _raw_classes(self) -> list[Any]:
        """The raw value of each class, in id order. The background of `Boxes` is not a class."""
        return self._table.raws()

    def _for_output(self) -> Self:
        return self._replace(classes=self._table.count)


@dataclass(frozen=True)
class Evidence:
    """Why a spec refused a label. It travels with the error, so that errors can be pooled."""

    spec: Spec
    problem: str
    summary: Summary
    unknown: tuple[Hashable, ...]
    """The raw values that the spec has no class for."""
    note: str = ""
    mostly_bad: bool = False
    """Most of the labels that this process had checked until then were refused."""

    def error(self) -> LabelError:
        name = repr(self.spec)
        name = name if len(name) <= 200 else f"{name[:150]} ... {name[-45:]}"
        parts = [f"{name}: {self.problem}.", self.spec._advise(self.summary), self.note]
        error = LabelError(" ".join(filter(None, parts)))
        vars(error).update(_unknown=self.unknown, _evidence=self)
        return error


def evidence_of(error: LabelError) -> Evidence | None:
    """The evidence of an error that a spec raised."""
    return getattr(error, "_evidence", None)
