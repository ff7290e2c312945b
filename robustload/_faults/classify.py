"""What an exception from the user's code or from another library means."""

import errno
import io
import opcode
import os
import re
import sys
import traceback
from collections.abc import Iterator
from functools import lru_cache
from numbers import Integral
from types import ModuleType

from robustload import _platform
from robustload._faults.types import Cause, DecodeError, LabelError

_LONGEST_MESSAGE = 1000
_STORAGE_ERRNOS = (
    *("EIO", "ESTALE", "ETIMEDOUT", "EAGAIN", "EBUSY", "EINTR", "ENOTCONN"),
    *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
)
_BY_ERRNO: dict[int | None, Cause] = {
    **{getattr(errno, name): "storage" for name in _STORAGE_ERRNOS},
    errno.ENOENT: "missing",
    errno.EACCES: "permission",
    errno.EPERM: "permission",
    errno.ENOMEM: "memory",
    errno.EMFILE: "descriptors",
    errno.ENFILE: "descriptors",
}
_BY_TYPE: dict[type, Cause] = {
    FileNotFoundError: "missing",
    PermissionError: "permission",
    MemoryError: "memory",
}
# torchvision, h5py and torch's allocator put the number into the text of an exception without one.
_ERRNO_IN_TEXT = re.compile(r"(?:\[Errno |errno = |allocate \d+ bytes\. Error code )(\d+)")
# HTTP and cloud clients have classes of their own for these. Each is a whole word of a name.
_NETWORK_CLASS = re.compile(
    r"(Connect|Connection|Connector|Disconnected|Timeout|IncompleteRead|gaierror)(?![a-z])"
)
_RAISE = opcode.opmap["RAISE_VARARGS"]
_ROW_LABELS = (
    "pandas looks rows up by their labels, which have gaps once a table is filtered or split. Call "
    "reset_index(drop=True) on the table, or use .iloc[index]."
)
_BUSY_SERVER = {408, 425, 429, 500, 502, 503, 504}
_QUOTED = re.compile(r"""'([^'\n]{1,1000})'|"([^"\n]{1,1000})"|([^\s'"]*[/\\][^\s'"]*\w)""")
_LIBRARY = re.compile(r"[/\\](lib(64)?[/\\]python3|Lib[/\\])|-packages[/\\]|^<frozen ")
_CYTHON = re.compile(r"\.p(yx|xi|xd)$|^\w+([/\\]\w+)+\.py$")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class ReturnedNone(Exception):
    """Stands for a sample that was `None`."""


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, and those that caused it.

    One that a caller is still handling is no cause: the whole training loop may run inside
    `except FileNotFoundError`, for want of a checkpoint.
    """
    for _ in range(8):
        if error is None:
            return
        yield error
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or (None if _is_being_handled(context) else context)


def _is_being_handled(error: BaseException | None) -> bool:
    if error is None or error.__traceback__ is None:
        return False
    handler = error.__traceback__.tb_frame
    return any(frame is handler for frame, _ in traceback.walk_stack(sys._getframe()))


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, ReturnedNone):
        return "none"
    if bug_in(error) is not None:
        return "bug"
    for link in chain_of(error):
        kind: type = type(link)
        cause: Cause | None = _platform.system_cause(_text(link)) or _cause_of_type(kind)
        if cause := cause or _BY_ERRNO.get(_errno(link)) or _of_status(link):
            return cause
    if isinstance(error, DecodeError):
        return error._cause
    return "label" if isinstance(error, LabelError) else "exception"


@lru_cache(256)
def _cause_of_type(kind: type) -> Cause | None:
    for base in kind.__mro__:
        if base in _BY_TYPE:
            return _BY_TYPE[base]
        if _NETWORK_CLASS.search(base.__name__):
            return "storage"
    return None


def _errno(error: BaseException) -> int | None:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno
    match = _ERRNO_IN_TEXT.search(_text(error))
    return int(match[1]) if match else None


def _of_status(error: BaseException) -> Cause | None:
    """The HTTP status, where urllib, aiohttp, requests, httpx and botocore keep it."""
    attributes = vars(error)
    response = attributes.get("response")
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", attributes.get("status", attributes.get("code")))
    return "storage" if isinstance(status, int) and status in _BUSY_SERVER else None


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _summary(error: BaseException) -> str:
    text = _text(error).partition("\nException raised from ")[0].strip()  # torch's C++ stack
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE - 200]} [...] {text[-200:]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def describe(error: BaseException) -> str:
    """An exception's type and message, cut short, with the root of its chain."""
    if isinstance(error, ReturnedNone):
        return _text(error) or "the dataset returned None"
    *_, root = chain_of(error)
    if root is not error and not _text(error):  # a wrapper that says nothing, as WebDataset's does
        said = next((link for link in chain_of(error) if _text(link)), root)
        return f"{type(error).__name__}: {describe(said) if _text(said) else _summary(said)}"
    summary = _summary(error)
    if root is error or isinstance(error, DecodeError | LabelError) or _text(root) in summary:
        return summary
    return f"{summary} (caused by {_summary(root)})"


def files_named_by(error: BaseException) -> list[str]:
    """The files that an exception's chain holds in `filename`, or else shows in its text."""
    for link in chain_of(error):
        name = link.path if isinstance(link, DecodeError) else getattr(link, "filename", None)
        if isinstance(name, str | bytes | os.PathLike) and not isinstance(link, SyntaxError):
            return [os.fsdecode(name)]
    found = (_QUOTED.findall(_text(link)[:_LONGEST_MESSAGE]) for link in chain_of(error))
    words = dict.fromkeys("".join(groups) for matches in found for groups in matches[:8])
    return [word for word in words if os.path.isfile(word) and not _LIBRARY.search(word)]


def users_line(error: BaseException) -> str | None:
    """The innermost line of the user's own code that an exception passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if is_users(file):
            return f"{file}, line {line}"
    return None


def is_users(file: str) -> bool:
    """Whether a frame's file is the user's own code, and no library's."""
    return not (is_ours(file) or _LIBRARY.search(file) or is_compiled(file))


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_library(file: str) -> bool:
    return _LIBRARY.search(file) is not None


def is_compiled(file: str) -> bool:
    """Whether a frame's file is the source of a Cython module, as in h5py and PyAV. Such a frame
    has the path from the library's build, and so does not show where the library is installed."""
    return _CYTHON.search(file) is not None and not os.path.exists(file)


def is_about_a_file(error: BaseException) -> bool:
    """An I/O error, one that names a file, or one from a library that was given a file."""
    if isinstance(error, OSError | EOFError) or files_named_by(error):
        return True
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame.f_code.co_filename):
            return False
        for value in frame.f_locals.values():
            is_path = isinstance(value, str | os.PathLike) and os.path.isfile(value)
            if is_path or isinstance(value, io.IOBase):
                return True
    return False


def reports_bad_data(error: BaseException) -> bool:
    """Whether an exception is how code says that its input is bad, as opposed to an operation that
    went wrong: an I/O error, a `ValueError` from a `raise` statement, or the use of `None`, which
    is what some readers give on failure."""
    if is_about_a_file(error) or isinstance(error, ReturnedNone) or "NoneType" in _text(error):
        return True
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    raised = last is not None and last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE
    return isinstance(error, ValueError) and raised


def bug_in(error: BaseException) -> str | None:
    """Where an exception is a bug whatever the data: advice, which may be empty."""
    for link in chain_of(error):
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        # Code may fall back on something else after a failed import.
        wrapped = link is error or link is error.__cause__
        if isinstance(link, NameError) or (isinstance(link, ImportError) and wrapped):
            return ""
        if isinstance(link, AttributeError) and wrapped and isinstance(link.obj, ModuleType | type):
            return ""
        in_pandas = frames and frames[-1].f_globals.get("__name__", "").startswith("pandas.")
        if (
            isinstance(link, KeyError)
            and in_pandas
            and isinstance(next(iter(link.args), 0), Integral)
        ):
            return _ROW_LABELS
    return "" if getattr(error, "_fatal", False) is True else None
