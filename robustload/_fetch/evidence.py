"""Gather what is needed to blame a file for a sample that failed in this process."""

import os
import time
from dataclasses import replace
from typing import Any

from robustload._faults import classify
from robustload._faults.blame import Blame, Evidence, FileUse, blame
from robustload._faults.event import FaultEvent, key_of
from robustload._faults.types import DecodeError
from robustload._fetch import dataset_info
from robustload._fetch.read_context import listen_to_opens
from robustload._fetch.tries import Attempt, Tries
from robustload._fetch.workspace import Workspace
from robustload._platform import path_key

_SURVEY_SECONDS = 1.0
"""For loading other samples to see which files they read. It is spent once in an epoch."""


def named_file_use(dataset: Any, index: Any, use: FileUse) -> FileUse:
    """Add to `use` what a dataset that names its files says of other samples."""
    near = dataset_info.neighbours(dataset, index)
    for other in near if use.is_enough else dataset_info.scattered(dataset, index):
        if other not in use:
            use.add(other, dataset_info.paths_of(dataset, other))
    return use


class FileFinder:
    def __init__(self, workspace: Workspace, tries: Tries) -> None:
        self._dataset, self._tries = workspace.config.dataset, tries
        self._use: FileUse | None = None
        self._surveyed = False

    def plain(self, index: Any, attempt: Attempt) -> str | None:
        """The file that a failure is plainly about. This is quick, and loads nothing."""
        error, context = attempt.error, attempt.context
        if isinstance(error, DecodeError) and error.path is not None:
            return error.path
        named = [] if error is None else classify.files_named_by(error)
        own = dataset_info.paths_of(self._dataset, index)
        found = context.decoding or context.failed_on
        return found or next((paths[0] for paths in (named, own) if len(paths) == 1), None)

    def neighbours_name(self, index: Any, path: str | None) -> bool:
        """Whether the dataset gives this file for the samples beside this one, as for the pages
        of one TIFF, which may well be sound."""
        near = dataset_info.neighbours(self._dataset, index)
        return any(path in dataset_info.paths_of(self._dataset, other) for other in near)

    def with_file(self, event: FaultEvent, attempt: Attempt | None) -> FaultEvent:
        """A loss with the file that is to blame, or with the candidates where none can be."""
        evidence = self._evidence(event, attempt)
        verdict = Blame(evidence.decoding)
        if evidence.needs_others:
            verdict = blame(evidence, self._others(event.index, evidence), key_of(event.index))
        message = verdict.explain(event.message, evidence)
        return replace(event, path=verdict.path, candidates=verdict.candidates, message=message)

    def _evidence(self, event: FaultEvent, attempt: Attempt | None) -> Evidence:
        own = dataset_info.paths_of(self._dataset, event.index)
        if attempt is None or attempt.error is None:  # the sample loaded, and then did not fit
            own, named = own[-1:] if event.cause == "label" else own[:1], []
        else:
            named = classify.files_named_by(attempt.error)
            failed_on = attempt.context.decoding or attempt.context.failed_on
            if named and isinstance(attempt.error, DecodeError):
                return Evidence(decoding=named[0])
            if named and event.cause in ("missing", "permission"):
                return Evidence(decoding=named[0])  # no good sample can be reading that file
            if failed_on is not None:
                return Evidence(decoding=failed_on)
        if own:  # another file that the error names may be the table that all samples come from
            alike = [path for path in named if _stem(path) in map(_stem, own)]
            return Evidence(named=_spelled_as(own, alike), own=own)
        if not _may_have_read(attempt := attempt or self._again(event.index)):
            return Evidence(named=named)
        listen_to_opens()
        if (attempt := self._again(event.index)) is None:
            return Evidence(named=named)
        opened = list(attempt.context.opened)
        return Evidence(None, _spelled_as(opened, named), (), opened, attempt.saw_all_reads)

    def _again(self, index: Any) -> Attempt | None:
        return next((attempt for _, attempt in self._tries.each([index])), None)

    def _others(self, index: Any, evidence: Evidence) -> FileUse:
        dataset = self._dataset
        use = self._use = self._use or FileUse(dataset_info.length_of(dataset))
        if evidence.own:
            return named_file_use(dataset, index, use)
        if not set(evidence.suspects) & set(evidence.opened):
            return use  # only a C library reads the file, so other samples would show nothing
        near = dataset_info.neighbours(dataset, index)
        others = near if self._surveyed else dataset_info.scattered(dataset, index)
        self._surveyed, end = True, time.monotonic() + _SURVEY_SECONDS
        for other, attempt in self._tries.each(other for other in others if other not in use):
            if attempt.error is None:
                use.add(other, attempt.context.opened, attempt.saw_all_reads)
            if other not in near and (use.is_enough or time.monotonic() > end):
                break
        return use


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def _may_have_read(attempt: Attempt | None) -> bool:
    return attempt is not None and (attempt.reads is None or attempt.reads.calls > 0)


def _spelled_as(known: Any, paths: list[str]) -> list[str]:
    """Each of `paths` in the spelling that it has among the `known` paths, if it is there."""
    spelling = {path_key(path): path for path in known}
    return [spelling.get(path_key(path), path) for path in paths]
