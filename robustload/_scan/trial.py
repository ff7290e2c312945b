"""Try files with one decoder or stock reader, in a child process that may well die."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

from robustload._faults import trace
from robustload._faults.types import Fault
from robustload._platform import cores
from robustload._scan import isolation


class _Job(NamedTuple):
    decoder: str
    path: str


class Verdict(NamedTuple):
    result: Literal["reads", "refuses", "crashes", "hangs", "absent"]
    detail: str
    means: list[float] | None = None
    """Of each channel, as a share of white."""


def try_all(jobs: dict[str, list[str]], timeout: float) -> dict[str, list[Verdict]]:
    """For each decoder, the verdict on each of its files."""
    every = [_Job(name, path) for name, paths in jobs.items() for path in paths]
    for name in jobs:  # here, so that the imports do not count against a file's time
        _reader(name)
    found = {}
    for job, value, deaths in isolation.each(_try, every, min(cores(), 4), timeout):
        if not isinstance(value, Fault):
            found[job] = value
        elif value.kind == "hang":
            found[job] = Verdict("hangs", f"no answer in {timeout:g} s")
        elif deaths:
            found[job] = Verdict(
                "crashes", deaths[-1]["signal"] or f"exit status {deaths[-1]['exit_code']}"
            )
        else:
            found[job] = Verdict("refuses", value.message)
    return {name: [found[_Job(name, path)] for path in paths] for name, paths in jobs.items()}


def _try(job: _Job) -> Verdict:
    """Outside any load, so that nothing stands in for the decoder."""
    context, trace.current.context = trace.current.context, None
    try:
        return _reader(job.decoder)(job.path)
    finally:
        trace.current.context = context


@cache
def _reader(name: str) -> Callable[[str], Verdict]:
    try:
        return _load(name)
    except Exception as error:
        absent = Verdict("absent", str(error))
        return lambda _: absent


def _load(name: str) -> Callable[[str], Verdict]:
    from robustload._faults.types import DecodeError
    from robustload._images import chain, decoders
    from robustload._images.source import load
    from robustload._images.types import Unavailable
    from robustload._scan.stock import READERS

    def with_reader(path: str) -> Verdict:
        pixels = readers[name].read(path)
        if isinstance(pixels, str):
            return Verdict("refuses", pixels)
        return _read(pixels, 2 ** (8 * min(pixels.itemsize, 2)) - 1)

    def with_decoder(path: str) -> Verdict:
        try:
            header, data, _ = chain.admit(*load(path, chain.EAGER), chain.MAX_PIXELS)
            said = chain._try_decoder(name, header, data, path, 1, False)
            if isinstance(said, Exception):
                return Verdict("absent" if isinstance(said, Unavailable) else "refuses", str(said))
            decoded = chain.decode(path, decoder=name)
        except DecodeError as error:
            return Verdict("refuses", error._problem.split("\n")[0])
        return _read(decoded.pixels, decoded.peak)

    if name in (readers := {reader.name: reader for reader in READERS}):
        import_module(readers[name].module)
        return with_reader
    decoders.load(name, next(format for format, order in decoders.ORDER.items() if name in order))
    return with_decoder


def _read(pixels: Any, white: int) -> Verdict:
    height, width, channels = pixels.shape
    means = pixels[:: height // 64 + 1, :: width // 64 + 1].mean(axis=(0, 1)) / white
    return Verdict("reads", f"{width}×{height}, {channels} × {pixels.dtype}", means.tolist())
