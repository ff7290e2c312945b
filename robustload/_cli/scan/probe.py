"""Look at files in workers: decode each, and hold the stock readers against the result.

Three decodes a file would make a scan slow. So the stock readers see every file that is damaged or
irregular, and of sound files that are stored alike only enough to settle their verdict.
"""

import hashlib
import os
import stat
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module

import numpy as np

from robustload._cli import causes, isolation, stock
from robustload._cli.scan import summaries
from robustload._cli.scan.seen import Item, Seen
from robustload._faults import policy, trace
from robustload._faults.types import DecodeError, Fault, LabelError
from robustload._images import chain, color, decoders, resize, sniff, source
from robustload._images.masks import read_mask
from robustload._images.types import Decoded, Header

_SETTLED = 5
"""Equal verdicts after which files that are stored alike are taken to share them."""
_PILLOW_LIMIT = 89_478_485
"""Pixels above which Pillow's answer depends on the size."""
_LARGE_CHUNK = 1000
"""Bytes of compressed PNG text that may inflate past Pillow's limit."""
_DEFLATED = (b"zTXt", b"iTXt", b"iCCP")
_SUFFIXES = {
    "PNG": ".png .apng",
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "TIFF": ".tif .tiff .btf",
    "PNM": ".pbm .pgm .ppm .pnm",
    "JPEG2000": ".jp2 .j2k .j2c .jpc .jpf .jpx",
    "AVIF": ".avif .heif",
    "HEIC": ".heic .heif .hif",
}
_COLORS = {"gray": "grey", "rgb": "RGB", "palette": "palette", "cmyk": "CMYK"}
_NAMES = {reader.title: reader.name for reader in stock.COMPARED}

Notes = list[tuple[str, str]]


def look_at(
    items: Sequence[Item], workers: int, *, timeout: float, thorough: bool
) -> Iterator[Seen]:
    """What each file shows, in any order."""
    _import_before_fork()
    for item, value, deaths in isolation.each(_Probe(thorough), items, workers, timeout):
        seen = _lost(item, value) if isinstance(value, Fault) else value
        # Of each decoder's deaths the last, from the trial alone, has the clearest stack.
        for death in {death["decoder"]: death for death in deaths}.values():
            if death["decoder"] in seen.crashed_in:
                seen.notes.append(("decoder-crash", death["message"]))
                death["decoder"] = _NAMES.get(death["decoder"], death["decoder"])
            elif not isinstance(value, Fault):
                seen.notes.append(("passing", death["message"]))
                seen.lasting = False
            seen.deaths.append(death)
        seen.crashed_in = [_NAMES.get(name, name) for name in seen.crashed_in]
        yield seen


def _import_before_fork() -> None:
    """Or each worker, and each successor of a dead one, would spend seconds on it."""
    for reader in stock.COMPARED:
        import_module(reader.module)
    for format in ("JPEG", "PNG"):
        decoders.load(next(iter(decoders.ORDER[format])), format)


def _lost(item: Item, fault: Fault) -> Seen:
    message = fault.message.split("\n")[0]
    deadly = fault.kind in ("crash", "hang")
    seen = Seen(*item, notes=[(fault.kind if deadly else "unsupported", message)], loss=message)
    seen.lasting = False
    with suppress(OSError):
        status = os.stat(item.path)
        seen.size, seen.mtime_ns = status.st_size, status.st_mtime_ns
        seen.lasting = seen.keep_out = deadly
    return seen


class _Probe:
    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._verdicts: dict[Hashable, list[Notes]] = {}

    def __call__(self, item: Item) -> Seen:
        seen = Seen(*item, crashed_in=sorted(trace.banned(item.path)))
        try:
            status = os.stat(item.path)
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is a pipe, a device or a folder, not a regular file")
            seen.size, seen.mtime_ns = status.st_size, status.st_mtime_ns
            if item.mask:
                self._mask(seen)
            else:
                self._image(seen)
        except Exception as error:
            _note_failure(seen, error)
        return seen

    def _mask(self, seen: Seen) -> None:
        if seen.path.lower().endswith(sniff.EXTENSIONS):
            self._image(seen)
        mask = read_mask(seen.path)
        seen.height, seen.width = mask.shape[-2:]
        seen.values = summaries.encode(mask)

    def _image(self, seen: Seen) -> None:
        data, path = source.load(seen.path, chain.EAGER)
        header = None
        try:
            header, content, _ = chain.admit(data, path, chain.MAX_PIXELS)
            # At an eighth of its size all of a JPEG's data is still decoded, in half the time.
            small = chain.run(header, content, path, resize.shrink_factor(header, (1, 1)))
        except DecodeError as error:
            if error._damaged and not (header and header.width * header.height > _PILLOW_LIMIT):
                seen.notes += _ask_stock(seen, sniff.identify(data), None)
            raise
        seen.digest = hashlib.sha1(content, usedforsecurity=False).hexdigest()[:24]
        _describe(seen, small)
        storage = None if self._thorough or len(content) != seen.size else _storage(small, content)
        # Whether clipping shows depends on the values.
        key = storage, seen.mask, seen.high is not None and seen.high > 255
        verdicts = [] if storage is None else self._verdicts.setdefault(key, [])
        if verdicts and verdicts.count(verdicts[0]) == len(verdicts) >= _SETTLED:
            seen.notes += verdicts[0]
            return
        whole = small if len(small.pixels) == header.height else chain.run(header, content, path)
        whole.pixels = color.expand(whole.pixels, header)
        notes = _ask_stock(seen, header.format, whole)
        seen.notes += notes
        if len(verdicts) < _SETTLED:
            verdicts.append(notes)


def _note_failure(seen: Seen, error: Exception) -> None:
    seen.loss = policy.describe(error)
    if isinstance(error, DecodeError):
        cause, message = causes.of_refusal(str(error))
        seen.keep_out = seen.lasting = error._damaged
        if seen.crashed_in and not error._damaged:
            cause, seen.keep_out, seen.lasting = "crash", True, True
    elif isinstance(error, LabelError):
        cause, message = "label", str(error)
    else:
        cause = "missing" if isinstance(error, FileNotFoundError) else "inaccessible"
        message = getattr(error, "strerror", None) or str(error) or seen.loss
        seen.lasting = False
    seen.notes.append((cause, message))


def _describe(seen: Seen, decoded: Decoded) -> None:
    header = decoded.header
    seen.format, seen.width, seen.height = header.format, header.width, header.height
    seen.depth = f"{header.depth}-bit" + {"u": "", "i": " signed", "f": " float"}[header.kind]
    bands = header.samples - header.alpha
    usual = bands == {"rgb": 3, "cmyk": 4}.get(header.color, 1)
    seen.channels = _COLORS[header.color] if usual else f"{bands} bands"
    seen.channels += " with alpha" * header.alpha
    seen.orientation = header.orientation
    if header.orientation != 1:
        seen.notes.append(("rotated", f"its EXIF orientation is {header.orientation}"))
    suffix = os.path.splitext(seen.path)[1].lower()
    if suffix and suffix not in _SUFFIXES.get(header.format, f".{header.format.lower()}").split():
        seen.notes.append(("extension", f"it holds {header.format}"))
    if header.depth > 8 or header.kind != "u":
        values = decoded.pixels[..., :bands]
        if header.kind == "f" and not (finite := np.isfinite(values)).all():
            seen.notes.append(("unsupported", "it holds NaN or infinity; only dtype=None reads it"))
            values = np.where(finite, values, 0)
        seen.low, seen.high = values.min().item(), values.max().item()


def _storage(decoded: Decoded, content: bytes) -> Hashable:
    """Equal for sound files that are stored alike; `None` for one that is out of the ordinary."""
    header = decoded.header
    if header.width * header.height > _PILLOW_LIMIT or trace.banned(decoded.path):
        return None
    details: Hashable = None
    if header.format == "JPEG" and not content.rstrip(b"\0").endswith(b"\xff\xd9"):
        return None
    if header.format == "PNG" and (details := _chunks(content)) is None:
        return None
    layout = header.format, header.depth, header.kind, header.color, header.channels, header.maxval
    return *layout, header.traits, header.orientation, decoded.decoder, _is_ramp(header), details


def _is_ramp(header: Header) -> bool:
    """Where a palette's colours equal their indices, a reader that mixes them up is right."""
    palette = header.palette
    return palette is not None and bool((palette == np.arange(len(palette))[:, None]).all())


def _chunks(content: bytes) -> frozenset[bytes] | None:
    """The names of a PNG's chunks, if all have the right checksum and the last is the end."""
    view, at, names = memoryview(content), 8, set()
    while at + 12 <= len(content):
        length, name = int.from_bytes(view[at : at + 4]), content[at + 4 : at + 8]
        end = at + 8 + length
        if zlib.crc32(view[at + 4 : end]).to_bytes(4) != content[end : end + 4]:
            break
        names.add(name + b"%d" % (length // _LARGE_CHUNK) if name in _DEFLATED else name)
        if name == b"IEND":
            return frozenset(names)
        at = end + 4
    return None


def _ask_stock(seen: Seen, format: str | None, right: Decoded | None) -> Notes:
    """`right` is `None` for a damaged file, which a reader ought to refuse."""
    notes = []
    for reader in stock.COMPARED:
        if not reader.suits(format) or reader.title in seen.crashed_in:
            continue
        theirs = reader.read(seen.path)
        if isinstance(theirs, str):
            if right is not None:
                said = theirs.replace(repr(seen.path), "").strip()
                notes.append(("refused", f"{reader.title} raises {said}"))
        elif right is None:
            notes.append(("misread", f"{reader.title} gives pixels though the file is damaged"))
        elif not seen.mask and (wrong := stock.misreading(reader, theirs, right)):
            notes.append(("misread", f"{reader.title} {wrong}"))
    return notes
