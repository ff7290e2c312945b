"""Fit a mid-epoch checkpoint to another rank, or to another number of workers or ranks.

Every sample that the epoch had not delivered still comes once. The random draws are then no longer
those of an unbroken run, and each function here says so in the log.
"""

from dataclasses import replace
from typing import Any

from robustload._epoch.checkpoint import FORMAT, Checkpoint, EpochPlace
from robustload._faults.text import logger
from robustload._fetch.config import WorkerState
from robustload._sampling import samplers
from robustload._sampling.indices import CannotResume, IndexSource, SamplerPlace, share_of
from robustload._user import rng


def _warn(news: str) -> None:
    logger.warning(
        "robustload: %s. Random augmentations may differ from those of an unbroken run.", news
    )


def fresh_states(
    saved: Checkpoint, place: EpochPlace, workers: int, rank: int
) -> list[WorkerState]:
    """For workers that no saved state fits. They must not repeat the epoch's first draws."""
    salt = hash((saved.epoch, saved.sampler.offset, place.handed_out, rank))
    own = [state for state in place.states if "dataset" in state]
    states = [WorkerState(reseed=salt) for _ in range(workers or 1)]
    for number, state in enumerate(states if own else ()):
        state["dataset"] = own[number % len(own)]["dataset"]
    return states


def for_another_rank(saved: Checkpoint, rank: int, own_random: rng.Snapshot | None) -> Checkpoint:
    """Some trainers save rank 0's state and load it on every rank. Another rank takes from it how
    far the epoch had come. It takes the random states too, unless it was seeded differently, and
    so has its `own_random`."""
    place = saved.place
    if place is not None:
        names = (*rng.GLOBALS, "held", "start", "count", "holes")
        states: Any = [
            {name: one for name, one in state.items() if name in names} for state in place.states
        ]
        if own_random is not None and not any("count" in state for state in states):
            states = fresh_states(saved, replace(place, states=()), len(states), rank)
        place = replace(place, states=states)
    if saved.mid_epoch:
        _warn(f"rank {rank} resumes from rank {saved.rank}'s state")
    sampler = replace(saved.sampler, own={}, own_iterator=None, own_at=0)
    random = own_random or saved.random
    return replace(saved, random=random, sampler=sampler, place=place, dataset=())


def for_other_workers(
    saved: Checkpoint, place: EpochPlace, source: IndexSource, workers: int
) -> EpochPlace:
    """The batches that were being loaded are handed out anew."""
    _warn(f"resuming with num_workers={workers} from a state of {len(place.states)}")
    first = place.handed_out - len(place.pending)
    source.batches |= {
        new: source.batches[old] for new, (old, _) in enumerate(place.pending, first)
    }
    states = fresh_states(saved, place, workers, saved.rank)
    return replace(place, states=states, pending=(), handed_out=first, next_worker=0)


def for_other_ranks(
    saved: Checkpoint, place: EpochPlace, loader: Any
) -> tuple[SamplerPlace, EpochPlace]:
    """All ranks have delivered as many batches, which together are the first so many samples of
    the sampler's order. The new ranks share out the rest. The sampler's epoch must be set."""
    sampler, before = samplers.sampler_of(loader), saved.loader["number of ranks"]
    size, done = saved.loader["batch_size"] or 1, place.handed_out - len(place.pending)
    if [number for number, _ in place.pending] != list(range(done, place.handed_out)):
        raise CannotResume("its batches were delivered out of order", "Resume on as many ranks.")
    share = share_of(sampler, saved.sampler.offset, before, saved.rank)
    for number, batch in saved.sampler.batches.items():
        if (batch if saved.loader["batch_size"] else [batch]) != share[number * size :][:size]:
            raise CannotResume(
                "the sampler now gives another order than it gave then",
                "Give the DistributedSampler the same seed and shuffle.",
            )
    world, rank = samplers.ranks(sampler)
    _warn(f"resuming on {world} ranks from a state of {before}")
    offset = saved.sampler.offset + done * size * before
    start = SamplerPlace(epoch=saved.sampler.epoch, offset=offset)
    states = fresh_states(saved, place, loader.num_workers, rank)
    return start, replace(
        place, delivered=0, states=states, pending=(), handed_out=0, next_worker=0, format=FORMAT
    )
