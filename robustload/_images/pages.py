"""The pages of a TIFF and the frames of an animation, for `page=` and for channels in pages."""

import os
from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np

from robustload._faults import trace
from robustload._faults.types import DecodeError
from robustload._images import chain, decoders, sniff
from robustload._images.formats import ifd, tiff
from robustload._images.options import Page
from robustload._images.source import label, refusal
from robustload._images.types import Decoded, Header, Unavailable, Unsupported


class Choice(msgspec.Struct, frozen=True):
    """Which pages of a file to decode, and within which limits."""

    page: Page | None = None
    """`None`: the file's first image, with a warning if pages like it are left out."""
    allow_truncated: bool = False
    max_pixels: int | None = chain.MAX_PIXELS


def decode(
    first: Header, data: bytes, path: str | None, choice: Choice, shrink: int = 1
) -> Iterator[Decoded]:
    """The stored samples of each chosen page. `shrink` is for the first, as in `chain.run`."""
    if choice.page is None and first.channel_pages:
        yield _joined(first, data, path, choice)
    elif choice.page in (None, 0, "all"):
        yield chain.run(first, data, path, shrink, choice.allow_truncated)
        if choice.page is None and first.other_pages:
            _warn_of_other_pages(first.other_pages, path)
    if choice.page:
        later = _tiff_pages if first.format == "TIFF" else _chosen_frames
        try:
            yield from later(first, data, path, choice)
        except DecodeError as error:
            error._damaged = False  # The first page may be sound, so no later run keeps it out.
            raise


def whole_image(header: Header, data: bytes, path: str | None) -> Decoded:
    """The stored samples of a file's first image: its first page, or all that are its channels."""
    return next(decode(header, data, path, Choice(None if header.channel_pages else 0)))


def _joined(header: Header, data: bytes, path: str | None, choice: Choice) -> Decoded:
    pages = list(decode(header, data, path, msgspec.structs.replace(choice, page="all")))
    if any(page.pixels.dtype != pages[0].pixels.dtype or page.header.samples > 1 for page in pages):
        raise refusal(path, "its channels differ in type; read them one by one, with page=")
    joined = msgspec.structs.replace(header, samples=len(pages), other_pages=0)
    return Decoded(np.dstack([page.pixels for page in pages]), joined, pages[0].decoder, path)


def _warn_of_other_pages(count: int, path: str | None) -> None:
    """Say that only the first page is read: once for a loader, or else for each kind of file."""
    trace.warn_once(
        "pages" if trace.current.context else f"pages {count} {os.path.dirname(path or '')}",
        f"robustload: {label(path)} has {count + 1} pages of one size, and only the first is "
        'read. Give read_image page="all" to stack them as channels, or page=0 if the first is '
        "all that you need.",
    )


def _no_such_page(path: str | None, page: Page | None, count: int) -> DecodeError:
    return refusal(path, f"it has no page {page}, only {count} that can be read, counted from 0")


def _tiff_pages(first: Header, data: bytes, path: str | None, choice: Choice) -> Iterator[Decoded]:
    starts = list(ifd.directories(data))
    if isinstance(choice.page, int):
        if choice.page >= len(starts):
            raise _no_such_page(path, choice.page, len(starts))
        numbers = [choice.page]
    else:
        numbers, unlike = tiff.later_pages(data, first)
        chain.check_size(first, path, choice.max_pixels, len(numbers) + 1)
        if ifd.is_cut(data, starts[-1]):
            problem = f"this TIFF is truncated after {len(starts)} page(s). Copy it again"
            raise refusal(path, problem, "truncated")
        if unlike:
            trace.warn_once(
                "unlike pages",
                f"robustload: {len(unlike)} page(s) of {label(path)} have another size than the "
                f'first, so page="all" leaves them out. Read one with page={unlike[0]}.',
            )
    for number in numbers:
        parser = partial(tiff.parse_page, at=starts[number])
        header = sniff.checked_header("TIFF", parser, data, path)
        header.page = number
        chain.check_size(header, path, choice.max_pixels)
        yield chain.run(header, data, path, 1, choice.allow_truncated)


def _chosen_frames(
    first: Header, data: bytes, path: str | None, choice: Choice
) -> Iterator[Decoded]:
    number = 0
    for number, frame in enumerate(_later_frames(first, data, path), 1):
        if choice.page == "all":
            chain.check_size(frame.header, path, choice.max_pixels, number + 1)
            yield frame
        elif choice.page == number:
            yield frame
            return
    if choice.page != "all":
        raise _no_such_page(path, choice.page, number + 1)


def _later_frames(first: Header, data: bytes, path: str | None) -> Iterator[Decoded]:
    """Each frame after the first, laid over the frames before it as a viewer would."""
    if (name := decoders.OF_FRAMES.get(first.format)) is None:
        return
    try:
        if name in trace.banned(path):
            raise Unsupported(f"{name} crashed or hung on this file")
        trace.reading(path, name)
        if isinstance(frames := decoders.load(name, "frames"), str):
            raise Unavailable(frames)
        for pixels, header in frames(data, first):
            trace.reading(path, None)
            yield Decoded(pixels, header, name, path)
            trace.reading(path, name)
    except MemoryError:
        raise
    except Unsupported as error:
        raise refusal(path, f"its later frames cannot be read: {error}") from None
    except Exception as error:
        problem = f"this {first.format} is truncated or damaged in a later frame ({error})"
        raise refusal(path, problem, "damaged") from None
    finally:
        trace.reading(path, None)
