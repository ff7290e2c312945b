"""Try files with one decoder or stock reader, in a child process that may well die."""

from importlib import import_module
from typing import Any, Literal, NamedTuple

from robustload._faults.event import Incident
from robustload._faults.types import DecodeError
from robustload._images import chain, decoders
from robustload._images.source import load
from robustload._images.types import Unavailable
from robustload._platform import cores
from robustload._scan import isolation
from robustload._scan.listening import heard_by
from robustload._scan.readers import stock

_STOCK = {reader.name: reader for reader in stock.READERS}


class Verdict(NamedTuple):
    result: Literal["reads", "refuses", "crashes", "hangs", "absent"]
    detail: str
    means: list[float] | None = None
    """Of each channel, as a share of white."""


def try_all(jobs: dict[str, list[str]], timeout: float) -> dict[str, list[Verdict]]:
    """For each decoder, the verdict on each of its files."""
    for name in jobs:  # here, so that the imports do not count against a file's time
        _import(name)
    every, found = [(name, path) for name, paths in jobs.items() for path in paths], {}
    for job, value, exits in isolation.each(_try, every, min(cores(), 4), timeout):
        if not isinstance(value, Incident):
            found[job] = value
        elif value.public_kind == "hang":
            found[job] = Verdict("hangs", f"no answer in {timeout:g} s")
        elif exits:
            end = exits[-1].exit
            found[job] = Verdict("crashes", end.signal or f"exit status {end.code}")
        else:
            found[job] = Verdict("refuses", value.message)
    return {name: [found[name, path] for path in paths] for name, paths in jobs.items()}


def _import(name: str) -> Verdict | None:
    """Load a reader or a decoder. Returns the verdict if it is not there."""
    try:
        if name in _STOCK:
            import_module(_STOCK[name].module)
        else:
            decoders.load(name, next(f for f, order in decoders.ORDER.items() if name in order))
    except Exception as error:
        return Verdict("absent", str(error))
    return None


def _try(job: tuple[str, str]) -> Verdict:
    name, path = job
    with heard_by(None):  # outside any load, so that nothing stands in for the decoder
        return _import(name) or (_with_reader if name in _STOCK else _with_decoder)(name, path)


def _with_reader(name: str, path: str) -> Verdict:
    pixels = _STOCK[name].read(path)
    if isinstance(pixels, str):
        return Verdict("refuses", pixels)
    return _read(pixels, 2 ** (8 * min(pixels.itemsize, 2)) - 1)


def _with_decoder(name: str, path: str) -> Verdict:
    try:
        header, data, _ = chain.admit(*load(path, chain.EAGER), chain.MAX_PIXELS)
        said = chain._try_decoder(name, header, data, path, 1, False)
        if isinstance(said, Exception):
            return Verdict("absent" if isinstance(said, Unavailable) else "refuses", str(said))
        decoded = chain.decode(path, decoder=name)
    except DecodeError as error:
        return Verdict("refuses", error._problem.split("\n")[0])
    return _read(decoded.pixels, decoded.peak)


def _read(pixels: Any, white: int) -> Verdict:
    height, width, channels = pixels.shape
    means = pixels[:: height // 64 + 1, :: width // 64 + 1].mean(axis=(0, 1)) / white
    return Verdict("reads", f"{width}×{height}, {channels} × {pixels.dtype}", means.tolist())
