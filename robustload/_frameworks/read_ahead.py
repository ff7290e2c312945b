"""Keep `last_batch`, and the rows of what a framework gathers, true to the samples in hand."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from robustload._epoch.epoch import Epoch
from robustload._faults import outcome
from robustload._frameworks import accelerate
from robustload._frameworks.callers import Callers
from robustload._frameworks.repeats import Repeats, TrainersGather


def follow(found: Callers, loader: Any, epoch: Epoch) -> None:
    """Call this from within the `iter(loader)` that starts the epoch."""
    batches = epoch.delivery.batches
    batches.withheld = [_one_ahead(epoch, len(loader) if found.endless else None)] * found.one_ahead
    if found.lightning_fetcher is not None:
        batches.withheld.append(_in_lightnings_fetcher(found.lightning_fetcher, id(loader)))
    if found.accelerate is not None and accelerate.is_on_xla():
        return  # there a thread fetches far ahead, and no objects can be gathered
    if found.accelerate is not None:
        accelerate.follow(found.accelerate, epoch, found.dispatches, found.trainer is None)
    if found.trainer is not None and found.use != "training":
        # A Trainer's metrics may go by position, so a repeat stays unless it is to be skipped.
        blank = found.use == "rows"
        if blank or outcome.treatment(epoch.delivery.log.rules, "labelled") == "skip":
            found.trainer.gather_function = TrainersGather(found.trainer, Repeats(batches, blank))
    if type(wrapper := loader.batch_sampler).__name__ == "_IndexBatchSamplerWrapper":

        def correct(number: int, indices: Sequence[Any]) -> None:
            """In `predict`, Lightning lists the sampler's indices for a `BasePredictionWriter`."""
            wrapper.seen_batch_indices[number : number + 1] = [list(indices)]

        batches.listener = correct


def _one_ahead(epoch: Epoch, length: int | None) -> Callable[[], int | None]:
    """`length` is that of a pass, where one iterator serves all passes and so never ends."""
    reference = weakref.ref(epoch)

    def count() -> int | None:
        if (epoch := reference()) is None or epoch.position.finished:
            return 0
        return None if length and epoch.position.delivered % length == 0 else 1

    return count


def _in_lightnings_fetcher(fetcher: Any, loader_id: int) -> Callable[[], int]:
    """The fetcher's `batches` are triples, whose last part numbers the loader."""
    combined, reference = fetcher.combined_loader, weakref.ref(fetcher)
    in_turn = combined._mode == "sequential" and len(combined.flattened) > 1
    numbers = {number for number, one in enumerate(combined.flattened) if id(one) == loader_id}

    def count() -> int:
        batches = getattr(reference(), "batches", ())
        return sum(not in_turn or number in numbers for *_, number in batches)

    return count
