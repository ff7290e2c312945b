"""The last batch of a program that has died: its files, and any sample that is unlike the rest.

The batch itself is gone, so its samples are loaded again, in a probe, with others to compare.
"""

import operator
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from robustload import _readers
from robustload._epoch.batches import BatchInfo
from robustload._faults.event import key_of
from robustload._faults.known import KnownFaults
from robustload._faults.rules import Rules
from robustload._faults.trace import current
from robustload._fetch.config import FetchConfig
from robustload._fetch.probes import Probes
from robustload._fetch.progress import Progress
from robustload._fetch.recovery import Attempt
from robustload._fetch.workspace import Workspace
from robustload._run import odd_sample
from robustload._user import blame, dataset_info

_OTHERS = 100
_LISTED = 64
_POINTED_AT = 3


class _Sample(NamedTuple):
    files: tuple[str, ...]
    traits: odd_sample.Traits


def describe(loader: str, batches: Sequence[BatchInfo]) -> list[str]:
    """`batches` are the last one, and perhaps the one before: a GPU reports its errors late."""
    last, dataset = batches[0], batches[0]._dataset
    lines = [
        f"When it died, the program had batch {last.number} of epoch {last.epoch} from {loader}."
    ]
    if dataset is None:
        return lines
    recent = {key_of(index): index for batch in batches for index in batch.indices}
    others = [one for one in dataset_info.spread(dataset, _OTHERS) if one not in recent]
    samples = _load(dataset, [*recent.values(), *others])
    rest = [samples[key].traits for key in others if key in samples]

    def name(index: Any) -> str:
        files = samples[key].files if (key := key_of(index)) in samples else ()
        files = dataset_info.paths_of(dataset, index) or files
        return " + ".join(map(repr, files)) or f"sample {key!r}"

    def odd(batch: BatchInfo) -> Iterator[str]:
        for key in samples.keys() & map(key_of, batch.indices):
            near = (one.traits for other, one in samples.items() if other != key)
            peers = rest if len(rest) >= odd_sample.FEWEST_PEERS else list(near)
            if words := odd_sample.difference(samples[key].traits, peers):
                yield f"{name(recent[key])}: {words}."

    more = f" and {len(last.indices) - _LISTED:,} more" * (len(last.indices) > _LISTED)
    lines.append(f"  In that batch: {', '.join(map(name, last.indices[:_LISTED]))}{more}.")
    for batch, where in zip(batches, ("", ", in the batch before"), strict=False):
        if found := sorted(odd(batch)):
            return [*lines, *(f"  Unlike the rest{where}: {one}" for one in found[:_POINTED_AT])]
    if len(samples) > odd_sample.FEWEST_PEERS and samples.keys() >= recent.keys():
        lines.append("  Loaded again, none is unlike the other samples in its shape or labels.")
    return lines


def _load(dataset: Any, indices: list[Any]) -> dict[Any, _Sample]:
    """Those that load in the time that a probe has. A file that most samples open is nobody's."""
    space = Workspace(FetchConfig(dataset, list), KnownFaults(), Progress(), None)
    space.begin(Rules())
    _readers.patch()
    blame.hear_opens(space.reads.note_file)  # also where there is no fork: this process is ending
    outer, current.context = current.context, space.reads
    try:
        samples = Probes(space, operator.getitem, list).watched(indices, _sample_of)
    finally:
        current.context = outer
    readers = Counter(path for sample in samples.values() for path in sample.files)
    shared = {path for path, count in readers.items() if count > max(len(samples) / 2, 1)}
    return {
        key: one._replace(files=tuple(path for path in one.files if path not in shared))
        for key, one in samples.items()
    }


def _sample_of(attempt: Attempt) -> _Sample:
    if attempt.error is not None:
        raise attempt.error
    files = tuple(filter(os.path.isfile, attempt.opened or ()))
    return _Sample(files, odd_sample.traits_of(attempt.sample))
