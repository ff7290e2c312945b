"""Every private name of torch that the library uses. No other module has any."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin
from torch.utils.data._utils import worker as _worker

BaseIterator = dataloader._BaseDataLoaderIter
WorkersIterator = dataloader._MultiProcessingDataLoaderIter
collate: Callable[..., Any] = _collate.collate
collate_map: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
collate_tensors: Callable[..., Any] = _collate.collate_tensor_fn
collate_arrays: Callable[..., Any] = _collate.collate_numpy_array_fn
collate_numpy_scalars: Callable[..., Any] = _collate.collate_numpy_scalar_fn
collate_floats: Callable[..., Any] = _collate.collate_float_fn
collate_ints: Callable[..., Any] = _collate.collate_int_fn
reduce_tensor: Callable[..., Any] = reductions.reduce_tensor
pin_memory: Callable[..., Any] = _pin.pin_memory
ranks: Callable[[], tuple[int, int]] = dataloader._get_distributed_settings

_private: Any = torch  # these have no annotations, or differ between versions
_REDUCERS = vars(ForkingPickler)["_extra_reducers"]


def profiling() -> bool:
    return bool(_private.autograd.profiler._is_profiler_enabled)


def has_modes() -> bool:
    """Whether a new tensor may be other than plain memory, as under a default device, fake tensors
    or `vmap`."""
    core = _private._C
    modes = core._is_torch_function_mode_enabled() or core._len_torch_dispatch_stack()
    return bool(modes or core._are_functorch_transforms_active())


def job_store() -> Any:
    """The key-value store that the ranks of the default process group share."""
    return _private.distributed.distributed_c10d._get_default_store()


def job_timeout() -> timedelta | None:
    """How long the default process group waits in a collective, where its backend tells."""
    world = _private.distributed.group.WORLD
    with suppress(AttributeError, IndexError, RuntimeError):
        return world._get_backend(world._device_types[0]).options._timeout  # type: ignore[no-any-return]
    return None


def users_reducer(kind: type) -> Callable[[Any], Any] | None:
    """What a program has registered with `ForkingPickler` for a type. torch's own reducers for the
    CPU do not count: they hand over memory that only a living worker can give."""
    reducer: Callable[[Any], Any] | None = _REDUCERS.get(kind)
    return None if getattr(reducer, "__module__", None) == reductions.__name__ else reducer


def jagged_like(tensor: Any, values: Any, offsets: Any, lengths: Any) -> torch.Tensor:
    """A jagged tensor of other parts. The public constructor fails while any thread is tracing."""
    kept = {"_ragged_idx": tensor._ragged_idx, "_metadata_cache": tensor._metadata_cache}
    rebuilt: torch.Tensor = type(tensor)(values, offsets, lengths=lengths, **kept)
    return rebuilt


def process_reducers() -> dict[type, Callable[[Any], Any]]:
    """All that is registered with `ForkingPickler`, by torch, multiprocessing or the program."""
    return dict(_REDUCERS)


def become_worker(number: int, workers: int, base_seed: int, dataset: Any) -> None:
    """Seed this process and set `get_worker_info()`, exactly as torch's worker loop does."""
    _private.multiprocessing._set_thread_name("pt_data_worker")
    seed = base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(_private.utils.data._utils.worker._generate_state(base_seed, number))
    _worker._worker_info = _private.utils.data._utils.worker.WorkerInfo(
        id=number, num_workers=workers, seed=seed, dataset=dataset
    )


def seed_pipe(dataset: Any, shared_seed: int | None) -> None:
    """Give the shufflers of a DataPipe the seed that all workers and ranks share."""
    if shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def sharding_init(
    dataset: Any, init: Callable[[int], None] | None, in_worker: bool
) -> Callable[[int], None] | None:
    """`init`, after the sharding that torch applies to a DataPipe. Without workers, shard now."""
    if not isinstance(dataset, IterDataPipe | MapDataPipe):
        return init if in_worker else None
    if in_worker:
        return functools.partial(dataloader._sharding_worker_init_fn, init, *ranks())
    _private.utils.data.graph_settings.apply_sharding(dataset, *ranks())
    return None


def start_iterator(iterator: Any, loader: Any) -> None:
    """Run torch's own set-up, which warns about pinning and draws the base seed."""
    BaseIterator.__init__(iterator, loader)


def restart_iterator(iterator: Any, loader: Any) -> None:
    """What torch does before each epoch with workers: `iter(sampler)` again, and a pipe's seed."""
    _private.utils.data.dataloader._BaseDataLoaderIter._reset(iterator, loader)


@dataclasses.dataclass(frozen=True)
class IteratorState:
    """What torch's base iterator has worked out."""

    indices: Any
    """The sampler's iterator."""
    base_seed: int
    pipe_seed: int | None
    """The seed that all workers and ranks give a DataPipe's shufflers."""
    reported_length: int | None
    """What a stream's `__len__` said."""
    pin: bool
    pin_device: str | None


def state_of(iterator: Any) -> IteratorState:
    return IteratorState(
        iterator._sampler_iter,
        iterator._base_seed,
        iterator._shared_seed,
        iterator._IterableDataset_len_called,
        iterator._pin_memory,
        iterator._pin_memory_device,
    )


def index_sampler(loader: Any) -> Any:
    """What yields a loader's tasks: its batch sampler, or its sampler where it makes no batches."""
    return loader._index_sampler


def own_iterator(loader: Any, batches: int) -> Iterator[Any]:
    """torch's iterator, which loads little beyond so many batches. This changes torch's class."""
    stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    tasks, sampler = batches + stream * loader.num_workers * batches, index_sampler(loader)

    class First:
        def __iter__(self) -> Iterator[Any]:
            return itertools.islice(sampler, tasks)

    type(loader)._index_sampler = property(
        lambda one: First() if one is loader else one.batch_sampler or one.sampler
    )
    iterator: Iterator[Any] = dataloader.DataLoader._get_iterator(loader)
    return iterator


def edits(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place. Changes to shared memory do not count, since
    every process sees those."""
    private = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_shared()  # type: ignore[no-untyped-call]
    return int(tensor._version) if private and not tensor.is_inference() else 0
