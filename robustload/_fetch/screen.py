"""Which samples are not to be tried at all: those lost earlier, and those with a kept-out file.

A file that the dataset does not name is caught later, when the sample reaches for it.
"""

import dataclasses
import os
from functools import cached_property
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from robustload._faults.incident import Incident, KnownFile, key_of, stamp_of
from robustload._fetch import sources
from robustload._fetch.job import Job
from robustload._fetch.witness import Witness


class Screen:
    def __init__(self, job: Job, witness: Witness) -> None:
        self._dataset, self._mode, self._witness = job.dataset, job.mode, witness

    def concerns(self, indices: list[Any]) -> bool:
        """False only if `loss_of` has nothing to say about any of these samples."""
        known = self._witness.known
        return (known.wary and self._names_files) or known.may_have_lost(indices)

    def loss_of(self, index: Any) -> Incident | None:
        known = self._witness.known
        earlier = known.lost.get(key_of(index)) if known.lost else None
        if (
            earlier is not None
            and earlier.stamp == stamp_of(earlier.path)
            and self._still_reads(index, earlier.path)
            and (self._mode != "raise" or earlier.kind in ("crash", "hang"))
        ):
            return dataclasses.replace(earlier, index=index, outcome="skipped", remember=False)
        if known.wary and known.files and self._names_files:
            for path in sources.paths_of(self._dataset, index):
                if (file := known.file(path)) is not None and refuses(self._mode, file):
                    return from_quarantine(index, path, file)
        return None

    def _still_reads(self, index: Any, path: str | None) -> bool:
        """A dataset may put its files in another order between epochs."""
        own = sources.paths_of(self._dataset, index) if path is not None else ()
        return not own or os.path.abspath(path or "") in map(os.path.abspath, own)

    @cached_property
    def _names_files(self) -> bool:
        """Whether asking the dataset can tell more than the sample's own reads will.

        This may run the user's properties, so a clean run never comes here.
        """
        dataset = sources.without_subsets(self._dataset)
        # A subclass of one of our datasets may read in a way of its own.
        if "_announces_reads" in vars(type(dataset)) and dataset._announces_reads:
            return False
        try:
            named = hasattr(dataset, "sample_path") or hasattr(dataset, "samples")
        except Exception:
            return True
        return named or isinstance(dataset, Subset | ConcatDataset)


def refuses(mode: str, file: KnownFile) -> bool:
    """In raise mode an undecodable file is tried again, for the sake of its own exception."""
    return file.keep_out and (mode != "raise" or file.kind in ("crash", "hang"))


def from_quarantine(index: Any, path: str, file: KnownFile) -> Incident:
    message = f"in quarantine until it is mended or released: {file.message}"
    return Incident(index, file.kind, "skipped", message, path, file.stamp, report=file.report)
