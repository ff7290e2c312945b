"""How code that runs inside a sample talks to the loader that is fetching it.

Decoders, label specs and datasets call these functions without knowing whether a loader is
at work. A context belongs to one thread, so other threads of the program are never affected.
"""

import logging
import threading
import warnings
from itertools import count
from typing import Literal, Protocol

from robustload._faults.types import Cause, Kind

_LOGGED_REPAIRS = 10
_unheard_repairs = count(1)
_warned: set[str] = set()


class Context(Protocol):
    """The loader's side of the functions below."""

    @property
    def fallback(self) -> bool:
        """A read that fails in the user's reader should be tried through the decoder chain."""

    @property
    def rescue(self) -> bool:
        """The user allows reads to be routed or mended at all."""

    def reading(self, path: str | None, decoder: str | None) -> None: ...

    def failed(self, path: str | None) -> None:
        """One of the user's readers is about to raise, or to give `None`, for this file.

        `path` is `None` for bytes that came from no known file.
        """

    def banned(self, path: str | None) -> frozenset[str]: ...

    def note(
        self,
        action: Literal["rescued", "repaired"],
        kind: Kind,
        message: str,
        path: str | None,
        cause: Cause,
    ) -> None: ...

    def warn(self, topic: str, message: str) -> None: ...


class _Current(threading.local):
    context: Context | None = None


current = _Current()


def reading(path: str | None, decoder: str | None) -> None:
    """Say which decoder is about to run on which file, and `decoder=None` once it has returned.

    If the process dies in between, that decoder is blamed. For a quarantined file this raises an
    exception that is no `Exception`; let it pass.
    """
    if (context := current.context) is not None:
        context.reading(path, decoder)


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
