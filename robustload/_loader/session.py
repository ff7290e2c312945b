"""A `RobustDataset` at work. It sees only the indices that another loader asks it for."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from robustload._faults.event import Incident, key_of
from robustload._faults.log import EpochLog, FaultLog, Subject
from robustload._faults.rules import Rules
from robustload._fetch.config import BATCH, Details, FetchConfig, Where, WorkerState
from robustload._labels.checker import LabelChecker
from robustload._loader import active, setting
from robustload._loader.options import LoadOptions
from robustload._sampling import samplers
from robustload._sampling.indices import detached
from robustload._transport.leases import HeldBuffers
from robustload._user import dataset_info
from robustload._workers.inline import InlineRunner
from robustload._workers.pool import WorkerPool
from robustload._workers.protocol import WorkerConfig
from robustload._workers.start.open_files import OpenFiles
from robustload._workers.starter import Starter
from robustload._workers.task import TICK, Runner, Task

_RECENT = 16
_COUNTED_SAMPLES = 2**20
_WAIT_FOR_OTHERS = 5.0
"""Seconds that a worker whose very first sample is bad waits for another worker to load one."""
_has_shuffled = torch.zeros(1, dtype=torch.bool, device="cpu")
"""Some worker has been asked for samples in a shuffled order. All datasets share this."""


def _unchanged(samples: Any) -> Any:
    return samples


class Shared:
    """What all threads share: the settings and the faults. The other loader's workers each have a
    copy of this object, and share its tensors."""

    def __init__(self, dataset: Any, options: LoadOptions, log: FaultLog) -> None:
        stream, labels = isinstance(dataset, IterableDataset), options.labels
        self.options, self.log = options, log
        self.pid = os.getpid()
        """Of the last process that has used this object."""
        checker = None if labels is None else LabelChecker(labels, dataset)
        self.config = FetchConfig(
            dataset, _unchanged, not stream, stream, False, checker, options.check_finite, stream
        )
        self.length = None if stream else dataset_info.length_of(dataset)
        self.has_shuffled = _has_shuffled
        self.latest = torch.full((2,), -1, device="cpu")
        """The latest index that any process has loaded, with gradients off and with them on."""
        self._lost = torch.zeros(
            min(self.length or 0, _COUNTED_SAMPLES), dtype=torch.bool, device="cpu"
        )
        for tensor in (self.has_shuffled, self.latest, self._lost):
            tensor.share_memory_()  # type: ignore[no-untyped-call]

    def count_loss(self, incident: Incident, label: str | None) -> tuple[int, int]:
        """How many samples all processes have lost, this one included."""
        if isinstance(key := key_of(incident.index), int) and len(self._lost):
            self._lost[key % len(self._lost)] = True
        return int(self._lost.sum()), 0

    def note_loaded(self, keys: list[Any]) -> None:
        """Samples that load again no longer count as lost."""
        if len(self._lost) and (numbers := [key for key in keys if isinstance(key, int)]):
            self._lost.numpy()[[key % len(self._lost) for key in numbers]] = False
            self.latest.numpy()[int(torch.is_grad_enabled())] = numbers[-1]


class Session:
    """One thread's use of the dataset, in one process."""

    def __init__(self, shared: Shared) -> None:
        self._shared, config, options = shared, shared.config, shared.options
        shared.log.known.refresh()
        if shared.pid != os.getpid() and (info := get_worker_info()) is not None:
            shared.pid = os.getpid()  # the other loader's worker, which may have been forked
            for notice in OpenFiles.before_fork(config.dataset).make_private(info.num_workers):
                shared.log.warn(*notice)
        self._asked: deque[Any] = deque(maxlen=_RECENT)
        """Since gradients were last turned on or off, which is when another split may begin."""
        self._gradients, self._numbers = torch.is_grad_enabled(), itertools.count()
        world, rank = samplers.ranks()
        subject = Subject(
            type(config.dataset).__qualname__,
            0,
            rank,
            shared.length,
            dataset_info.ClassSizes(None if config.stream else config.dataset),
            (config.checker or LabelChecker(None, config.dataset)).verdict,
            active.counting_faults(options.on_fault),
            shared.count_loss,
        )
        rules = options.rules(config.stream)._replace(
            keep="nothing" if config.stream and world < 2 else "rows"
        )
        self._log, self._state = EpochLog(shared.log, rules, subject), WorkerState()
        self._runner: Runner | None = None
        self._begun = False

    def run(self, indices: Any) -> tuple[int, Any]:
        """The status and the samples."""
        log, task = self._log, Task(next(self._numbers), 0, indices and detached(indices))
        keys = list(map(key_of, indices or ()))
        try:
            runner = self._runner_under(self._rules(keys))
            runner.submit(task)
            while task.result is None:
                runner.wait(TICK)
        except BaseException:
            self.close()
            raise
        result, details = task.result, task.result.details or Details()
        self._state |= result.changes or {}
        log.seen += len(keys) or 1
        if result.status == BATCH and keys:
            loaded = keys if result.indices is None else list(map(key_of, result.indices))
            self._shared.note_loaded(loaded)
            log.forgive(loaded)
        self._asked.extend(keys)
        events, runner.news[:] = [*runner.news, *result.events], []
        log.log.known.proven |= result.status == BATCH or details.proven
        log.settle(events, [], details.form, result.error)
        return result.status, task.batch()

    def _rules(self, keys: list[Any]) -> Rules:
        """The order counts as fixed while gradients are off, and for as long as indices only rise
        or only fall, apart from the start of a new pass."""
        if (gradients := torch.is_grad_enabled()) != self._gradients:
            self._gradients, self._begun = gradients, self._begun and not keys
            self._asked.clear()
        order = [key for key in (*self._asked, *keys[:_RECENT]) if isinstance(key, int)]
        falls = sum(one > other for one, other in itertools.pairwise(order))
        shuffled = gradients and (self._shared.config.stream or 1 < falls < len(order) - 2)
        if shuffled:
            self._shared.has_shuffled.numpy()[0] = True
        trains = gradients or setting.has_shuffled or bool(self._shared.has_shuffled.numpy()[0])
        return self._log.rules._replace(fixed=not shuffled, trains=trains)

    def _runner_under(self, rules: Rules) -> Runner:
        shared, runner = self._shared, self._runner
        if runner is None and shared.options.isolate:
            config = WorkerConfig(
                shared.config, shared.log.known, max_memory=shared.options.max_worker_memory
            )
            runner = WorkerPool(config, HeldBuffers(), Starter())
        runner = runner or InlineRunner(shared.config, shared.log.known)
        # A stream keeps the rules that it has begun with.
        if not self._begun or runner.closed or (rules != self._log.rules and not rules.stream):
            self._runner, self._log.rules, self._begun = runner, rules, True
            runner.begin(rules, self._candidates, [self._state if rules.stream else WorkerState()])
        return runner

    def _candidates(self, task: Task, where: Where) -> list[Any]:
        """Only indices that the other loader has asked for: any other may be of another split."""
        if where == "listed":
            return []
        return list(self._from_other_workers() if where == "later" else reversed(self._asked))

    def _from_other_workers(self) -> Iterator[int]:
        info, latest = get_worker_info(), self._shared.latest[int(self._gradients)]
        end = time.monotonic() + (_WAIT_FOR_OTHERS if info and info.num_workers > 1 else 0)
        while latest < 0 and time.monotonic() < end:
            time.sleep(0.01)
        if latest >= 0:
            yield int(latest)

    def renew(self) -> None:
        """The dataset has changed, and an isolated child has a copy from before."""
        if isinstance(self._runner, WorkerPool):
            self._runner.close()
            self._runner = None

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._log.summarise()
