"""Hears what a sample does while it loads: the files it opens, its decoders, its repairs."""

import os
import sys
from collections.abc import Callable
from typing import Any, Literal

from robustload._faults import trace
from robustload._faults.incident import Incident, Known, KnownFile, key_of
from robustload._faults.types import Cause, Kind
from robustload._fetch.crumb import Crumb

_KEPT_PATHS = 8
_CODE = (".py", ".pyc", ".so", ".pth", ".pyi")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_LIBRARIES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_PATHS = (str, bytes, os.PathLike)
_hooked = False


class Quarantined(BaseException):
    """A sample reached for a file that is kept out. It passes the user's `except Exception`."""

    def __init__(self, path: str, known: KnownFile) -> None:
        super().__init__(path)
        self.path, self.known = path, known


def _may_be_data(path: str) -> bool:
    return not (
        path.endswith(_CODE)
        or (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/"))
        or any(folder in path for folder in _LIBRARIES)
    )


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        witness = trace.current.context
        if isinstance(witness, Witness) and witness.alert:
            file, _, flags = arguments
            if isinstance(file, _PATHS) and not flags & os.O_WRONLY:
                witness.opening(file if type(file) is str else os.fsdecode(file))


def hear_opens() -> None:
    """An audit hook cannot be removed, so it is added at the first fault and not before."""
    global _hooked
    if not _hooked:
        _hooked = True
        sys.addaudithook(_on_audit)


class Witness:
    def __init__(
        self, crumb: Crumb, known: Known, rescue: bool, index_now: Callable[[], Any]
    ) -> None:
        self.known = known
        self.rescue = rescue
        self.fallback = False
        self.alert = False
        """Note the files that are opened, and refuse those that are kept out."""
        self.routine = False
        """While alert: only refuse, since a sample that fails will be tried again."""
        self.cleared: str | None = None
        """The last file that was found to have no entry."""
        self.refuses: Callable[[KnownFile], bool] = lambda file: file.keep_out
        self.incidents: list[Incident] = []
        self.opened: tuple[str, ...] = ()
        self.decoding: str | None = None
        """The file of the last decoder that started and has not returned."""
        self._crumb = crumb
        self._index_now = index_now
        self._topics: set[str] = set()

    def forget_sample(self) -> None:
        self.opened, self.decoding = (), None

    def opening(self, path: str, decoder: str | None = None) -> None:
        if self.routine and path is self.cleared:  # a read announces its file several times
            return
        if (known := self.known.file(path)) is None:
            self.cleared = path
        # Only without rescue is a reader called on a file that it crashed on.
        if known is not None and (self.refuses(known) or decoder in known.crashed_in):
            raise Quarantined(path, known)
        if not self.routine and self.opened[-1:] != (path,) and _may_be_data(path):
            self.opened = (*self.opened[1 - _KEPT_PATHS :], path)
            self._crumb.opened(self.opened)

    def reading(self, path: str | None, decoder: str | None) -> None:
        if self.alert and path is not None and (decoder or path != self.decoding):
            self.opening(path, decoder)
        if decoder:
            self.decoding = path
            self._crumb.reading(path, decoder)
        else:
            self.decoding = None
            self._crumb.done_reading()

    def failed(self, path: str | None) -> None:
        pass

    def banned(self, path: str | None) -> frozenset[str]:
        if not (self.known.files or self.known.crashed_on):
            return self.known.routed
        if path is None and self.known.crashed_on:
            return self.known.routed.union(self.known.crashed_on.get(key_of(self._index_now()), ()))
        known = self.known.file(path)
        return self.known.routed if known is None else self.known.routed | known.crashed_in

    def note(
        self,
        action: Literal["rescued", "repaired"],
        kind: Kind,
        message: str,
        path: str | None,
        cause: Cause,
    ) -> None:
        incident = Incident(self._index_now(), kind, action, message, path)
        known = self.known.file(path) if action == "rescued" else None
        if known is not None and known.crashed_in:
            incident.kind, incident.report = known.kind, known.report
        self.incidents.append(incident)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.incidents.append(Incident(None, "error", "warned", message, topic=topic))

    def discard_since(self, count: int) -> None:
        """Drop the notes of an attempt whose sample is not delivered. Warnings stay."""
        later = self.incidents[count:]
        self.incidents[count:] = [note for note in later if note.outcome == "warned"]
