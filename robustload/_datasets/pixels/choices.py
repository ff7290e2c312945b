"""What a dataset decides once about its pixels, from a sample of its files.

That is the range of its deep images, and the background for drawings on a transparent sheet.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from robustload._datasets.files import EachFile
from robustload._datasets.notices import notice
from robustload._images import chain, color, dataset_depth, pages, sniff
from robustload._images.depth import DatasetRange
from robustload._images.source import load
from robustload._loader.dataloader import DataLoader
from robustload._tables import label_error

_HEADERS = 64
_MOST_PIXELS = 1 << 27


class _PixelFacts(NamedTuple):
    path: str
    deep: dataset_depth.DeepImage | None
    backdrop: tuple[float] | None


def reader_options(
    count: int, path_of: Callable[[int], str], scales: bool, drops_alpha: bool
) -> dict[str, Any]:
    """The arguments for `read_image` that suit all of `count` images, or a `LabelError`.

    `scales`: the reader needs a range for deep images. `drops_alpha`: its mode has no alpha.
    """
    paths = map(path_of, dataset_depth.spread(range(count), _HEADERS))
    facts = _measure(_worth_decoding(paths, scales, drops_alpha))
    options: dict[str, Any] = {}
    if scales:
        deep = [one.deep for one in facts if one.deep]
        action, decided, problem = dataset_depth.decide(deep)
        if action == "stop":
            raise label_error(problem)
        options["value_range"] = DatasetRange(decided, "decided" if deep else "unknown")
    drawings = [one for one in facts if one.backdrop and drops_alpha]
    if len({one.backdrop for one in drawings}) == 1:
        options["background"] = behind = drawings[0].backdrop
        notice(
            f"{drawings[0].path!r} is drawn in its alpha channel, so all transparent images are "
            f"blended on {'black' if behind == (0,) else 'white'}"
        )
    return options


def _worth_decoding(paths: Iterable[str], deep: bool, transparent: bool) -> list[str]:
    chosen: list[str] = []
    pixels = 0
    for path in filter(os.path.isfile, paths):  # Opening a pipe would wait for ever.
        with suppress(OSError):  # The file will fail as a sample, and be counted then.
            header = sniff.read_header(path)
            if (deep and dataset_depth.is_deep(header)) or (transparent and header.transparent):
                chosen.append(path)
                pixels += header.width * header.height
        if len(chosen) == dataset_depth.MEASURED or (len(chosen) > 3 and pixels > _MOST_PIXELS):
            break
    return chosen


def _measure(paths: list[str]) -> list[_PixelFacts]:
    """Decode the files in a child process where one can be forked, since a decoder may crash."""
    if not paths:
        return []
    method = multiprocessing.get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    files: Any = EachFile(paths, _facts_of)
    loader = DataLoader(
        files,
        batch_size=1,
        collate_fn=list,
        generator=torch.Generator(),
        isolate=forks and not multiprocessing.current_process().daemon,
        on_error="skip",
        max_bad=None,
    )
    return [facts for batch in loader for _, facts in batch]


def _facts_of(path: str) -> _PixelFacts:
    deep, backdrop = None, None
    with suppress(OSError):
        decoded = pages.whole_image(*chain.admit(*load(path, chain.EAGER), chain.MAX_PIXELS))
        header = decoded.header
        if dataset_depth.is_deep(header):
            deep = dataset_depth.measure(decoded.pixels, header, path)
        if header.transparent and header.kind == "u":
            backdrop = color.backdrop(color.expand(decoded.pixels, header), decoded.peak)
    return _PixelFacts(path, deep, backdrop)
