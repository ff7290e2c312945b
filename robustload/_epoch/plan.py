"""How an epoch starts: afresh, or from a checkpoint.

torch's iterator draws a base seed and calls `iter(sampler)`, and with workers calls that again.
`TorchStart` makes those calls, so the generators and the sampler move exactly as under torch.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from robustload import _torch
from robustload._epoch import elastic
from robustload._epoch.checkpoint import Checkpoint, EpochPlace
from robustload._fetch.config import WorkerState
from robustload._sampling import samplers as of_loader
from robustload._sampling.indices import CannotResume, IndexSource, SamplerPlace, Samplers
from robustload._user import generators, own_state, rng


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
    )
    return EpochPlan(epoch, IndexSource(samplers, made.indices, origin), place, {})


def resumed_plan(loader: Any, iterator: Any, saved: Checkpoint, stream: bool) -> EpochPlan:
    start, random = TorchStart(iterator, loader), of_loader.random_states(loader)
    world, rank = of_loader.ranks(of_loader.sampler_of(loader))
    same_ranks, held = (
        saved.loader["number of ranks"] == world,
        generators.held(loader.dataset).keys(),
    )
    if saved.rank != rank and (same_ranks or not saved.mid_epoch):
        now = random.snapshot()
        # With workers, the generators of this process's dataset stay as they were seeded.
        seeds = [name for name in held & now.keys() if loader.num_workers]
        alike = saved.initial_seed == torch.initial_seed() and all(
            saved.random.get(n) == now[n] for n in seeds
        )
        saved = elastic.for_another_rank(saved, rank, None if alike else now)
    elif saved.rank != rank:  # each new rank keeps the random states that it has been given
        saved = replace(saved, random=random.snapshot())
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
        if place is not None and stream and same_workers and not loader.num_workers:
            states[0]["epochs"] = place.states[0].get("epochs", {})
        plan = next_plan(loader, start, saved.epoch, None, states)
        unmade = {name: saved.random[name] for name in saved.random.keys() - random.by_name.keys()}
        return replace(plan, random=unmade)

    samplers.prepare(saved.sampler)
    indices = start.start_sampler().indices
    if same_ranks:
        source = IndexSource(samplers, indices, saved.sampler)
        source.move_to(saved.sampler, verify=saved.rank == rank)
        if any(number not in source.batches for number, _ in place.pending):
            raise CannotResume("the state lacks the indices of a batch that was being loaded")
        if saved.loader["num_workers"] != loader.num_workers:
            place = elastic.for_other_workers(saved, place, source, loader.num_workers)
    else:
        origin, place = elastic.for_other_ranks(saved, place, loader)
        source = IndexSource(samplers, indices, origin)
    moved = held if place.states[0].get("reseed") is not None else ()
    return EpochPlan(
        saved.epoch, source, place, {n: s for n, s in saved.random.items() if n not in moved}
    )


def between_epochs(state: WorkerState) -> WorkerState:
    """What a persistent worker carries from one epoch to the next."""
    kept = (*rng.GLOBALS, "dataset", "held", "epochs")
    return cast(WorkerState, {name: value for name, value in state.items() if name in kept})
