"""The repairs, tolerated damage and warnings of a decoding, which each hit makes again."""

from typing import Any

from robustload._faults import trace


class Remarks:
    """Stands for the loader's context while the file `path` is decoded, and records in `made`, as
    plain values, what passes through."""

    def __init__(self, context: Any, path: str | None) -> None:
        self._context, self._path = context, path
        self.made: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def note(self, action: Any, kind: Any, message: str, path: str | None, cause: Any) -> None:
        self.made.append([self._path, message, action, kind, cause])
        self._context.note(action, kind, message, path, cause)

    def tolerated(self, path: str | None, message: str, cause: Any) -> None:
        self.made.append([self._path, message, "tolerated", "error", cause])
        self._context.tolerated(path, message, cause)

    def warn(self, topic: str, message: str) -> None:
        self.made.append([self._path, message, topic])
        self._context.warn(topic, message)


def repeat(remark: list[Any], path: str | None) -> None:
    """`path` may be another file than the first, with the same bytes."""
    first_path, message, *rest = remark
    if first_path and path:
        message = message.replace(repr(first_path), repr(path))
    if len(rest) == 1:
        trace.warn_once(rest[0], message)
    elif (context := trace.current.context) is None:
        return
    elif rest[0] == "tolerated":
        context.tolerated(path, message, rest[2])
    else:
        context.note(rest[0], rest[1], message, path, rest[2])
