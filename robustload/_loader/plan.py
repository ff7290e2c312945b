"""How an epoch starts: afresh, or from a checkpoint.

torch's iterator draws a base seed and calls `iter(sampler)`, and with workers calls that again.
`TorchStart` makes those calls, so the generators and the sampler move exactly as under torch.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from robustload import _torch
from robustload._fetch import own_state, rng
from robustload._fetch.config import WorkerState
from robustload._loader import loader_info
from robustload._loader.checkpoint import Checkpoint, EpochPlace
from robustload._loader.sampling import CannotResume, IndexSource, SamplerPlace, Samplers


@dataclass(frozen=True)
class EpochPlan:
    epoch: int
    source: IndexSource
    place: EpochPlace
    random: rng.Snapshot
    """What the generators are to be set to, once the workers have begun."""


class TorchStart:
    """torch's own steps for a new iterator, the last of which makes the sampler's iterator."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        self._iterator, self._loader = iterator, loader
        self._first_pipe_seed: int | None = None

    def before_sampler(self) -> None:
        if self._loader.num_workers:
            _torch.start_iterator(self._iterator, self._loader)
            # torch starts its workers with the seed from before its first reset.
            self._first_pipe_seed = _torch.state_of(self._iterator).pipe_seed

    def start_sampler(self) -> _torch.IteratorState:
        step = _torch.restart_iterator if self._loader.num_workers else _torch.start_iterator
        step(self._iterator, self._loader)
        state = _torch.state_of(self._iterator)
        return (
            state
            if self._first_pipe_seed is None
            else replace(state, pipe_seed=self._first_pipe_seed)
        )


def fresh_plan(loader: Any, start: TorchStart, epoch: int) -> EpochPlan:
    start.before_sampler()
    return next_plan(
        loader, start, epoch, None, [WorkerState() for _ in range(loader.num_workers or 1)]
    )


def next_plan(
    loader: Any, start: TorchStart, epoch: int, base_seed: int | None, states: list[WorkerState]
) -> EpochPlan:
    """An epoch from its beginning. Persistent workers bring their seed and their states."""
    samplers = Samplers(loader)
    origin = samplers.start()
    made = start.start_sampler()
    place = EpochPlace(
        finished=False,
        delivered=0,
        base_seed=made.base_seed if base_seed is None else base_seed,
        pipe_seed=made.pipe_seed,
        states=states,
        pending=(),
        handed_out=0,
        next_worker=0,
        last_clean=None,
    )
    return EpochPlan(epoch, IndexSource(samplers, made.indices, origin), place, {})


def resumed_plan(loader: Any, iterator: Any, saved: Checkpoint, stream: bool) -> EpochPlan:
    """Some trainers save rank 0's state and load it on every rank. Another rank takes from that
    state only how far the epoch had come, and random states only if the ranks were seeded alike."""
    start, random = TorchStart(iterator, loader), loader_info.random_states(loader)
    own_rank = saved.rank == loader_info.ranks(loader_info.sampler_of(loader))[1]
    if not own_rank:
        alike = saved.initial_seed == torch.initial_seed()
        saved = _for_another_rank(saved, saved.random if alike else random.snapshot())
    if saved.dataset and not stream:
        own_state.load(loader.dataset, saved.dataset[0])
    random.restore(saved.random)
    start.before_sampler()
    samplers, place = Samplers(loader), saved.place

    if place is None or place.finished:
        samplers.prepare(SamplerPlace(own=saved.sampler.own))
        same_workers = saved.loader["num_workers"] == loader.num_workers
        if place is not None and loader.persistent_workers and same_workers:
            random.restore(saved.random)  # the unbroken run drew no new base seed
            states = [between_epochs(state) for state in place.states]
            return next_plan(
                loader, TorchStart(iterator, loader), saved.epoch, place.base_seed, states
            )
        states = [WorkerState() for _ in range(loader.num_workers or 1)]
        if saved.dataset and stream and not loader.num_workers:
            states = [WorkerState(dataset=saved.dataset[0])]
        plan = next_plan(loader, start, saved.epoch, None, states)
        unmade = {name: saved.random[name] for name in saved.random.keys() - random.by_name.keys()}
        return replace(plan, random=unmade)

    samplers.prepare(saved.sampler)
    source = IndexSource(samplers, start.start_sampler().indices, saved.sampler)
    source.move_to(saved.sampler, verify=own_rank)
    if any(number not in source.batches for number, _ in place.pending):
        raise CannotResume("the state lacks the indices of a batch that was being loaded")
    return EpochPlan(saved.epoch, source, place, saved.random)


def _for_another_rank(saved: Checkpoint, random: rng.Snapshot) -> Checkpoint:
    place = saved.place and replace(
        saved.place,
        states=[_only(state, *rng.GLOBALS, "start", "count") for state in saved.place.states],
        last_clean=None,
    )
    sampler = replace(saved.sampler, own={}, own_iterator=None, own_at=0)
    return replace(saved, random=random, sampler=sampler, place=place, dataset=())


def between_epochs(state: WorkerState) -> WorkerState:
    """What a persistent worker carries from one epoch to the next."""
    return _only(state, *rng.GLOBALS, "dataset", "held")


def _only(state: WorkerState, *names: str) -> WorkerState:
    return cast(WorkerState, {name: value for name, value in state.items() if name in names})
