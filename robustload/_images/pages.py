"""The pages of a TIFF and the frames of an animation, for `page=` and for channels in pages."""

import copy
import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from robustload._faults import trace
from robustload._faults.types import DecodeError
from robustload._images import chain, decoders, sniff
from robustload._images.formats import ifd, tiff
from robustload._images.options import Page
from robustload._images.source import label, refusal
from robustload._images.types import Array, Color, Decoded, Header, Unavailable, Unsupported

_FRAME_DECODERS = {
    **dict.fromkeys(("GIF", "PNG", "WEBP", "AVIF", "JPEG"), "pillow"),
    "JXL": "imagecodecs",
}


def whole_image(
    header: Header,
    data: bytes,
    path: str | None,
    shrink: int = 1,
    allow_truncated: bool = False,
    max_pixels: int | None = chain.MAX_PIXELS,
) -> Decoded:
    """The stored samples of a file's first image: its first page, or all that are its channels."""
    if not header.channel_pages:
        return chain.run(header, data, path, shrink, allow_truncated)
    first, *others = decode(header, data, path, "all", allow_truncated, max_pixels)
    if any(page.pixels.dtype != first.pixels.dtype or page.header.samples > 1 for page in others):
        raise refusal(path, "its channels differ in type; read them one by one, with page=")
    joined = copy.copy(header)
    joined.samples, joined.other_pages = len(others) + 1, 0
    planes = np.stack([page.pixels[..., 0] for page in (first, *others)], axis=2)
    return Decoded(planes, joined, first.decoder, path)


def warn_of_other_pages(header: Header, path: str | None) -> None:
    """Say that only the first page is read: once for a loader, or else for each kind of file."""
    kind = "" if trace.current.context else f" {header.other_pages} {os.path.dirname(path or '')}"
    trace.warn_once(
        "pages" + kind,
        f"robustload: {label(path)} has {header.other_pages + 1} pages of one size, and only the "
        'first is read. Give read_image page="all" to stack them as channels, or page=0 if the '
        "first is all that you need.",
    )


def decode(
    first: Header,
    data: bytes,
    path: str | None,
    page: Page,
    allow_truncated: bool,
    max_pixels: int | None,
) -> Iterator[Decoded]:
    """The stored samples of one page after the first, or of each page under `"all"`."""
    if page == "all":
        yield chain.run(first, data, path, 1, allow_truncated)
    try:
        if first.format == "TIFF":
            for header in _tiff_headers(first, data, path, page, max_pixels):
                yield chain.run(header, data, path, 1, allow_truncated)
            return
        number = 0
        for number, frame in enumerate(_later_frames(first, data, path), 1):
            if page == "all":
                chain.check_size(frame.header, path, max_pixels, number + 1)
            if page in ("all", number):
                yield frame
            if page == number:
                return
        if page != "all":
            raise _no_such_page(path, page, number + 1)
    except DecodeError as error:
        error._damaged = False  # The first page may be sound, so no later run keeps the file out.
        raise


def _no_such_page(path: str | None, page: Page, count: int) -> DecodeError:
    return refusal(path, f"it has no page {page}, only {count} that can be read, counted from 0")


def _tiff_headers(
    first: Header, data: bytes, path: str | None, page: Page, max_pixels: int | None
) -> Iterator[Header]:
    starts = list(ifd.directories(data))
    if page == "all":
        numbers, unlike = tiff.later_pages(data, first)
        chain.check_size(first, path, max_pixels, len(numbers) + 1)
        if ifd.is_cut(data, starts[-1]):
            problem = f"this TIFF is truncated after {len(starts)} page(s). Copy it again"
            raise refusal(path, problem, "truncated")
        if unlike:
            trace.warn_once(
                "unlike pages",
                f"robustload: {len(unlike)} page(s) of {label(path)} have another size than the "
                f'first, so page="all" leaves them out. Read one with page={unlike[0]}.',
            )
    elif page < len(starts):
        numbers = [page]
    else:
        raise _no_such_page(path, page, len(starts))
    for number in numbers:
        header = sniff.checked_header(
            "TIFF", partial(tiff.parse_page, at=starts[number]), data, path
        )
        header.page = number
        chain.check_size(header, path, max_pixels)
        yield header


def _later_frames(first: Header, data: bytes, path: str | None) -> Iterator[Decoded]:
    """Each frame after the first, laid over the frames before it as a viewer would."""
    name = _FRAME_DECODERS.get(first.format)
    if name is None:
        return
    header = first
    if name == "pillow":  # which delivers 8-bit colours, whatever the file stores
        channels = first.channels
        color: Color = "rgb" if channels > 2 else "gray"
        header = Header(
            first.format, first.width, first.height, 8, color, channels, not channels % 2
        )
        header.orientation = first.orientation
    frames = _frames_from(name, first, data, path)
    while True:
        trace.reading(path, name)
        try:
            pixels = next(frames, None)
        except MemoryError:
            raise
        except Unsupported as error:
            raise refusal(path, f"its later frames cannot be read: {error}") from None
        except Exception as error:
            problem = f"this {first.format} is truncated or damaged in a later frame ({error})"
            raise refusal(path, problem, "damaged") from None
        finally:
            trace.reading(path, None)
        if pixels is None:
            return
        yield Decoded(pixels, header, name, path)


def _frames_from(name: str, first: Header, data: bytes, path: str | None) -> Iterator[Array]:
    if name in trace.banned(path):
        raise Unsupported(f"{name} crashed or hung on this file")
    if isinstance(problem := decoders.load(name, first.format), str):
        raise Unavailable(problem)
    if name == "imagecodecs":
        from robustload._images.decoders.with_imagecodecs import jxl_frames

        yield from jxl_frames(data, first, None)[1:] if "animated" in first.traits else ()
    else:
        from robustload._images.decoders.with_pillow import later_frames

        yield from later_frames(data, first)
