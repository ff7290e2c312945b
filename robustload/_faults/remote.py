"""An exception in a form that crosses between processes, whatever the exception holds."""

import copy
import pickle
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from robustload._faults import classify
from robustload._faults.text import masked
from robustload._faults.types import LabelError, LoadError

_KEPT_ATTRIBUTES = ("path", "_cause", "_problem", "_damaged", "_unknown")
_KEPT_STACKS = 256
_LONGEST_TRACEBACK = 8000
_stacks: dict[object, str] = {}


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def _descendants(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _descendants(child)


def _format(error: BaseException) -> str:
    """Bad samples mostly fail at one place, and formatting its stack takes a millisecond."""
    first = error.__traceback__
    while first and first.tb_next and classify.is_ours(first.tb_frame.f_code.co_filename):
        first = first.tb_next
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return "".join(traceback.format_exception(type(error), error, first))
    place, step = [], first
    while step is not None:
        code = step.tb_frame.f_code
        place.append((code.co_filename, code.co_qualname, step.tb_lineno, step.tb_lasti))
        step = step.tb_next
    if (stack := _stacks.get(tuple(place))) is None:
        stack = "".join(traceback.format_tb(first))
        if len(_stacks) < _KEPT_STACKS:
            _stacks[tuple(place)] = stack
    last = "".join(traceback.format_exception_only(error))
    return f"Traceback (most recent call last):\n{stack}{last}"


def _cut(text: str) -> str:
    """Some libraries put thousands of lines into one message."""
    half = _LONGEST_TRACEBACK // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


class RemoteError:
    """An exception's type and stack and, if the main process has caught it, the exception itself.
    A `worker` lets go of that at once: its frames hold the batch, and so the batch's slab."""

    def __init__(self, error: BaseException, worker: int | None = None) -> None:
        self.error = error if worker is None else None
        self.name = type(error).__name__
        self.where = "the main process" if worker is None else f"DataLoader worker process {worker}"
        self.traceback = _format(error)
        self.line = classify.users_line(error)
        self.label_error = copy.copy(error) if type(error) is LabelError else None
        self._identity = (type(error).__module__, type(error).__qualname__)
        self._attributes = {
            name: vars(error)[name] for name in _KEPT_ATTRIBUTES if name in vars(error)
        }
        self._type: bytes | None = None
        with suppress(Exception):
            self._type = pickle.dumps(type(error))
        try:
            pickle.dumps(self._attributes)
        except Exception:
            self._attributes = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "error": None}

    def without_frames(self) -> "RemoteError":
        return self if self.error is None else copy.copy(self)

    def rebuild(self, context: str = "") -> BaseException:
        """The exception to raise, of the original type, with `context` in its message."""
        if self.error is not None and _may_leave_next(type(self.error)):
            return _amend(self.error, context)
        caught = f"Caught {self.name} in {self.where}.\nOriginal {_cut(self.traceback)}"
        text = f"{context.rstrip()}\n\n{caught}"
        text = masked(text.strip())
        kind = self._find_type()
        if kind is None or not _may_leave_next(kind):
            return LoadError(text)
        try:
            error = kind(_Verbatim(text) if issubclass(kind, KeyError) else text)
        except Exception:
            return RuntimeError(text)  # as torch does for a type that needs other arguments
        vars(error).update(self._attributes)
        return error

    def _find_type(self) -> type[BaseException] | None:
        if self._type is not None:
            with suppress(Exception):
                kind: type[BaseException] = pickle.loads(self._type)
                return kind
        # A class defined inside a function cannot be pickled, but a forked worker had it from us.
        matches = [
            kind
            for kind in _descendants(BaseException)
            if (kind.__module__, kind.__qualname__) == self._identity
        ]
        return matches[-1] if matches else None


def _may_leave_next(kind: type[BaseException]) -> bool:
    """StopIteration and SystemExit would end the epoch or the program as if all were well."""
    return issubclass(kind, Exception) and not issubclass(kind, StopIteration)


def _amend(error: BaseException, context: str) -> BaseException:
    if not context:
        return error
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}\n{context}"
    elif type(error).__str__ in (BaseException.__str__, OSError.__str__) and (
        len(error.args) <= 1 and all(isinstance(text, str) for text in error.args)
    ):
        error.args = ("\n".join((*map(_cut, error.args), context)),)
    else:
        error.add_note(context)
    return error
