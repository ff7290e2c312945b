"""From a profile's figures to its causes and their remedies. Nothing here measures."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from robustload._faults.event import sample_name
from robustload._loader.dataloader import DataLoader
from robustload._profile.result import Profile
from robustload._profile.search import reads_files, runs_threads
from robustload._profile.trial import Trial

_MUCH = 0.3
"""A part is named as a cause from this share of a sample's time."""


class Cause(NamedTuple):
    cause: str
    message: str


def causes(profile: Profile) -> list[Cause]:
    """First a sample that stands out, then what the settings mend, then where the time goes."""
    found = list(_slow_sample(profile))
    if (best := profile.best) is not None:
        given = profile.trials[0]
        if best.keeps_up and best is given and not found:
            words = f"would wait {best.wait_share:.0%} of the time. Look at the model's step."
            return [Cause("keeps-up", f"The loader is not the bottleneck: the loop {words}")]
        found += _settings(profile, given, best)
    return [*found, *_parts(profile)]


def notes(profile: Profile) -> Iterator[str]:
    """What limits the figures, and what was not tried."""
    target, best = profile.target, profile.best
    if not profile.is_complete:
        yield "The time ran out before every setting was tried. Raise --seconds."
    if profile.busy_share > 0.3:
        yield f"Other programs kept the machine {profile.busy_share:.0%} busy, so rates may be off."
    if (slow := profile.slow_sample) is not None and not any(_slow_sample(profile)):
        yield f"The slowest was {sample_name(slow.index, slow.path)}, at {duration(slow.seconds)}."
    if type(target.loader) not in (DataLoader, torch.utils.data.DataLoader):
        name = f"{type(target.loader).__module__}.{type(target.loader).__name__}"
        yield f"What {name} adds to torch's loader is neither measured nor in the code below."
    if profile.fuse:
        yield f"In workers, {profile.fuse} The parts of a sample are timed without that."
    if target.step is None:
        yield "Give --step, the seconds of a training step, to see whether the loader keeps up."
    if best is None or best.keeps_up:
        return
    if target.may_repeat:
        yield (
            "One worker at most was tried, since each would repeat a stream that does not split "
            "itself. If yours does, return a DataLoader with num_workers=2."
        )
    if not runs_threads(profile.split):
        yield "No thread limit was tried: a sample runs no further threads."
    if not reads_files(profile.split) and not best.settings.cache:
        yield "The cache was not tried: reading and decoding take too little."


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size * (2 if size > 1 else 0.9995):
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.3f} ms"


def _slow_sample(profile: Profile) -> Iterator[Cause]:
    if (slow := profile.slow_sample) is not None and slow.seconds > profile.trials[0].epoch / 10:
        name = sample_name(slow.index, slow.path)
        words = f"takes {duration(slow.seconds)} by itself. Make it smaller, or leave it out."
        yield Cause("slow-sample", f"S{name[1:]} {words}")


def _settings(profile: Profile, given: Trial, best: Trial) -> Iterator[Cause]:
    before, after = given.settings, best.settings
    if after.persistent_workers and not before.persistent_workers:
        start = duration(max(trial.start_up for trial in profile.trials))
        yield Cause(
            "start-up",
            f"Starting the workers takes {start} in every epoch. Persistent workers start once, "
            "but do not see later changes to the dataset.",
        )
    if after.one_thread:
        yield Cause("threads", "The workers' own threads compete for the cores. Limit each to one.")
    if after.num_workers != before.num_workers:
        amount = "few" if after.num_workers > before.num_workers else "many"
        why = "" if before.num_workers else ": loading and training take turns"
        words = f"num_workers={before.num_workers} is too {amount}{why}. Use {after.num_workers}."
        yield Cause(f"too-{amount}-workers", words)


def _parts(profile: Profile) -> Iterator[Cause]:
    split = profile.split
    shares = {kind: split.share(kind) for kind in {part.kind for part in split.seconds}}
    for rank, kind in enumerate(sorted(shares, key=lambda kind: -shares[kind])):
        if not shares[kind] or (rank and shares[kind] < _MUCH):
            return
        takes = f"{shares[kind]:.0%} of a sample's time"
        parts = (part for part in split.seconds if part.kind == kind)
        top = max(parts, key=lambda part: split.seconds[part])
        most = f", {top.name} alone {split.seconds[top] / split.total:.0%}" if top.name else ""
        message = {
            "reading": f"Reading takes {takes}. "
            + _on_the_cache(profile, "A faster disk would help, or a few large files."),
            "decoding": f"Decoding takes {takes}. "
            + _on_the_cache(profile, "Smaller images would help, or a format that decodes faster."),
            "transform": f"The transforms take {takes}{most}. Shrink the data before the slow "
            "ones, or run them on the batch, on the GPU.",
            "dataset": f"The dataset's own code takes {takes}{most}. Make that cheaper, or do it "
            "once, in __init__, if it is the same in every epoch.",
            "collation": f"Collation takes {takes}. Have collate_fn work on whole tensors, or give "
            "it less to copy.",
        }
        yield Cause(kind, message[kind])


def _on_the_cache(profile: Profile, otherwise: str) -> str:
    best = profile.best
    if profile.target.settings.cache:
        return "The trials have your cache, which spares that from the second epoch on."
    if best is None or not best.settings.cache:
        was_tried = any(trial.settings.cache for trial in profile.trials)
        cache = "The cache gained too little." if was_tried else "cache=True may spare that."
        return f"{cache} {otherwise}"
    words = "The cache spares that from the second epoch on"
    if (size := best.cache_bytes) is None:
        return f"{words}."
    amount = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
    if best.cached_share == 1:
        return f"{words}, with about {amount} of memory."
    return (
        f"{words}, with about {amount}. Memory has room for {best.cached_share:.0%} of that, which "
        "the rate allows for: give cache= a directory on a local disk to keep it all."
    )
