"""What the ranks of a job tell each other, through a group of our own on the CPU."""

from collections import deque
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from robustload import _torch
from robustload._epoch.batches import Fields
from robustload._epoch.epoch import Epoch, Position
from robustload._faults.text import logger
from robustload._user.copies import copied

_PADDING = 8
_group: tuple[Any, Any] = None, None


def group() -> Any:
    """`None` without other ranks. All ranks make their first call together. With gloo, nothing
    waits for a GPU, and the program's own collectives keep their order."""
    global _group
    if _torch.ranks()[0] < 2:
        return None
    if _group[0] is not dist.group.WORLD:
        _group = dist.group.WORLD, dist.new_group(backend="gloo")
    return _group[1]


def count_together(key: str) -> int:
    """Add one to a count in the job's store, without waiting for a rank. 0 without a store."""
    if _torch.ranks()[0] > 1:
        with suppress(RuntimeError):  # the store ends with the rank that serves it
            return int(_torch.job_store().add(f"robustload/{key}", 1))
    return 0


class EqualSteps:
    """Ends a stream's epoch on all ranks at once: with the first that runs dry or, with `pad`, with
    the last. Before each step the ranks say whether they have a batch."""

    def __init__(self, epoch: Epoch, pad: bool) -> None:
        self._epoch, self._pad, self._group = epoch, pad, group()
        self._kept: deque[tuple[Any, Fields]] = deque(maxlen=_PADDING)
        """Copies of the batches whose numbers are powers of two."""
        self._padded, self._ended = 0, False

    def next_batch(self) -> tuple[Any, Position]:
        epoch, batches = self._epoch, self._epoch.delivery.batches
        if self._ended:
            raise StopIteration
        made = None
        with suppress(StopIteration):
            made = epoch.next_batch()
        votes = torch.tensor(
            [made is not None, made is None and not self._kept], device="cpu"
        ).int()
        dist.all_reduce(votes, group=self._group)
        with_batch, cannot_go_on = votes.tolist()
        if cannot_go_on or not with_batch:
            self._end(made, with_batch)
        if made is not None:
            if self._pad and (made[1].delivered.bit_count() == 1 or not self._kept):
                batches.add(fields := batches.take_back())
                self._kept.append((copied(made[0]), fields))
            return made
        batch, (number, _, indices, _, _, dataset) = self._kept[self._padded % len(self._kept)]
        batches.add(
            (
                number,
                epoch.position.delivered + self._padded,
                indices,
                (),
                range(len(indices)),
                dataset,
            )
        )
        self._padded += 1
        return copied(batch), epoch.position._replace(finished=False)

    def _end(self, made: tuple[Any, Position] | None, with_batch: int) -> None:
        epoch, rank, self._ended = self._epoch, _torch.ranks()[1], True
        if made is not None:
            left = len(epoch.delivery.batches.take_back()[2])
            logger.warning(
                "robustload: epoch %d ends after %d steps, since another rank has run dry. Left "
                "over on rank %d: %d samples that were loaded, and the rest of its stream.",
                *(epoch.number, epoch.position.delivered, rank, left),
            )
        if self._padded:
            logger.warning(
                "robustload: epoch %d: rank %d ran dry, and repeated earlier batches for %d steps.",
                *(epoch.number, rank, self._padded),
            )
        epoch.finish()
        raise StopIteration
