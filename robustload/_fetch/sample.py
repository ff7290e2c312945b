"""One sample of a map-style dataset, loaded with care: retried, rescued, and blamed on its file."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from robustload._faults import policy
from robustload._faults.incident import Incident, key_of, stamp_of
from robustload._faults.types import DecodeError
from robustload._fetch import generators, rng, screen, sources
from robustload._fetch.fetcher import FAILURES, Fetcher, let_shutdown_pass
from robustload._fetch.witness import Quarantined

_PROBES = 64
_STORAGE_PROBES = 8


class Opaque:
    """Stands for a sample of a dataset whose `__getitems__` returns a finished batch."""


class ReturnedNone(Exception):
    pass


class Try(NamedTuple):
    sample: Any
    error: BaseException | None
    opened: tuple[str, ...]
    decoding: str | None


def batch_getter(dataset: Any) -> Any:
    """The dataset's `__getitems__`. A Subset always has one, which mostly just loops."""
    inner = sources.without_subsets(dataset)
    return getattr(dataset, "__getitems__", None) if getattr(inner, "__getitems__", None) else None


class SampleFetcher(Fetcher):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._getitems: Any = batch_getter(self.job.dataset) if self.job.batched else None
        self._good: list[Any] = []
        """The index of a sample that has loaded in this process, once there is one."""
        self._shared: dict[Any, set[str]] = {}
        self._index: Any = None
        self._screen = screen.Screen(self.job, self.witness)
        self.witness.refuses = partial(screen.refuses, self.job.mode)

    def attempt(self, index: Any, *, fallback: bool = True) -> Try:
        """Load a sample once, with the crumb naming it and its files noted."""
        witness = self.witness
        count = len(witness.incidents)
        self._name(index)
        try:
            with self._attention(fallback):
                sample = self._get(index)
        except (*FAILURES, Quarantined) as error:
            let_shutdown_pass(error)
            witness.discard_since(count)
            return Try(None, error, witness.opened, witness.decoding)
        return Try(sample, None, witness.opened, None)

    def _name(self, index: Any) -> None:
        self._index = index
        self._crumb.name(index)
        self.witness.forget_sample()

    def _load_unsuspected(self, index: Any) -> tuple[Any, Incident | None]:
        """`_load` for a sample that is most likely good: its files are noted only if it fails."""
        if self._screen.loss_of(index) is None:
            before = self._random_now()
            self._name(index)
            try:
                return self._get(index), None
            except (*FAILURES, Quarantined) as error:
                let_shutdown_pass(error)
            rng.restore(before)
        return self._load(index)

    def _get(self, index: Any) -> Any:
        if self._getitems is None:
            sample = self.job.dataset[index]
        else:
            samples = self._getitems([index])
            sample = samples[0] if type(samples) is list and len(samples) == 1 else Opaque()
        if sample is None:
            raise ReturnedNone
        return sample

    def _load(self, index: Any, error: BaseException | None = None) -> tuple[Any, Incident | None]:
        """The sample, or the reason why it is lost. `error` is what a first try has raised."""
        if error is None:
            if (known := self._screen.loss_of(index)) is not None:
                return None, known
            last = self._try(index, fallback=False)
            if (error := last.error) is None:
                return last.sample, None
        else:
            last = Try(None, error, (), self.witness.decoding)
        notes = self.witness.incidents
        count = len(notes)
        for number in range(max(self.job.retries, self.job.rescue)):
            if last.error is None or not self._worth_another_try(last.error, number):
                break
            if policy.may_pass(last.error):
                self._pause(policy.backoff(number))
            last = self._try(index)
        if last.error is not None and policy.may_pass(last.error):
            last = self._outlast_outage(index, last)
        if last.error is None:
            if not any(note.outcome == "rescued" for note in notes[count:]):
                incident = Incident(index, "error", "retried", _describe(error))
                incident.path = self._culprit(index, last)
                notes.append(incident)
            return last.sample, None
        return None, self._give_up(index, error, last)

    def _try(self, index: Any, *, fallback: bool = True) -> Try:
        """A passing fault leaves the random state as it was. Any other may have come from an
        unlucky draw, which must not be made again."""
        before = self._random_now()
        result = self.attempt(index, fallback=fallback)
        if result.error is not None and policy.may_pass(result.error):
            rng.restore(before)
        return result

    def _worth_another_try(self, error: BaseException, number: int) -> bool:
        if isinstance(error, Quarantined) or policy.is_bug(error):
            return False
        if isinstance(error, DecodeError) and error.path is not None:
            return False
        return number < self.job.retries or not policy.may_pass(error)

    def _pause(self, seconds: float) -> None:
        """Sleep without looking hung."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._crumb.beat()
            time.sleep(min(left, 0.05))

    def _outlast_outage(self, index: Any, last: Try) -> Try:
        """Where good samples fail too, the storage is down: wait for it, but not for ever."""
        assert last.error is not None
        if not self.job.retries or self._others_load(index, _STORAGE_PROBES):
            return last
        proven = self._good or self.witness.known.proven
        never_there = not proven and policy.is_missing_file(last.error)
        end = time.monotonic() + (policy.MISSING_WAIT if never_there else policy.STORAGE_WAIT)
        while time.monotonic() < end:
            self._pause(0.25)
            back = self._others_load(index, _STORAGE_PROBES)
            last = self._try(index)
            if back or last.error is None:
                return last
        assert last.error is not None
        if never_there and self._others_load(index):
            return last
        incident = self._loss(index, "error", _describe(last.error), last.error)
        incident.path = self._culprit(index, last)
        why = (
            f"Every sample that was tried is missing. {policy.advice('error', 'No such file')}"
            if never_there
            else f"Other samples fail too, and went on failing for {policy.STORAGE_WAIT:g} s: the "
            "storage seems to be down. Nothing was quarantined."
        )
        raise self._abort(last.error, incident, why)

    @contextmanager
    def _aside_notes(self) -> Iterator[None]:
        count = len(self.witness.incidents)
        yield
        self.witness.discard_since(count)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Load samples that are not delivered, leaving no trace in the batch."""
        before, held = self._random_now(), generators.states(self._held)
        with self._aside_notes():
            yield
        if self._random_now() is not before:
            rng.restore(before)
        generators.restore(self._held, held)

    def _others(self, index: Any, count: int) -> Iterator[Try]:
        good = [other for other in self._good if key_of(other) != key_of(index)]
        for other in (*good, *sources.probes(self.job.dataset, index, count)):
            if self._screen.loss_of(other) is None:
                result = self.attempt(other)
                if result.error is None:
                    self._good = [other]
                yield result

    def _others_load(self, index: Any, count: int = _PROBES) -> bool:
        """False only if other samples were tried, and all of them failed."""
        tried = False
        with self._aside():
            for result in self._others(index, count):
                if result.error is None:
                    return True
                tried = tried or not isinstance(result.error, Quarantined)
        return not tried

    def _give_up(self, index: Any, first: BaseException, last: Try) -> Incident:
        error = last.error
        assert error is not None
        if isinstance(error, Quarantined):
            return screen.from_quarantine(index, error.path, error.known)
        if policy.is_bug(error):
            first = error
        incident = self._loss(index, "error", _describe(error), error, first)
        if isinstance(first, ReturnedNone):
            incident.caught = None
        if _describe(error) != _describe(first):
            incident.detail = f"A further try gave {incident.message}"
            incident.message += f"\nThe first try gave {_describe(first)}"
        incident.path = incident.path or self._culprit(index, last, incident.kind)
        incident.stamp = stamp_of(incident.path)
        if policy.is_bug(error):
            raise self._abort(error, incident)
        lasting = not policy.may_pass(error) or policy.is_missing_file(error)
        incident.record = lasting
        incident.remember = lasting and incident.kind != "label"
        return incident

    def _blame(self, incident: Incident) -> None:
        last = Try(None, None, (), None)
        if not sources.paths_of(self.job.dataset, incident.index):
            with self._aside():
                last = self.attempt(incident.index)
        incident.path = self._culprit(incident.index, last, incident.kind)
        incident.record = True

    def _culprit(self, index: Any, last: Try, kind: str = "error") -> str | None:
        """The file to blame, which is never one that good samples open too."""
        dataset = self.job.dataset
        own = sources.paths_of(dataset, index)
        missing = getattr(last.error, "filename", None)
        named = [os.fsdecode(missing)] if isinstance(missing, str | bytes | os.PathLike) else []
        seen = [path for path in (*named, last.decoding, *reversed(last.opened)) if path]
        if own:
            shared = {
                p for n in sources.neighbours(dataset, index) for p in sources.paths_of(dataset, n)
            }
            ordered = reversed(own) if kind == "label" else own
            suspects = [*(path for path in seen if path in own), *ordered]
        else:
            shared = self._opened_by_others(index) if seen else set()
            if last.decoding is None and not named and not shared.issuperset(seen):
                with self._aside():  # a shard is opened only by the samples nearby
                    for other in sources.neighbours(dataset, index):
                        if (
                            self._screen.loss_of(other) is None
                            and (near := self.attempt(other)).error is None
                        ):
                            shared.update(near.opened)
            suspects = seen
        return next((path for path in suspects if path not in shared), None)

    def _opened_by_others(self, index: Any) -> set[str]:
        if not self._shared:
            with self._aside():
                for result in self._others(index, _STORAGE_PROBES):
                    if result.error is None:
                        self._shared[key_of(self._index)] = set(result.opened)
                    if len(self._shared) == 2:
                        break
        return {
            path for key, paths in self._shared.items() if key != key_of(index) for path in paths
        }


def _describe(error: BaseException) -> str:
    return (
        "the dataset returned None" if isinstance(error, ReturnedNone) else policy.describe(error)
    )
