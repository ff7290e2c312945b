"""The code that makes the recommended loader. It runs from any folder."""

import inspect
import sys
from typing import Any

from torch.utils import data

from robustload._loader.dataloader import DataLoader
from robustload._profile.target import Settings, Target
from robustload._scan.findings import Reading
from robustload._scan.sources.snippets import Code, call

_PARAMETERS = inspect.signature(DataLoader.__init__).parameters


def code_for(target: Target, settings: Settings) -> str:
    """It ends with `loader = ...`. All that the target's own loader was given is carried over."""
    code, given = Code(Reading()), target.loader
    dataset, lines = target.factory.expression(code), []
    values = target.arguments | {
        "num_workers": settings.num_workers,
        "persistent_workers": settings.persistent_workers,
        "cache": target.arguments["cache"] or settings.cache or None,
        "timeout": float(given.timeout),
    }
    del values["dataset"]
    if target.within is not None:
        lines, dataset = [f"given = {dataset}{target.within}"], "given.dataset"
    elif values.pop("sampler") is not None:
        values["shuffle"] = True
    defaults = {name: one.default for name, one in _PARAMETERS.items()} | {
        "collate_fn": data.default_convert if given.batch_sampler is None else data.default_collate,
        "prefetch_factor": 2 if given.num_workers else None,
    }
    arguments = {name: _written(name, value, defaults[name]) for name, value in values.items()}
    if settings.one_thread:
        code.define(_one_thread(code, has_own=given.worker_init_fn is not None))
        arguments["worker_init_fn"] = "one_thread"
    return code.program([*lines, f"loader = {call('robustload.DataLoader', dataset, **arguments)}"])


def _written(name: str, value: Any, default: Any) -> str | None:
    """An argument as code, unless it is the default."""
    is_literal = type(value) in (bool, int, float, str, type(None)) and value != float("inf")
    if value is default or (is_literal and value == default):
        return None
    return repr(value) if is_literal else f"given.{name}"


def _one_thread(code: Code, has_own: bool) -> str:
    """The same calls as a trial's workers make."""
    code.imports.add("import threadpoolctl")
    body = ["given.worker_init_fn(worker)"] * has_own + ["threadpoolctl.threadpool_limits(1)"]
    if "cv2" in sys.modules:
        code.imports.add("import cv2")
        body.append("cv2.setNumThreads(1)")
    return "\n    ".join(["def one_thread(worker):", *body])
