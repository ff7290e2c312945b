"""Try files with one decoder or stock reader, in a child process that may well die."""

import faulthandler
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, Literal, NamedTuple

from robustload._platform import classify_exit, cores, crash_quietly

_IMPORT_SECONDS = 120
_TIMED_OUT = re.compile(rb"^Timeout \(.*\)!", re.M)
"""What faulthandler's watchdog prints before it ends a process. It works without the GIL."""


class Verdict(NamedTuple):
    result: Literal["reads", "refuses", "crashes", "hangs", "absent"]
    detail: str
    means: list[float] | None = None
    """Of each channel, as a share of white."""


def try_all(jobs: dict[str, list[str]], timeout: float) -> dict[str, list[Verdict]]:
    """For each decoder, the verdict on each of its files."""
    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        return dict(zip(jobs, pool.map(lambda n: _try(n, jobs[n], timeout), jobs), strict=True))


def _try(name: str, paths: list[str], timeout: float) -> list[Verdict]:
    verdicts: list[Verdict] = []
    while rest := paths[len(verdicts) :]:
        command = [sys.executable, "-P", "-m", __spec__.name, name, str(timeout), *rest]
        status, out, err = _run(command)
        answers = [Verdict(*json.loads(line)) for line in out.splitlines()]
        verdicts += answers
        if len(answers) < len(rest):
            verdicts.append(_death(status, err, timeout))
    return verdicts


def _run(command: list[str]) -> tuple[int, bytes, bytes]:
    """Into files, because a pipe stays open for as long as any helper that a library starts."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        out.seek(0)
        err.seek(0)
        return status, out.read(), err.read()


def _death(status: int, stderr: bytes, timeout: float) -> Verdict:
    if status == 1 and _TIMED_OUT.search(stderr):
        return Verdict("hangs", f"no answer in {timeout:g} s")
    return Verdict("crashes", classify_exit(status).signal or f"exit status {status}")


def _load(name: str) -> Callable[[str], Verdict]:
    """Imports come first, so that they do not count against a file's time."""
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


def _serve(name: str, timeout: float, paths: Sequence[str]) -> None:
    crash_quietly()
    faulthandler.enable()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a decoder prints is no answer
    faulthandler.dump_traceback_later(_IMPORT_SECONDS, exit=True)
    try:
        read = _load(name)
    except Exception as error:
        answers.write(f"{json.dumps(Verdict('absent', str(error)))}\n" * len(paths))
        return
    for path in paths:
        faulthandler.dump_traceback_later(timeout, exit=True)
        answers.write(f"{json.dumps(read(path))}\n")
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
