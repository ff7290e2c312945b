"""WebDataset's stages from a shard's address to its samples, run on one shard at a time."""

import functools
import inspect
import sys
import tarfile
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from robustload._fetch.pipelines.guard import Address, Guard, Pairing, changed
from robustload._fetch.pipelines.shards import Shards

_PADDING = 2 * tarfile.RECORDSIZE


class _Reading(threading.local):
    tar: "_Tar | None" = None


_reading = _Reading()


class _Tar:
    """How the reading of one tar file has gone."""

    def __init__(self) -> None:
        self.member = ""
        self.damage: Exception | None = None
        self.unmarked = False
        """It ended without tar's end mark. A cut file does, and so does one that was not closed."""
        self.handled: list[Exception] = []


class _Header(tarfile.TarInfo):
    """`tarfile` takes a header that it cannot read for the end of the file."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        tar = _reading.tar or _Tar()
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
        if _reading.tar is not None:
            options["tarinfo"] = _Header
        return tarfile.open(*args, **options)

    ours = types.SimpleNamespace(**vars(tarfile) | {"open": open_tar})
    vars(sys.modules["webdataset.tariterators"])["tarfile"] = ours


def options_of(step: Any) -> dict[str, Any]:
    """A stage's arguments by name, with the defaults."""
    bound = inspect.signature(step.f).bind(None, *step.args, **step.kw)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


class TarShards(Shards):
    def __init__(
        self, guard: Guard, pairing: Pairing | None, endless: bool, steps: list[Any], source: Any
    ) -> None:
        super().__init__(guard, pairing, endless)
        self._steps, self._source = steps, source
        self.stopped = False
        """The user's handler has ended the stream."""

    def name(self, shard: Any) -> str:
        return str(shard["url"] if isinstance(shard, dict) else shard)

    def listed(self) -> Sequence[Any]:
        urls = getattr(self._source, "urls", ())
        return [{"url": url} for url in urls] if isinstance(urls, list) else ()

    def measure(self, shard: Any) -> int | None:
        if shard not in self.listed() or shard is self._in_hand:
            return None
        tar = _Tar()
        size = sum(1 for _ in self._samples(shard, tar, own_handler=False))
        return None if tar.damage or tar.unmarked else size

    def read(self, shard: Any) -> Iterator[Any]:
        self._in_hand = shard
        return super().read(shard)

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
            loss = self.guard.loss(tar.handled[0], Address(self.name(shard)))
            loss = self.counted(loss, shard, good)[0]
            self.guard.report(replace(loss, result="filtered", error=None, obstacle=None))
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
            tar.handled.append(error)
            return goes_on

        def only() -> Iterator[Any]:
            yield dict(shard) if isinstance(shard, dict) else shard
            asked.append(True)

        asked: list[bool] = []
        samples = only()
        for step in self._steps:
            if hasattr(step, "handler"):
                samples = changed(step, handler=functools.partial(handle, step.handler))(samples)
            else:
                options = options_of(step)
                options["handler"] = functools.partial(handle, options["handler"])
                samples = step.f(samples, **options.pop("kw", {}), **options)
        while True:
            outer, _reading.tar = _reading.tar, tar
            try:
                sample = next(samples, None)
            finally:
                _reading.tar = outer
            if sample is None:
                self.stopped |= not asked
                return
            self.guard.space.progress.beat()
            yield sample
