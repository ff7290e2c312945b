"""Accelerate's shell round a loader: it fetches ahead, and as a dispatcher it cuts batches up.

Three of Accelerate's methods are wrapped, for good. They act only on a shell that is iterating one
of our loaders. Nothing is put on a shell itself, since that can be pickled.
"""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from robustload._epoch.batches import Batches, Fields
from robustload._epoch.epoch import Epoch
from robustload._frameworks.repeats import Repeats


class _Followed(NamedTuple):
    faults: Counter[str]
    repeats: Repeats | None
    rounds: "_Rounds | None"


_followed: "weakref.WeakKeyDictionary[Any, _Followed]" = weakref.WeakKeyDictionary()


def follow(shell: Any, epoch: Epoch, dispatches: bool, drop_repeats: bool) -> None:
    """Call this as an epoch starts inside a shell."""
    batches, rounds = epoch.delivery.batches, None
    if dispatches:
        dataset = None if batches.of_epoch is None else shell.dataset
        rounds = epoch.delivery.batches = _Rounds(batches, epoch.number, dataset)
        batches.withheld = [functools.partial(_held_by, weakref.ref(shell))]
    repeats = Repeats(batches) if drop_repeats else None
    _followed[shell] = _Followed(epoch.delivery.log.counts, repeats, rounds)
    wrap_methods()


def is_on_xla() -> bool:
    return bool(sys.modules["accelerate"].PartialState().distributed_type == "XLA")


def _held_by(reference: Callable[[], Any]) -> int:
    """How many of the slices that have been dealt the dispatcher has yet to hand out."""
    shell = reference()
    rounds = _followed[shell].rounds if shell in _followed else None
    return int(rounds is not None and rounds.dealt_early and not shell.end_of_dataloader)


@functools.cache
def wrap_methods() -> None:
    accelerate = sys.modules["accelerate"]
    _wrap(accelerate.data_loader.DataLoaderStateMixin, "begin", _begin)
    _wrap(accelerate.data_loader.DataLoaderDispatcher, "_fetch_batches", _fetch_batches)
    _wrap(accelerate.Accelerator, "gather_for_metrics", _gather_for_metrics)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the original method, and then its arguments."""
    original = getattr(kind, name)
    method = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    setattr(kind, name, method)


def _begin(original: Any, shell: Any) -> Any:
    _followed.pop(shell, None)  # the coming epoch may be torch's own
    return original(shell)


def _fetch_batches(original: Any, shell: Any, iterator: Any) -> Any:
    batch, info = original(shell, iterator)
    if (followed := _followed.get(shell)) is not None and followed.rounds is not None:
        followed.rounds.fetched(shell, has_rows=info[0] is not None)
    return batch, info


def _gather_for_metrics(
    original: Any, accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    shell = accelerator.gradient_state.active_dataloader
    followed = None if shell is None else _followed.get(shell)
    if followed is None or followed.repeats is None:
        return original(accelerator, input_data, use_gather_object)
    if accelerator.num_processes == 1 and followed.faults["skipped"]:
        shell.remainder = 0  # or the last batch is cut to the size that it would have had
    data = original(accelerator, input_data, use_gather_object)
    return followed.repeats.edit(data, accelerator, use_gather_object)


class _Rounds(Batches):
    """The dispatcher's process 0 fetches a round of batches for all processes, one step ahead, and
    each gets a slice of their rows. This takes in those batches, sends every process the round's
    samples, and adds that process's slice to `dealt`."""

    def __init__(self, dealt: Batches, epoch: int, dataset: Any) -> None:
        super().__init__()
        self._dealt, self._epoch, self._dataset = dealt, epoch, dataset
        self.of_epoch = []
        self._taken: list[Fields] = []
        self._waiting: list[Fields] = []
        """A round is cut by whether it is the last, which shows only when the next is fetched."""
        self._padding: list[Any] = []
        self._steps = 0
        self.dealt_early = False
        """The last round is short, and has been dealt a step before its turn."""

    def add(self, fields: Fields) -> None:
        self._taken.append((*fields[:5], None))

    def fetched(self, shell: Any, has_rows: bool) -> None:
        if self.of_epoch is None:  # the sampler has no end
            self._dealt.of_epoch = None
        copies = shell.state.num_processes if getattr(shell, "submesh_tp", None) else 1
        sent, self._taken = [self._taken * (1 if shell.split_batches else copies)], []
        sys.modules["accelerate"].utils.broadcast_object_list(sent)
        if self._waiting:
            self._deal(self._waiting, shell, last=not has_rows)
        self._waiting = sent[0] if has_rows else []
        if self._waiting and shell._stop_iteration:
            self._deal(self._waiting, shell, last=True)
            self.dealt_early = True

    def _deal(self, batches: list[Fields], shell: Any, last: bool) -> None:
        world, rank = shell.state.num_processes, shell.state.process_index
        rows = [
            (index, row in repeats)
            for _, _, indices, _, repeats, _ in batches
            for row, index in enumerate(indices)
        ]
        self._padding = self._padding or [(index, True) for index, _ in rows[:world]]
        size = -(-len(rows) // world) if last and not shell._drop_last else len(rows) // world
        own = (rows + self._padding)[rank * size : (rank + 1) * size]
        indices = [index for index, _ in own]
        repeats = [row for row, (_, repeat) in enumerate(own) if repeat]
        faults = [fault for fields in batches for fault in fields[3]]
        self._dealt.add((self._epoch, self._steps, indices, faults, repeats, self._dataset))
        self._steps += 1
