"""The part of `robustload run` that lives in each of the program's processes.

It starts while torch is being imported, so whatever needs torch is imported later.
"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustload._faults.types import Fault
from robustload._loader.active import NextBatch
from robustload._loader.install import Installation
from robustload._run import CALLER, VARIABLE, label_spec
from robustload._run.death import DeathWatch
from robustload._run.notes import Note, Notes

if TYPE_CHECKING:
    from robustload._loader.keeper import Keeper
    from robustload._run.check import Checks


class _Run(Installation):
    def __init__(self, options: dict[str, Any], folder: str, check: int) -> None:
        self._totals_folder, self._notes = Path(folder), Notes(folder)
        self._labels: str | None = options.pop("labels", None)
        self._batches_to_check = check
        self._checks: Checks | None = None
        self._death = DeathWatch(self._notes)
        self._noted: set[tuple[str, str | None]] = set()
        if "value_range" in options:
            options["value_range"] = tuple(options["value_range"])
        super().__init__(options, CALLER)

    def _note_fault(self, fault: Fault, loader_name: str | None) -> None:
        super()._note_fault(fault, loader_name)
        self._notes.add_fault(fault, loader_name)

    def _note_loader(self, loader: Any) -> None:
        from robustload._loader.keeper import keeper_of
        from robustload._user.dataset_info import root_of

        if self._labels is not None:
            self._options["labels"], self._labels = label_spec.parse(self._labels), None
        self._death.follow(keeper := keeper_of(loader))
        note = Note("loader", keeper.name, path=root_of(loader.dataset), number=loader.num_workers)
        if note[:2] in self._noted and not keeper.epochs:
            note = Note("made anew", keeper.name)
        if note[:2] not in self._noted:
            self._noted.add(note[:2])
            self._notes.add(note)
        if self._batches_to_check:
            from robustload._run.check import Checks

            self._checks = self._checks or Checks(self._batches_to_check, self._notes)
            self._checks.begin(loader)

    def _note_epoch(self, loader: Any, next_batch: NextBatch, clock: Any) -> NextBatch:
        return next_batch if self._checks is None else self._checks.watch(loader, next_batch, clock)

    def _note_dropped(self, keeper: "Keeper") -> None:
        self._death.keep_last_batch(keeper)

    def _note_left_alone(self, name: str) -> None:
        super()._note_left_alone(name)
        self._notes.add(Note("left alone", name))


def start() -> None:
    if settings := os.environ.get(VARIABLE):
        _Run(**json.loads(settings))
