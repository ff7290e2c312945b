"""Decode files in workers, and compare the stock readers (Pillow, torchvision) with the result.

Three decodes a file would make a scan slow. So the stock readers see every file that is damaged or
irregular, and of sound files that are stored alike only enough to settle their verdict.
"""

import base64
import hashlib
import os
import stat
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module

import numpy as np

from robustload._datasets.stored_masks import summary_of
from robustload._faults import classify, crash_report, trace
from robustload._faults.event import Incident
from robustload._faults.types import DecodeError, LabelError
from robustload._images import chain, color, dataset_depth, decoders, pages, resize, sniff, source
from robustload._images.formats import png
from robustload._images.masks import read_mask
from robustload._images.types import Decoded, Header
from robustload._scan import isolation
from robustload._scan.files import summaries
from robustload._scan.files.fingerprint import SMALLEST_DECODE, fingerprint
from robustload._scan.files.info import FileInfo, FileRef
from robustload._scan.files.lookalikes import SIDE
from robustload._scan.paths import suffix
from robustload._scan.readers import stock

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
    items: Sequence[FileRef], workers: int, *, timeout: float, thorough: bool
) -> Iterator[FileInfo]:
    """What each file shows, in any order."""
    _import_before_fork()
    for item, value, exits in isolation.each(_Probe(thorough), items, workers, timeout):
        info = _lost(item, value) if isinstance(value, Incident) else value
        facts = {"path": item.path, "action": "rescued" if info is value else "skipped"}
        deaths = (crash_report.record_of(death, facts) for death in exits)
        # Of each decoder's deaths the last, from the trial alone, has the clearest stack.
        for death in {death["decoder"]: death for death in deaths}.values():
            if death["decoder"] in info.crashed_in:
                info.notes.append(("decoder-crash", death["message"]))
                death["decoder"] = _NAMES.get(death["decoder"], death["decoder"])
            elif info is value:
                info.notes.append(("passing", death["message"]))
                info.lasting = False
            info.deaths.append(death)
        info.crashed_in = [_NAMES.get(name, name) for name in info.crashed_in]
        yield info


def _import_before_fork() -> None:
    """Import the readers once. Each forked worker would otherwise spend seconds on them."""
    for reader in stock.COMPARED:
        import_module(reader.module)
    for format in ("JPEG", "PNG"):
        decoders.load(next(iter(decoders.ORDER[format])), format)


def _lost(item: FileRef, fault: Incident) -> FileInfo:
    message, deadly = fault.message.split("\n")[0], fault.public_kind in ("crash", "hang")
    cause = fault.public_kind if deadly else "unsupported"
    info = FileInfo(*item, notes=[(cause, message)], loss=message, lasting=False)
    with suppress(OSError):
        status = os.stat(item.path)
        info.size, info.mtime_ns = status.st_size, status.st_mtime_ns
        info.lasting = info.keep_out = deadly
    return info


class _Probe:
    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._verdicts: dict[Hashable, list[Notes]] = {}

    def __call__(self, item: FileRef) -> FileInfo:
        info = FileInfo(*item, crashed_in=sorted(trace.banned(item.path)))
        try:
            status = os.stat(item.path)
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is a pipe, a device or a folder, not a regular file")
            info.size, info.mtime_ns = status.st_size, status.st_mtime_ns
            if item.mask:
                self._mask(info)
            else:
                self._image(info)
        except Exception as error:
            _note_failure(info, error)
        return info

    def _mask(self, info: FileInfo) -> None:
        if info.path.lower().endswith(sniff.EXTENSIONS):
            self._image(info)
        mask = read_mask(info.path)
        info.height, info.width = mask.shape[-2:]
        info.values = summaries.encode(summary_of(info.path, mask))

    def _image(self, info: FileInfo) -> None:
        data, path = source.load(info.path, chain.EAGER)
        header = None
        try:
            header, content, _ = chain.admit(data, path, chain.MAX_PIXELS)
            # At an eighth of its size all of a JPEG's data is still decoded, in half the time.
            shrink = resize.shrink_factor(header, SMALLEST_DECODE)
            small = chain.run(header, content, path, shrink)
        except DecodeError as error:
            if error._damaged and not (header and header.width * header.height > _PILLOW_LIMIT):
                info.notes += _ask_stock(info, sniff.identify(data), None)
            raise
        info.digest = hashlib.sha1(content, usedforsecurity=False).hexdigest()[:24]
        _describe(info, pages.whole_image(header, content, path) if header.channel_pages else small)
        # Different pictures of a few pixels would pass for copies.
        if not info.mask and min(header.width, header.height) >= SIDE:
            info.fingerprint = base64.b64encode(fingerprint(small, shrink)).decode()
        storage = None if self._thorough or len(content) != info.size else _storage(small, content)
        # Whether clipping shows depends on the values.
        key = storage, info.mask, info.high is not None and info.high > 255
        verdicts = [] if storage is None else self._verdicts.setdefault(key, [])
        if verdicts and verdicts.count(verdicts[0]) == len(verdicts) >= _SETTLED:
            info.notes += verdicts[0]
            return
        whole = small if len(small.pixels) == header.height else chain.run(header, content, path)
        whole.pixels = color.expand(whole.pixels, header)
        notes = _ask_stock(info, header.format, whole)
        info.notes += notes
        if len(verdicts) < _SETTLED:
            verdicts.append(notes)


def _note_failure(info: FileInfo, error: Exception) -> None:
    info.loss = classify.describe(error)
    if isinstance(error, DecodeError):
        cause, message = str(error._cause), error._problem
        info.keep_out = info.lasting = error._damaged
        if info.crashed_in and not error._damaged:
            cause, info.keep_out, info.lasting = "crash", True, True
    elif isinstance(error, LabelError):
        cause, message = "label", str(error)
    else:
        cause = "missing" if isinstance(error, FileNotFoundError) else "inaccessible"
        message = getattr(error, "strerror", None) or str(error) or info.loss
        info.lasting = False
    info.notes.append((cause, message))


def _describe(info: FileInfo, decoded: Decoded) -> None:
    header = decoded.header
    info.format, info.width, info.height = header.format, header.width, header.height
    info.depth = f"{header.depth}-bit" + {"u": "", "i": " signed", "f": " float"}[header.kind]
    bands = header.samples - header.alpha
    usual = bands == {"rgb": 3, "cmyk": 4}.get(header.color, 1)
    info.channels = _COLORS[header.color] if usual else f"{bands} bands"
    info.channels += " with alpha" * header.alpha
    info.planes, info.bands = header.channels, header.color == "gray" and bands not in (1, 3)
    if header.other_pages:
        unread = f"it has {header.other_pages + 1:,} pages of full size, and only the first is read"
        info.notes.append(("pages", unread))
    if header.transparent and header.kind == "u" and not info.mask:
        behind = color.backdrop(color.expand(decoded.pixels, header), decoded.peak)
        if behind is not None:
            why = f"it is drawn in its alpha channel, so it is blended on background={behind[0]}"
            info.notes.append(("repaired", why))
    if dataset_depth.is_deep(header):
        info.deep = dataset_depth.measure(decoded.pixels, header, None)[1:]
    info.orientation = header.orientation
    if header.orientation != 1:
        info.notes.append(("rotated", f"its EXIF orientation is {header.orientation}"))
    usual_suffixes = _SUFFIXES.get(header.format, f".{header.format.lower()}").split()
    if suffix(info.path) not in ("", *usual_suffixes):
        info.notes.append(("extension", f"it holds {header.format}"))
    if header.depth > 8 or header.kind != "u":
        values = decoded.pixels[..., :bands]
        if header.kind == "f" and not (finite := np.isfinite(values)).all():
            if np.isnan(values).any():
                info.notes.append(("unsupported", "it holds NaN; only dtype=None reads it"))
            else:
                info.notes.append(("no-range", "it holds infinity, which value_range clips"))
            values = np.where(finite, values, 0)
        info.low, info.high = values.min().item(), values.max().item()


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
    if int.from_bytes(content[8:12]) != 13 or not png.intact(content, 16, 29):  # IHDR
        return None
    names = set()
    for name, start, end in png.chunks(content):
        if not png.intact(content, start, end):
            return None
        names.add(name + b"%d" % ((end - start) // _LARGE_CHUNK) if name in _DEFLATED else name)
    return frozenset(names) if b"IEND" in names else None


def _ask_stock(info: FileInfo, format: str | None, right: Decoded | None) -> Notes:
    """`right` is `None` for a damaged file, which a reader ought to refuse."""
    notes = []
    for reader in stock.COMPARED:
        if not reader.suits(format) or reader.title in info.crashed_in:
            continue
        theirs = reader.read(info.path)
        if isinstance(theirs, str):
            if right is not None:
                said = theirs.replace(repr(info.path), "").strip()
                notes.append(("refused", f"{reader.title} raises {said}"))
        elif right is None:
            notes.append(("misread", f"{reader.title} gives pixels though the file is damaged"))
        elif not info.mask and (wrong := stock.misreading(reader, theirs, right)):
            notes.append(("misread", f"{reader.title} {wrong}"))
    return notes
