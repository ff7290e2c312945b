"""The files that a forked worker inherits. Left alone, all workers would share each position."""

import io
import os
from contextlib import suppress
from typing import Any, NamedTuple

from robustload import _platform
from robustload._faults.event import Notice
from robustload._user import attributes

_FIX = "Open it in each worker: at its first use in __getitem__, or in worker_init_fn."


class OpenFiles(NamedTuple):
    """Made just before a fork, so that each position is the one that the file's buffer expects."""

    positions: _platform.FilePositions
    doubtful: list[str]
    """The attribute paths of files that the workers may read, or may append to."""

    @classmethod
    def before_fork(cls, dataset: Any) -> "OpenFiles":
        """Workers that write one after another need their shared position. So a file that is also
        open for writing counts only if the dataset holds it and such writing is ruled out."""
        being_read, doubtful = [], []
        for path, part in attributes.walk(dataset, "dataset"):
            if type(part) in (io.TextIOWrapper, io.BufferedRandom, io.FileIO):
                with suppress(OSError, ValueError, AttributeError):  # closed, or no real file
                    file = getattr(part, "buffer", part)
                    if file.readable() and file.writable():
                        size = os.fstat(file.fileno()).st_size
                        if "a" in file.mode or file.tell() < size:
                            being_read.append(file)
                        elif size:
                            doubtful.append(path)
        return cls(_platform.FilePositions(being_read), doubtful)

    def make_private(self, workers: int) -> list[Notice]:
        """In the new process. Returns a warning for each file that other workers still share."""
        shared = "so the workers share its position, and one that reads it may get another's bytes."
        warnings = [
            f"{error.filename!r} cannot be opened again ({error.strerror}), {shared} {_FIX}"
            for error in self.positions.make_private()
        ]
        warnings += [
            f"{path} is open for writing too and stands at its end, like a log, {shared} If it is "
            'only read, open it with "rb", or seek(0) once it is written.'
            for path in self.doubtful
        ]
        return [Notice(warning, warning) for warning in warnings] if workers > 1 else []
