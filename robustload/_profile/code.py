"""The code that makes the recommended loader. It runs from any folder."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from robustload._loader import options
from robustload._loader.dataloader import DataLoader
from robustload._profile.target import Settings, Target
from robustload._scan.findings import Reading
from robustload._scan.snippets import Code, call

_CARRIED = ("pin_memory", "timeout", "generator", "pin_memory_device", "in_order")
_WITH_WORKERS = ("prefetch_factor", "multiprocessing_context")
_DEFAULTS = {
    **{
        name: one.default for name, one in inspect.signature(DataLoader.__init__).parameters.items()
    },
    "prefetch_factor": 2,
}


def code_for(target: Target, settings: Settings) -> str:
    """It ends with `loader = ...`. All that the target's own loader was given is carried over."""
    code, given = Code(Reading()), target.loader
    dataset, lines = target.factory.expression(code), []
    if target.gives_loader:
        lines, dataset = [f"given = {dataset}{target.within}"], "given.dataset"
    arguments = dict(_sampling(target))
    if given.collate_fn not in (data.default_collate, data.default_convert):
        arguments["collate_fn"] = "given.collate_fn"
    values = {name: getattr(given, name) for name in (*_CARRIED, *_WITH_WORKERS, "worker_init_fn")}
    values |= {name: getattr(target.options, name) for name in options.NAMES}
    values |= {
        "num_workers": settings.num_workers,
        "persistent_workers": settings.persistent_workers,
        "cache": values.pop("cache") or settings.cache or None,
    }
    for name, value in values.items():
        if not _is_default(value, _DEFAULTS[name]) and (name, value) != ("prefetch_factor", None):
            arguments[name] = _written(name, value)
    if settings.one_thread:
        code.define(_one_thread(code, has_own=given.worker_init_fn is not None))
        arguments["worker_init_fn"] = "one_thread"
    return code.program([*lines, f"loader = {call('robustload.DataLoader', dataset, **arguments)}"])


def _sampling(target: Target) -> Iterator[tuple[str, str]]:
    given, sampler = target.loader, target.loader.sampler
    if given.batch_size is None and given.batch_sampler is not None:
        yield "batch_sampler", "given.batch_sampler"
        return
    yield "batch_size", repr(given.batch_size)
    is_whole = getattr(sampler, "data_source", None) is given.dataset
    if is_whole and _is_a_plain_shuffle(sampler, given.generator):
        yield "shuffle", "True"
    elif not target.is_stream and not (is_whole and type(sampler) is data.SequentialSampler):
        yield "sampler", "given.sampler"
    if given.drop_last:
        yield "drop_last", "True"


def _is_a_plain_shuffle(sampler: Any, generator: Any) -> bool:
    return (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
        and sampler.generator is generator
    )


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _written(name: str, value: Any) -> str:
    if name == "timeout":
        return f"{value:g}"
    is_literal = type(value) in (bool, int, float, str, type(None)) and value != float("inf")
    return repr(value) if is_literal else f"given.{name}"


def _one_thread(code: Code, has_own: bool) -> str:
    """The same calls as `target.limit_threads`."""
    code.imports.add("import threadpoolctl")
    body = ["given.worker_init_fn(worker)"] * has_own + ["threadpoolctl.threadpool_limits(1)"]
    if "cv2" in sys.modules:
        code.imports.add("import cv2")
        body.append("cv2.setNumThreads(1)")
    return "\n    ".join(["def one_thread(worker):", *body])
