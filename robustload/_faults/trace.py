"""How code that runs inside a sample talks to the loader that is fetching it.

Readers, decoders, label specs and datasets call these functions without knowing whether a loader is
at work. A context belongs to one thread, so other threads of the program are never affected.
"""

import logging
import threading
import warnings
from collections.abc import Callable
from itertools import count
from typing import Any, Literal, TypeVar

from robustload._faults.types import Cause, Kind
from robustload._platform import after_each_fork

_T = TypeVar("_T")
_LOGGED_REPAIRS = 10
_unheard_repairs = count(1)
_warned: set[str] = set()


class StopRun(BaseException):
    """Raised inside a read, it stops the run with a `LoadError` of the same message, under every
    `on_error`. It passes the user's `except Exception`."""


class Context:
    """The loader's side of a load. By itself it listens to nothing and knows nothing."""

    rescue: bool = False
    """The user allows reads to be answered or mended at all."""
    fallback: bool = False
    """A read that fails in the user's reader is to be answered by the decoder chain. It is false on
    a sample's first try, so that a program which catches such errors keeps its own batches."""
    cache: Any = None
    """The `CachedReads` to use, if any."""
    value_range: tuple[float, float] | None = None
    """The loader's option."""
    memo: dict[str, Any]
    """For decisions about the dataset. It lives as long as the fetcher. Needed only with `rescue`
    or `value_range`."""

    def reading(self, path: str | None, decoder: str | None) -> None:
        """See the function `reading`. It is called for every read."""

    def failed(self, path: str | None, error: Exception | None) -> None:
        """One of the user's readers is about to raise `error`, or to give `None`, for this file.
        The program may yet catch that. `path` is `None` for bytes from no known file."""

    def tolerated(self, path: str | None, message: str, cause: Cause) -> None:
        """A damaged file that the program's own setting accepts. One read may say so twice."""

    def banned(self, path: str | None) -> frozenset[str]:
        return frozenset()

    def note(
        self,
        action: Literal["rescued", "repaired"],
        kind: Kind,
        message: str,
        path: str | None,
        cause: Cause,
    ) -> None:
        """Count a rescue or a repair."""

    def warn(self, topic: str, message: str) -> None:
        """Warn once for each topic."""

    def named_files(self, count: int) -> list[tuple[str, ...]]:
        """The files of up to `count` samples from all over the dataset, under any `Subset`, the
        same in every worker, rank and run. Empty if the dataset does not name its files."""
        return []

    def survey(self, observe: Callable[[Callable[[], object]], _T], count: int) -> list[_T]:
        """`observe(load)` for each of up to `count` such samples, in a place whose effects are
        thrown away. `load()` loads the sample under a context, and may raise an `Exception`. The
        results must pickle. Empty for a stream, or where this cannot be done."""
        return []


class _Current(threading.local):
    context: Context | None = None
    """`None` outside a load."""
    in_reader = False
    """One of the user's readers is running."""
    decoder: str | None = None
    """The one of our own decoders that is running. What it calls is no read of the user's."""


failed_outside: Callable[[str, Exception | None], None] | None = None
"""Under `robustload run`: is told of each read that fails, or gives `None`, outside any load."""
current = _Current()
after_each_fork(lambda: vars(current).clear())  # A process that a sample starts is in no load.


def reading(path: str | None, decoder: str | None) -> None:
    """Say which decoder is about to run on which file, and `decoder=None` once it has returned.

    If the process dies in between, that decoder is blamed. For a quarantined file this raises an
    exception that is no `Exception`; let it pass.
    """
    if (context := current.context) is not None:
        current.decoder = None
        context.reading(path, decoder)
        current.decoder = decoder


def banned(path: str | None) -> frozenset[str]:
    """The decoders and readers that crashed or hung on this file, and must not see it again."""
    context = current.context
    return frozenset() if context is None else context.banned(path)


def rescued(message: str, path: str | None, cause: Cause) -> None:
    """Count a read that the decoder chain made in place of the user's reader."""
    if (context := current.context) is not None:
        context.note("rescued", "error", message, path, cause)


def repaired(
    message: str, path: str | None = None, kind: Kind = "label", cause: Cause = "label"
) -> None:
    """Count a change made to the sample. With no loader listening, it is logged."""
    if (context := current.context) is not None:
        context.note("repaired", kind, message, path, cause)
        return
    number = next(_unheard_repairs)
    loud = number <= _LOGGED_REPAIRS or number.bit_count() == 1
    logging.getLogger("robustload").log(
        logging.WARNING if loud else logging.DEBUG,
        "robustload: repair %d%s: %s",
        number,
        f" ({path!r})" if path else "",
        message,
    )


def warn_once(topic: str, message: str) -> None:
    """Warn once per topic: once per loader over all its workers, or else once per process."""
    if (context := current.context) is not None:
        context.warn(topic, message)
    elif topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, stacklevel=3)
