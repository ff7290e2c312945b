"""What the ranks of a job tell each other, through a group of our own on the CPU."""

import io
from collections import deque
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from robustload import _torch
from robustload._device.stager import Staged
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
        _group = dist.group.WORLD, dist.new_group(backend="gloo", timeout=_torch.job_timeout())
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
        votes = torch.zeros(2, dist.get_world_size(), dtype=torch.int32, device="cpu")
        votes[0, dist.get_rank()], votes[1, dist.get_rank()] = made is not None, not self._kept
        dist.all_reduce(votes, group=self._group)
        has_batch, has_none_kept = votes.bool()
        if not (has_batch.any() if self._pad else has_batch.all()):
            self._end(made)
        if self._pad and made and (not self._kept or made[1].delivered.bit_count() == 1):
            batches.add(fields := batches.take_back())
            self._kept.append((copied(made[0]), fields))
        if self._pad and (has_none_kept & ~has_batch).any():
            self._lend(int(has_batch.nonzero()[0]))
        if made is not None:
            return made
        batch, (_, _, indices, _, _, dataset) = self._kept[self._padded % len(self._kept)]
        number = epoch.position.delivered + self._padded
        batches.add((epoch.number, number, indices, (), range(len(indices)), dataset))
        self._padded += 1
        return copied(batch), epoch.position._replace(finished=False)

    def _lend(self, lender: int) -> None:
        """A rank that is dry from its start, or from its resume, repeats another rank's batch."""
        sent = [io.BytesIO()]
        if dist.get_rank() == lender:
            torch.save(self._kept[-1], sent[0])
        dist.broadcast_object_list(sent, lender, self._group, torch.device("cpu"))
        if not self._kept:
            sent[0].seek(0)
            batch, fields = torch.load(sent[0], map_location="cpu", weights_only=False)
            if (stager := self._epoch.delivery.stager) is not None:
                staged = Staged(batch)
                batch = stager.finish(staged, stager.on_host(staged))
            self._kept.append((batch, fields))

    def _end(self, made: tuple[Any, Position] | None) -> None:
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
