"""The settings that robustload adds to torch's, shared by `DataLoader` and `RobustDataset`."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from robustload._faults.rules import Rules
from robustload._faults.types import Fault

if TYPE_CHECKING:  # `install` and `robustload run` read the options without importing torch
    import torch


class DefaultTimeout(float):
    """Tells the default from the same number given on purpose, also in a rebuilt loader."""


DEFAULT_TIMEOUT = DefaultTimeout(120.0)


@dataclass(frozen=True)
class LoadOptions:
    """`DataLoader` says what each option means."""

    quarantine_dir: str | os.PathLike[str] | None = None
    on_error: Literal["auto", "replace", "skip", "raise"] = "auto"
    retries: int = 2
    max_bad: float | None = 0.01
    sample_timeout: float | None = DEFAULT_TIMEOUT
    isolate: bool = False
    rescue: bool = True
    labels: Any = None
    device: "str | int | torch.device | None" = None
    on_fault: Callable[[Fault], object] | None = None
    check_finite: bool = False
    max_worker_memory: float | Literal["auto"] | None = "auto"
    cache: bool | str | os.PathLike[str] | None = None
    cache_bytes: float | None = None
    value_range: tuple[float, float] | None = None
    equal_steps: bool | Literal["pad"] = False
    fuse: bool = True
    caller: str = "DataLoader"
    """The function or command through which the user sets these, for advice."""

    def __post_init__(self) -> None:
        retries, max_bad, timeout = self.retries, self.max_bad, self.sample_timeout
        if self.on_error not in ("auto", "replace", "skip", "raise"):
            raise ValueError(
                f'on_error must be "auto", "replace", "skip" or "raise", not {self.on_error!r}'
            )
        if not _is_count(retries):
            raise ValueError(f"retries must be a whole number from 0, not {retries!r}")
        share = isinstance(max_bad, float) and 0 <= max_bad < 1
        if not (_is_count(max_bad) or share or max_bad is None):
            raise ValueError(
                "max_bad must be a share (a float from 0 to below 1), a number of samples (an "
                f"int), or None for no limit, not {max_bad!r}"
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"sample_timeout must be seconds above 0, or None, not {timeout!r}")
        memory = self.max_worker_memory
        size = isinstance(memory, Real) and not isinstance(memory, bool) and 0 < memory < math.inf
        if not size and memory not in ("auto", None):
            raise ValueError(
                'max_worker_memory must be a number of bytes, such as 2 * 2**30, or "auto" or '
                f"None, not {memory!r}"
            )
        if not isinstance(self.cache, bool | str | os.PathLike | None) or self.cache == "":
            raise TypeError(f"cache must be True for memory, or a directory, not {self.cache!r}")
        limit = self.cache_bytes
        number = isinstance(limit, Real) and not isinstance(limit, bool)
        if limit is not None and not (number and (limit == 0 or 1 <= limit < math.inf)):
            raise ValueError(f"cache_bytes must be a number of bytes, such as 8e9, not {limit!r}")
        if self.equal_steps not in (False, True, "pad"):
            raise ValueError(f'equal_steps must be False, True or "pad", not {self.equal_steps!r}')
        if (ends := self.value_range) is not None:
            pair = isinstance(ends, tuple | list) and len(ends) == 2
            if not (pair and all(isinstance(end, Real) for end in ends) and ends[0] < ends[1]):
                raise ValueError(
                    f"value_range must be (low, high), such as (0, 4095), not {ends!r}"
                )
        if self.on_fault is not None and not callable(self.on_fault):
            raise TypeError(
                f"on_fault must be a function that takes a Fault, not {self.on_fault!r}"
            )

    def rules(self, stream: bool) -> Rules:
        """A stream has no default timeout, since it may fill a buffer before it yields."""
        timeout = (
            None
            if stream and isinstance(self.sample_timeout, DefaultTimeout)
            else self.sample_timeout
        )
        return Rules(
            self.on_error, self.retries, self.rescue, self.max_bad, timeout, self.caller, stream
        )


NAMES = tuple(field.name for field in fields(LoadOptions) if field.name != "caller")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
