"""Spread a scan over Ray. Each task supervises a worker of its own, so a crash ends no task."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from robustload._faults.types import LoadError
from robustload._scan.options import ScanOptions, UsageError
from robustload._scan.terminal import complain

_Part = TypeVar("_Part")
_LARGEST_SHARE = 512


def spread(
    work: Callable[[Any, int], Iterator[_Part]], items: Sequence[Any], options: ScanOptions
) -> Iterator[_Part]:
    """What `work(items, workers)` yields, in any order: from this machine or, with `--ray`, from
    a task for each share of the items.

    No cluster is started unasked: Ray would open ports and query the cloud's metadata services.
    """
    if not options.ray:
        yield from work(items, options.workers)
        return
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: pip install ray") from None
    ours = not ray.is_initialized()
    if ours:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        address = os.environ.get("RAY_ADDRESS")
        try:
            ray.init(
                address or "auto",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except ConnectionError as error:
            if address:
                raise UsageError(f"cannot reach the Ray cluster: {error}") from None
            complain("no Ray cluster is running and $RAY_ADDRESS is not set: scanning here instead")
            yield from work(items, options.workers)
            return
    running: list[Any] = []
    try:
        cores = max(int(ray.cluster_resources().get("CPU", 1)), 1)
        size = min(len(items) // (2 * cores) + 1, _LARGEST_SHARE)
        shares = (items[start : start + size] for start in range(0, len(items), size))
        task: Any = ray.remote(_do)
        while True:
            running += [task.remote(work, s) for s in islice(shares, 4 * cores - len(running))]
            if not running:
                break
            done, running = ray.wait(running)
            yield from ray.get(done[0])
    except ray.exceptions.RayError as error:
        raise LoadError(f"a task on the Ray cluster failed: {error}") from None
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if ours:
            ray.shutdown()


def _do(work: Callable[[Any, int], Iterator[_Part]], share: Any) -> list[_Part]:
    return list(work(share, 1))
