"""What is known of a batch's samples before they are tried."""

from dataclasses import replace
from typing import Any, NamedTuple

from robustload._faults.event import FaultEvent, key_of
from robustload._fetch import dataset_info
from robustload._fetch.read_context import keeps_out
from robustload._fetch.workspace import Workspace
from robustload._platform import path_key


class Screening(NamedTuple):
    special: dict[int, FaultEvent | None]
    """By position: the loss of a sample that is not to be tried, or `None` for a sample that has
    crashed a worker before, and whose reads must be watched."""
    unnamed: bool
    """Some sample's files are not known beforehand, so its reads must be checked as they come."""


CLEAR = Screening({}, unnamed=False)


def screen(workspace: Workspace, indices: list[Any]) -> Screening:
    """Asking a dataset for its files may run the user's properties, so a clean run never does."""
    known, dataset = workspace.known, workspace.config.dataset
    ask = known.check_files and bool(known.files) and not dataset_info.announces_reads(dataset)
    # An alias of OpenCV's reader is reached only in a watched try.
    watch_all = "cv2.imread" in known.routed
    if not (ask or watch_all or known.crashed_on or known.may_have_lost(indices)):
        return CLEAR
    special: dict[int, FaultEvent | None] = {}
    unnamed = False
    for position, index in enumerate(indices):
        key = key_of(index)
        if key in known.lost and _still_lost(workspace, index, known.lost[key]):
            special[position] = replace(known.lost[key], index=index, action="skipped")
            continue
        if watch_all or key in known.crashed_on:
            special[position] = None
        if ask:
            paths = dataset_info.paths_of(dataset, index)
            unnamed = unnamed or not paths
            for path in paths:
                if (file := known.file(path)) is not None and keeps_out(file, workspace.config):
                    special[position] = file.loss(index, path)
                elif file is not None and file.crashed_in:
                    special.setdefault(position, None)
    return Screening(special, unnamed)


def _still_lost(workspace: Workspace, index: Any, loss: FaultEvent) -> bool:
    if workspace.config.mode == "raise" and loss.public_kind == "error":
        return False
    if loss.path is None:
        return True
    # A dataset may put its files in another order between epochs.
    own = dataset_info.paths_of(workspace.config.dataset, index)
    same_file = not own or path_key(loss.path) in map(path_key, own)
    return same_file and workspace.known.file(loss.path) is not None
