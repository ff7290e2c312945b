"""Image files made on the spot, each with the pixels that it must give."""

import io
import struct
import zlib
from functools import cache

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

import robustload
from robustload._faults import trace

HEIGHT, WIDTH = 37, 53


def noise(channels=3, dtype="u1", top=None, size=(HEIGHT, WIDTH)):
    top = np.iinfo(dtype).max if top is None else top
    return np.random.default_rng(channels).integers(0, top, (*size, channels), dtype, endpoint=True)


def photo(size=(96, 128), grain=6):
    """Smooth colours with some grain, which lossy formats keep well."""
    y, x = np.mgrid[: size[0], : size[1]]
    waves = [np.sin(x / 23 + 1), np.cos(y / 17), np.sin((x + 2 * y) / 41)]
    rough = np.random.default_rng(0).normal(0, grain, (*size, 1))
    return (128 + 90 * np.dstack(waves) + rough).clip(0, 255).astype("u1")


def picture(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def save(image, format, **options):
    file = io.BytesIO()
    (picture(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def pillow(data, mode=None):
    image = Image.open(io.BytesIO(data))
    return np.atleast_3d(image.convert(mode) if mode else image)


def read(source, *args, **options):
    """`read_image`, channels last."""
    return robustload.read_image(source, *args, **options).numpy().transpose(1, 2, 0)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + zlib.crc32(name + body).to_bytes(4)


def png_from_stream(stream, width, height, depth=8, color=0, interlaced=0, extra=b""):
    header = struct.pack(">IIBBxxB", width, height, depth, color, interlaced)
    body = chunk(b"IHDR", header) + extra + chunk(b"IDAT", stream) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def pack(row, depth):
    return np.packbits(row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1).tobytes()


def png(samples, depth, color, interlaced=0, extra=b""):
    """A PNG of any depth, which Pillow cannot write."""
    steps = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    rows = b""
    for top, left, down, across in [*steps, (1, 0, 2, 1)] if interlaced else [(0, 0, 1, 1)]:
        for row in samples[top::down, left::across]:
            rows += b"\0" + pack(row, depth) if row.size else b""
    height, width = samples.shape[:2]
    return png_from_stream(zlib.compress(rows), width, height, depth, color, interlaced, extra)


PALETTE = noise(3, size=(16, 1))[:, 0]
INDICES = noise(1, top=15)


def paletted():
    image = picture(INDICES)
    image.putpalette(PALETTE.tobytes())
    return image


def _pngs():
    for interlaced in (0, 1):
        for color, channels in {0: 1, 4: 2, 2: 3, 6: 4}.items():
            for size in (1, 2):
                pixels = noise(channels, f"u{size}")
                yield (
                    f"{channels}x{size}-{interlaced}",
                    png(pixels, 8 * size, color, interlaced),
                    pixels,
                )
        for depth in (1, 2, 4):
            levels, top = noise(1, top=2**depth - 1), 2**depth - 1
            yield (
                f"{depth}bit-{interlaced}",
                png(levels, depth, 0, interlaced),
                levels * (255 // top),
            )
    for channels, dtype in [(1, "u1"), (2, "u1"), (1, "u2"), (3, "u2"), (4, "u2")]:
        pixels = noise(channels, dtype, size=(150, 230))
        paeth = imagecodecs.png_encode(pixels, filter=imagecodecs.PNG.FILTER.PAETH)
        yield f"paeth-{channels}{dtype}", paeth, pixels
    yield "one-pixel", png(noise(size=(1, 1)), 8, 2, 1), noise(size=(1, 1))
    deep = noise(1, "u2")
    keyed = png(deep, 16, 0, extra=chunk(b"tRNS", int(deep[0, 0, 0]).to_bytes(2)))
    yield "key", keyed, np.dstack([deep, (deep != deep[0, 0]) * np.uint16(65535)])


def _jpegs():
    for name, mode, options in [
        ("colour", "RGB", {}),
        ("444", "RGB", {"subsampling": 0}),
        ("grey", "L", {}),
        ("progressive", "RGB", {"progressive": True}),
        ("restarts", "RGB", {"restart_marker_rows": 1}),
        ("rgb", "RGB", {"keep_rgb": True}),
        ("cmyk", "CMYK", {}),
    ]:
        data = save(picture(photo()).convert(mode), "JPEG", **options)
        yield name, data, pillow(data, "RGB" if mode == "CMYK" else None)
    data = save(photo(), "MPO", save_all=True, append_images=[picture(255 - photo())])
    yield "mpo", data, pillow(data)
    deep = noise(1, "u2")
    yield "lossless", imagecodecs.jpeg8_encode(deep, lossless=True, bitspersample=16), deep
    data, jfif = imagecodecs.jpeg8_encode(noise(), lossless=True), save(noise(), "JPEG")[:20]
    yield "lossless-jfif", jfif + data[data.index(b"\xff\xc3") :], noise()
    for pixels in (noise(), deep):
        yield f"lossless-LS-{pixels.dtype}", imagecodecs.jpegls_encode(pixels), pixels


def _tiffs():
    layouts = {
        "raw": {},
        "strips": {"rowsperstrip": 5},
        "big-endian": {"byteorder": ">"},
        "bigtiff": {"bigtiff": True, "byteorder": ">", "compression": "lzw"},
        "tiled": {"tile": (16, 32), "compression": "zlib"},
        "predictor": {"compression": "lzw", "predictor": True},
        "zstd": {"compression": "zstd"},
    }
    kinds = [noise(), noise(4), noise(1, "u2"), noise(3, "u2"), noise(1, "u4")]
    kinds += [noise(1, "u2").view("i2"), noise(1).view("i1"), noise(1).astype("f4") * -1.5]
    for pixels in kinds:
        name, colors = f"{pixels.shape[2]}{pixels.dtype}", "rgb" if pixels.shape[2] > 2 else None
        for layout, options in layouts.items():
            yield f"{name}-{layout}", tiff(pixels.squeeze(), photometric=colors, **options), pixels
        if colors:
            planes = pixels.transpose(2, 0, 1)
            yield f"{name}-planar", tiff(planes, photometric="rgb", planarconfig="separate"), pixels
    yield (
        "bands",
        tiff(noise(6, "u2"), photometric="minisblack", planarconfig="contig"),
        noise(6, "u2"),
    )
    yield "pages", tiff(noise(5).transpose(2, 0, 1)), noise(5)[..., :1]
    yield "white-is-zero", tiff(noise(1)[..., 0], photometric="miniswhite"), 255 - noise(1)
    twelve, depth_tag = noise(1, "u2", 4095), b"\2\1\3\0\1\0\0\0"
    start = tiff(twelve[..., 0])[: -twelve.nbytes].replace(depth_tag + b"\x10", depth_tag + b"\x0c")
    packed = b"".join(pack(row, 12) for row in twelve)
    yield "12bit", start + packed.ljust(twelve.nbytes, b"\0"), twelve
    yield "half", tiff(noise(1)[..., 0].astype("f2")), noise(1).astype("f2")
    for name, data in {
        "fax": save(picture(noise(1)).convert("1"), "TIFF", compression="group4"),
        "jpeg": save(photo(), "TIFF", compression="jpeg"),
        "cmyk": save(Image.frombytes("CMYK", (WIDTH, HEIGHT), noise(4).tobytes()), "TIFF"),
        "premultiplied": tiff(np.sort(noise(4)), photometric="rgb", extrasamples=[1]),
    }.items():
        yield name, data, pillow(data, {"fax": "L", "cmyk": "RGB"}.get(name))


def _others():
    colors, bitmap = PALETTE[INDICES[..., 0]], picture(noise(1)).convert("1")
    for format in ("PNG", "GIF", "BMP", "TIFF"):
        yield f"{format}-palette", save(paletted(), format, optimize=False, interlace=False), colors
    for format in ("PNG", "GIF"):
        see_through = np.dstack([colors, (INDICES != 3) * np.uint8(255)])
        yield (
            f"{format}-trns",
            save(paletted(), format, transparency=3, optimize=False),
            see_through,
        )
    for format in ("BMP", "PPM", "JPEG2000"):
        for pixels in (noise(1), noise(3)):
            yield f"{format}-{pixels.shape[2]}", save(pixels, format), pixels
    for format in ("BMP", "PPM", "TIFF"):
        yield f"{format}-1bit", save(bitmap, format), np.atleast_3d(bitmap.convert("L"))
    later = {"save_all": True, "append_images": [picture(255 - noise())]}
    yield "GIF-animated", save(paletted(), "GIF", **later), colors
    yield "PNG-animated", save(noise(), "PNG", **later), noise()
    yield "WEBP-animated", save(noise(), "WEBP", lossless=True, **later), noise()
    yield "WEBP-3", save(noise(), "WEBP", lossless=True), noise()
    yield "WEBP-4", save(noise(4), "WEBP", lossless=True, exact=True), noise(4)
    yield "WEBP-lossy", (data := save(photo(), "WEBP")), pillow(data)
    yield (
        "PPM-deep",
        b"P6 # a\n53 37\n65535\n" + noise(3, "u2").byteswap().tobytes(),
        noise(3, "u2"),
    )
    yield "PPM-text", b"P2 53 37 255 " + " ".join(map(str, noise(1).flat)).encode(), noise(1)
    yield "PPM-text-1bit", b"P1\n3 1\n01 0", np.array([[[255], [0], [255]]], "u1")
    for pixels in (noise(2), noise(4), noise(1, "u2"), noise(3, "u2"), noise(1, "u2").view("i2")):
        data = imagecodecs.jpeg2k_encode(pixels, level=0, codecformat="j2k", planar=False)
        yield f"JPEG2000-{pixels.shape[2]}{pixels.dtype}", data, pixels
    for pixels in (noise(1), noise(3), noise(4), noise(3, "u2", 1023)):
        bits = 10 if pixels.itemsize > 1 else 8
        data = imagecodecs.avif_encode(pixels, level=100, speed=10, bitspersample=bits)
        yield f"AVIF-{pixels.shape[2]}x{bits}", data, pixels
    frames = np.stack([noise(), 255 - noise()])
    yield "JXL-animated", imagecodecs.jpegxl_encode(frames, lossless=True, effort=1), noise()
    for pixels in (*map(noise, (1, 2, 3, 4)), noise(3, "u2"), noise(1).astype("f4") / 9):
        boxed = pixels.shape[2] > 2
        data = imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1, usecontainer=boxed)
        yield f"JXL-{pixels.shape[2]}{pixels.dtype}", data, pixels
    bands = noise(5, "u2", 1023)
    options = {"planar": True, "photometric": "gray", "bitspersample": 10, "effort": 1}
    data = imagecodecs.jpegxl_encode(bands.transpose(2, 0, 1), lossless=True, **options)
    yield "JXL-bands", data, bands
    yield "AVIF-animated", imagecodecs.avif_encode(frames, level=100, speed=10), noise()


@cache
def specimens():
    """By name, a file and its pixels under `dtype=None`."""
    groups = {"PNG-": _pngs(), "JPEG-": _jpegs(), "TIFF-": _tiffs(), "": _others()}
    return {
        prefix + name: (bytes(data), pixels)
        for prefix, group in groups.items()
        for name, data, pixels in group
    }


class Listener(trace.Context):
    """Stands where the loader does, and keeps what it hears."""

    def __init__(self):
        self.reads, self.notes, self.warnings, self.bans = [], [], [], set()

    def reading(self, path, decoder):
        self.reads.append((path, decoder))

    def banned(self, path):
        return frozenset(self.bans)

    def note(self, action, kind, message, path, cause):
        self.notes.append((action, kind, message, path))

    def warn(self, topic, message):
        self.warnings.append(message)
