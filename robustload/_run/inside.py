"""The part of `robustload run` that lives in each of the program's processes."""

import json
import os

from robustload._faults.types import Fault
from robustload._loader.install import Installation
from robustload._run import CALLER, VARIABLE
from robustload._run.tally import TallyWriter


class _Tallied(Installation):
    def __init__(self, options: dict[str, object], folder: str) -> None:
        self._tally = TallyWriter(folder)
        super().__init__(options, CALLER)

    def _note_fault(self, fault: Fault, loader_name: str | None) -> None:
        super()._note_fault(fault, loader_name)
        self._tally.fault(fault)

    def _note_loader(self, loader: object) -> None:
        self._tally.loader()

    def _note_left_alone(self, name: str) -> None:
        super()._note_left_alone(name)
        self._tally.left_alone(name)


def start() -> None:
    if settings := os.environ.get(VARIABLE):
        _Tallied(**json.loads(settings))
