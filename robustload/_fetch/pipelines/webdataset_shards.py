"""WebDataset's stages from a shard's address to its samples, run on one shard at a time."""

import functools
import inspect
import sys
import tarfile
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

from robustload._fetch.pipelines.guard import Address, changed
from robustload._fetch.pipelines.shards import Shards

_PADDING = 2 * tarfile.RECORDSIZE


@dataclass
class _Tar:
    """How the reading of one tar file has gone."""

    member: str = ""
    damage: Exception | None = None
    unmarked: bool = False
    """It ended without tar's end mark. A cut file does, and so does one that was not closed."""
    handled: Exception | None = None
    """The first error that the user's handler has taken."""


_reading: ContextVar[_Tar | None] = ContextVar("tar", default=None)


class _Header(tarfile.TarInfo):
    """`tarfile` takes a header that it cannot read for the end of the file."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        tar = _reading.get() or _Tar()
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                rest = archive.fileobj.read(_PADDING)
                tar.unmarked = len(rest) == _PADDING or any(rest)
            elif type(error).__name__ == "EmptyHeaderError":
                tar.unmarked = True
            else:
                tar.damage = tar.damage or tarfile.ReadError(f"{error} at byte {archive.offset}")
            raise
        tar.member = header.name
        return header


def hear_of_bad_headers() -> None:
    def open_tar(*args: Any, **options: Any) -> Any:
        if _reading.get() is not None:
            options["tarinfo"] = _Header
        return tarfile.open(*args, **options)

    ours = types.SimpleNamespace(**vars(tarfile) | {"open": open_tar})
    vars(sys.modules["webdataset.tariterators"])["tarfile"] = ours


def options_of(step: Any) -> dict[str, Any]:
    """A stage's arguments by name, with the defaults."""
    bound = inspect.signature(step.f).bind(None, *step.args, **step.kw)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


@dataclass
class TarShards(Shards):
    """A shard is an output of the stage `source`, and `steps` turn it into samples."""

    steps: list[Any]
    source: Any
    stopped: bool = False
    """The user's handler has ended the stream."""

    def name(self, shard: Any) -> str:
        return str(shard["url"] if isinstance(shard, dict) else shard)

    def listed(self) -> Sequence[Any]:
        urls = getattr(self.source, "urls", ())
        return [{"url": url} for url in urls] if isinstance(urls, list) else ()

    def measure(self, shard: Any) -> int | None:
        tar = _Tar()
        size = sum(1 for _ in self._samples(shard, tar, own_handler=False))
        return None if tar.damage or tar.unmarked else size

    def parts(self, shard: Any) -> Iterator[Any]:
        tar, good, fields = _Tar(), 0, None
        for sample in self._samples(shard, tar, own_handler=True):
            if tar.damage or (tar.unmarked and self._is_short(shard, good + 1)):
                # The library hands over the sample that it was putting together.
                lacks = fields is None or not fields <= sample.keys()
                in_member = tar.damage is not None and "at byte" not in str(tar.damage)
                if lacks or (in_member and tar.member.startswith(f"{sample['__key__']}.")):
                    continue
            good, fields = good + 1, set(sample)
            yield [sample]
        if tar.unmarked and not tar.damage and self._is_short(shard, good):
            tar.damage = tarfile.ReadError("it has no end mark, and is shorter than other shards")
        if tar.handled:
            loss = self.guard.loss(tar.handled, Address(self.name(shard)))
            self.guard.dropped(self.counted(loss, shard, good)[0])
        elif tar.damage:
            raise tar.damage

    def _is_short(self, shard: Any, good: int) -> bool:
        return good < max(self.whole_sizes(shard), default=0)

    def _samples(self, shard: Any, tar: _Tar, own_handler: bool) -> Iterator[Any]:
        def handle(handler: Callable[[Exception], Any], error: Exception) -> Any:
            try:
                if not own_handler:
                    raise error
                goes_on = handler(error)
            except tarfile.TarError:
                tar.damage = tar.damage or error
                return True
            tar.handled = tar.handled or error
            return goes_on

        def only() -> Iterator[Any]:
            yield dict(shard) if isinstance(shard, dict) else shard
            asked.append(True)

        asked: list[bool] = []  # for a next shard, which the stages do unless a handler stops them
        samples = only()
        for step in self.steps:
            if hasattr(step, "handler"):
                samples = changed(step, handler=functools.partial(handle, step.handler))(samples)
            else:
                options = options_of(step)
                options["handler"] = functools.partial(handle, options["handler"])
                samples = step.f(samples, **options.pop("kw", {}), **options)
        context = copy_context()
        context.run(_reading.set, tar)
        while (sample := context.run(next, samples, None)) is not None:
            self.guard.space.progress.beat()
            yield sample
        self.stopped |= not asked
