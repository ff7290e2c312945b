"""The decisions about faults. Pure: no I/O and no clock."""

import errno
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

Mode = Literal["replace", "skip", "raise"]

STORAGE_WAIT = 30.0
"""Seconds to wait for storage on which good samples fail too."""

MISSING_WAIT = 3.0
"""The same where no file has ever been found, which is more often a wrong path than an outage."""

CRASHES_TO_ROUTE = 3
"""Crashes in one of the user's readers after which the decoder chain takes over all its reads."""

_PASSING = {
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.EAGAIN,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOENT,
    errno.EBUSY,
    errno.EINTR,
    errno.ENOTCONN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
}
# torchvision and h5py put the number into the text of an exception that has no errno.
_ERRNO_IN_TEXT = re.compile(r"\[Errno (\d+)\]|errno = (\d+)")
# HTTP and cloud clients have classes of their own for these.
_NETWORK_CLASS = re.compile(r"Connect|Timeout|IncompleteRead|gaierror")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be shown)"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _errno(error: BaseException) -> int | None:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno
    text = describe(error)
    match = _ERRNO_IN_TEXT.search(text) if "rrno" in text else None
    return int(match[1] or match[2]) if match else None


@lru_cache(256)
def _always_passes(kind: type) -> bool:
    network = any(_NETWORK_CLASS.search(base.__name__) for base in kind.__mro__)
    return network or issubclass(kind, MemoryError | FileNotFoundError)


def may_pass(error: BaseException) -> bool:
    """The machine or the storage is at fault, not the sample."""
    for cause in _causes(error):
        kind: type = type(cause)
        if _always_passes(kind) or _errno(cause) in _PASSING:
            return True
    return False


def is_missing_file(error: BaseException) -> bool:
    return any(
        isinstance(cause, FileNotFoundError) or _errno(cause) == errno.ENOENT
        for cause in _causes(error)
    )


def is_bug(error: BaseException) -> bool:
    """No file can cause this."""
    return isinstance(error, NameError | ImportError) or getattr(error, "_fatal", False) is True


def backoff(attempt: int) -> float:
    """Seconds before further try number `attempt`, counted from 0."""
    return min(0.05 * 4.0 ** min(attempt, 4), 5.0)


def allowance(max_bad: float | None, samples: int, *, counted_so_far: bool) -> float:
    """How many distinct samples may be lost, of `samples` in all or of those seen so far."""
    if max_bad is None:
        return math.inf
    if isinstance(max_bad, int) or max_bad == 0:
        return max_bad
    share = math.floor(max_bad * samples + 1e-9)
    if counted_so_far:
        return max(share, 10)
    return min(max(share, min(10, math.ceil(samples / 4))), samples - 1)


def batch_timeout(sample_timeout: float, samples: int) -> float:
    """Seconds for a step that handles a whole batch at once: `__getitems__`, or collation."""
    return max(sample_timeout, min(sample_timeout * samples, 240.0))


def advice(kind: str, message: str) -> str:
    """What the user can do about a fault."""
    if "SIGKILL" in message:
        return (
            "SIGKILL usually comes from the out-of-memory killer: use fewer workers, a smaller "
            "batch_size or prefetch_factor, or more memory."
        )
    if kind == "hang":
        return (
            "A lock or a thread pool (OpenCV's, for one) that is copied by fork often causes this: "
            'try multiprocessing_context="spawn". If the samples are only slow, raise '
            "sample_timeout."
        )
    if kind == "crash":
        return (
            "The crash report shows the line. If an image reader crashed, read with "
            "robustload.read_image instead."
        )
    if kind == "shape":
        return "Resize or convert all samples to one shape, or pass a collate_fn that pads."
    if kind == "label":
        return "Correct the labels, or the spec: robustload.infer_labels(dataset) gives one."
    if "No such file" in message or "FileNotFoundError" in message:
        return "Check the dataset's root folder and its list of files."
    if "DecodeError" in message:
        return "Fetch or export these files again; `robustload scan` lists all of them."
    return "Mend the files or the code that the message names."
