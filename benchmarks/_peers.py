"""The loaders that are compared, each in the ordinary settings that it offers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, default_collate

from robustload import DataLoader

WORKERS = 2
Make = Callable[[Any, int], Iterable[Any]]


def ours(dataset: Any, size: int, workers: int = WORKERS, **arguments: Any) -> Iterable[Any]:
    return DataLoader(dataset, size, True, num_workers=workers, max_bad=0.05, **arguments)


def stock(dataset: Any, size: int, workers: int = WORKERS, **arguments: Any) -> Iterable[Any]:
    return torch.utils.data.DataLoader(dataset, size, True, num_workers=workers, **arguments)


def stateful(dataset: Any, size: int, workers: int = WORKERS, **arguments: Any) -> Iterable[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, size, True, num_workers=workers, **arguments)


def _batch(dataset: Any, indices: list[int]) -> Any:
    return default_collate([dataset[index] for index in indices])


def _indices(dataset: Any, size: int) -> BatchSampler:
    return BatchSampler(RandomSampler(dataset), size, drop_last=False)


def nodes(dataset: Any, size: int, method: str) -> Iterable[Any]:
    from torchdata import nodes

    source = nodes.SamplerWrapper(_indices(dataset, size))
    load = partial(_batch, dataset)
    return nodes.Loader(nodes.ParallelMapper(source, load, WORKERS, method=method))


def spdl_threads(dataset: Any, size: int, ahead: int = 2) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(_indices(dataset, size))
    builder.pipe(partial(_batch, dataset), concurrency=WORKERS).add_sink(ahead * WORKERS)
    pipeline = builder.build(num_threads=WORKERS)

    def batches() -> Iterator[Any]:
        with pipeline.auto_stop():
            yield from pipeline

    return batches()


def spdl_processes(dataset: Any, size: int) -> Iterable[Any]:
    from spdl.dataloader import get_pytorch_dataloader

    return get_pytorch_dataloader(
        dataset, size, True, num_workers=WORKERS, multiprocessing_context="fork"
    )


def _arrays(samples: list[Any]) -> Any:
    """Grain's shared memory carries numpy arrays, not tensors."""
    batch = default_collate(samples)
    return [field.numpy() for field in (batch.values() if isinstance(batch, dict) else batch)]


def _one_thread(*_: int) -> None:
    torch.set_num_threads(1)


def grain_loader(
    dataset: Any, size: int, threads: int, processes: int, ahead: int = 2
) -> Iterable[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(dataset).shuffle(seed=0).batch(size, batch_fn=_arrays)
    stream = batches.to_iter_dataset(grain.ReadOptions(threads, ahead * threads))
    if not processes:
        return stream
    return stream.mp_prefetch(
        grain.MultiprocessingOptions(processes, 2), worker_init_fn=_one_thread
    )


def _settings(make: Any) -> dict[str, Make]:
    """For a loader with torch's arguments."""
    return {
        "2 workers": make,
        "2 workers, prefetch 8": partial(make, prefetch_factor=8),
        "no workers": partial(make, workers=0),
    }


_PEERS: dict[str, tuple[str, dict[str, Make]]] = {
    "torch, tuned": ("torch", _settings(stock)),
    "StatefulDataLoader": ("torchdata", _settings(stateful)),
    "torchdata.nodes": (
        "torchdata",
        {
            "2 processes": partial(nodes, method="process"),
            "2 threads": partial(nodes, method="thread"),
        },
    ),
    "SPDL": (
        "spdl",
        {
            "2 processes": spdl_processes,
            "2 threads": spdl_threads,
            "2 threads, prefetch 8": partial(spdl_threads, ahead=8),
        },
    ),
    "Grain": (
        "grain",
        {
            "2 processes": partial(grain_loader, threads=0, processes=WORKERS),
            "2 threads": partial(grain_loader, threads=WORKERS, processes=0),
            "2 threads, prefetch 8": partial(grain_loader, threads=WORKERS, processes=0, ahead=8),
            "no workers": partial(grain_loader, threads=0, processes=0),
        },
    ),
}


def installed() -> dict[str, dict[str, Make]]:
    """Each peer that is installed, with its settings. The first setting uses processes."""
    return {name: settings for name, (package, settings) in _PEERS.items() if find_spec(package)}
