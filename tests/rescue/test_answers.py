"""A routed read gives what the installed reader gives for the same file and arguments."""

import json
import struct
import zlib
from functools import partial

import cv2
import imagecodecs
import imageio.v2
import imageio.v3
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, ImageSequence, PngImagePlugin
from PIL.Image import open as imported_open
from support.images import specimens
from support.rescue import READERS, listening, noise, png_bytes
from torchcodec import decoders as codec
from torchvision import io as vision

from robustload import DecodeError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

COLOR = np.asarray(Image.fromarray(noise(4, 5, 3)).resize((43, 34), Image.Resampling.BILINEAR))
ALPHA = noise(34, 43, 1)
DEEP = noise(34, 43, 4, dtype=np.uint16)


def _upright(path):
    image = ImageOps.exif_transpose(Image.open(path))
    return image if image.mode.startswith("I;16") else image.convert("RGBA")


CALLS = {
    "pillow": lambda path: Image.open(path),
    "pillow upright": _upright,
    **{
        f"torchvision {mode}": partial(vision.read_image, mode=mode, apply_exif_orientation=turn)
        for mode, turn in [
            *(("UNCHANGED", False), ("GRAY", True), ("GRAY_ALPHA", False)),
            *(("RGB", True), ("RGB_ALPHA", False)),
        ]
    },
    **{
        f"opencv {flags}": lambda path, flags=flags: cv2.imread(path, flags)
        for flags in (-1, 0, 1, 2, 3, 4, 6, 7, 17, 32, 129, 256)
    },
    **{
        f"imdecode {flags}": lambda path, flags=flags: cv2.imdecode(np.fromfile(path, "u1"), flags)
        for flags in (-1, 1, 17)
    },
    "pillow by an alias": imported_open,
    **{
        f"torchcodec {mode} {dtype}": partial(codec.decode_image, mode=mode, output_dtype=dtype)
        for mode, dtype in [
            *(("UNCHANGED", "auto"), ("GRAY", torch.uint8), ("GRAY_ALPHA", "auto")),
            *(("RGB", torch.uint8), ("RGB_ALPHA", torch.uint16)),
        ]
    },
    "imageio v2": imageio.v2.imread,
    "imageio v2 RGB": partial(imageio.v2.imread, pilmode="RGB"),
    "imageio v3": imageio.v3.imread,
    "imageio v3 upright": partial(imageio.v3.imread, mode="RGB", rotate=True, index=0),
}
GRAY_CALLS = ("torchvision GRAY", "torchvision GRAY_ALPHA", "opencv 0", "opencv 2", "opencv 32")


def _saved(mode, **options):
    image = Image.fromarray(np.dstack([COLOR, ALPHA]) if "A" in mode else COLOR).convert(mode)
    return partial(image.save, **options)


def _deep_png(channels, path):
    path.write_bytes(imagecodecs.png_encode(DEEP[..., :channels].copy()))


def _turned():
    exif = Image.Exif()
    exif[274] = 6
    return _saved("RGB", exif=exif)


def _srgb():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sRGB", b"\0")
    return _saved("RGB", pnginfo=chunks)


def _png_with(name, body, at, path):
    png, chunk = png_bytes(COLOR), name + body
    chunk = len(body).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    path.write_bytes(png[:at] + chunk + png[at:])


def _one_frame_apng(path):
    control = b"fcTL" + struct.pack(">5I2H2B", 0, 43, 34, 0, 0, 1, 1, 0, 0)
    _png_with(b"acTL", struct.pack(">II", 1, 0), 33, path)
    png, chunk = path.read_bytes(), (26).to_bytes(4) + control + zlib.crc32(control).to_bytes(4)
    path.write_bytes(png[:53] + chunk + png[53:])


def _gif_on_a_larger_canvas(path):
    _saved("P", background=50, optimize=False)(path)
    gif = path.read_bytes()
    path.write_bytes(gif[:6] + struct.pack("<HH", 50, 40) + gif[10:])


def _gray_palette(path):
    image = Image.fromarray(COLOR[..., 0])
    image.putpalette(np.arange(256, dtype=np.uint8)[::-1].repeat(3).tobytes())
    image.save(path)


def _written(encode, *args, **kwargs):
    return lambda path: path.write_bytes(encode(*args, **kwargs))


def _tiff(data, photometric="minisblack", **options):
    return partial(tifffile.imwrite, data=data, photometric=photometric, **options)


CORNER = Image.fromarray(COLOR).convert("P").getpixel((0, 0))
TWELVE_BITS = DEEP[..., 0] >> 4
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
TURN = b"MM\0*" + struct.pack(">IHHHIH2xI", 8, 1, 274, 3, 1, 6, 0)

FILES = {
    **{f"{mode}.png": _saved(mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    **{f"{mode}.jpg": _saved(mode) for mode in ("L", "RGB", "CMYK")},
    **{f"{mode}.tif": _saved(mode) for mode in ("1", "L", "RGB")},
    **{f"{mode}.bmp": _saved(mode) for mode in ("L", "P", "RGB")},
    **{f"{mode}.webp": _saved(mode, lossless=True, exact=True) for mode in ("RGB", "RGBA")},
    **{f"turned.{suffix}": _turned() for suffix in ("jpg", "png", "webp")},
    **{f"deep{count}.png": partial(_deep_png, count) for count in (1, 2, 3, 4)},
    "clear-index.png": _saved("P", transparency=130),
    "clear-palette.png": _saved("P", transparency=bytes(range(200))),
    "clear-gray.png": _saved("L", transparency=120),
    "clear-color.png": _saved("RGB", transparency=tuple(COLOR[0, 0].tolist())),
    "srgb.png": _srgb(),
    "still.gif": _saved("P"),
    "RGB.ppm": _saved("RGB"),
    "deep.pgm": Image.fromarray(DEEP[..., 0]).save,
    "deep.tif": partial(tifffile.imwrite, data=DEEP[..., 0]),
    "deep-big-endian.tif": partial(tifffile.imwrite, data=DEEP[..., 0], byteorder=">"),
    "deep-color.tif": partial(tifffile.imwrite, data=DEEP[..., :3], photometric="rgb"),
    "float.tif": partial(tifffile.imwrite, data=DEEP[..., 0].astype(np.float32) / 7),
    "planar.tif": partial(
        tifffile.imwrite, data=COLOR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    **{f"{mode}.tif": _saved(mode) for mode in ("LA", "P", "PA", "RGBA", "CMYK")},
    **{
        f"extra{kind}.tif": _tiff(np.dstack([COLOR // 2, ALPHA | 128]), "rgb", extrasamples=[kind])
        for kind in (0, 2)
    },
    "deep-alpha.tif": _tiff(DEEP, "rgb", extrasamples=[2]),
    "deep-gray-alpha.tif": _tiff(DEEP[..., :2], extrasamples=[2]),
    "deep-inverted.tif": _tiff(DEEP[..., 0], "miniswhite"),
    "twelve.tif": lambda path: path.write_bytes(specimens()["TIFF-12bit"][0]),
    "shaped.tif": _tiff(COLOR[None, ..., 0]),
    "tiff.png": _saved("P", format="TIFF"),
    "twelve.jp2": _written(imagecodecs.jpeg2k_encode, TWELVE_BITS, bitspersample=12),
    "signed.jp2": _written(imagecodecs.jpeg2k_encode, DEEP[..., 0].astype(np.int16)),
    "ten.avif": _written(imagecodecs.avif_encode, DEEP[..., 0] >> 6, bitspersample=10),
    "ids.pgm": _written(bytes, b"P5 43 34 15\n" + (COLOR[..., 0] >> 4).tobytes()),
    "gray-palette.bmp": _gray_palette,
    "gray.gif": _saved("L", optimize=False),
    "clear.gif": _saved("P", transparency=130, background=50, optimize=False),
    "clear-corner.gif": _saved("P", transparency=CORNER, background=50, optimize=False),
    "canvas.gif": _gif_on_a_larger_canvas,
    "xmp.jpg": _saved("RGB", xmp=XMP),
    "prefixed-exif.webp": _saved("RGB", lossless=True, exif=b"Exif\0\0" * 2 + TURN),
    "late-exif.png": partial(_png_with, b"eXIf", TURN, -12),
    "one-frame.png": _one_frame_apng,
}


def _reader_is_wrong(call, path):
    """torchvision leaves pixels unset, or makes them all but transparent, in these cases."""
    head = path.read_bytes()
    if not (call.startswith("torchvision") and head.startswith(b"\x89PNG")):
        return False
    depth, palette = head[24], head[25] == 3
    if call.endswith("ALPHA"):
        return b"tRNS" not in head if palette else depth < 8
    return call.endswith("UNCHANGED") and palette and depth < 8


def _compare(path, lossy):
    """The number of calls that the real readers could answer, and that we answer alike."""
    compared = 0
    for name, call in CALLS.items():
        try:
            real = call(str(path))
            expected = np.asarray(real)
        except (OSError, RuntimeError, TypeError, ValueError, cv2.error):
            continue
        if real is None:
            continue
        with listening(ban=READERS) as heard:
            ours = call(str(path))
        assert heard.notes == [("rescued", "error", str(path))]
        assert not READERS & {decoder for _, decoder in heard.reads}

        pixels, where = np.asarray(ours), f"{name} on {path.name}"
        assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype), where
        if isinstance(real, Image.Image):
            assert ours.mode == real.mode, where
            assert ours.info.get("transparency") == real.info.get("transparency"), where
        else:
            assert type(ours) is type(real) or isinstance(real, type(ours)), where
        if not _reader_is_wrong(name, path):
            error = np.abs(pixels.astype(float) - expected).mean()
            level = 257 if "torchcodec" in name and pixels.itemsize == 2 else 1
            rounds = name in GRAY_CALLS or name.startswith("torchcodec GRAY")
            assert error <= (level if lossy or rounds else 0), where
        compared += 1
    return compared


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_the_answer_is_the_readers_own(name, tmp_path):
    FILES[name](tmp_path / name)
    assert _compare(tmp_path / name, lossy=name.endswith((".jpg", ".avif"))) >= 6


@pytest.mark.slow
def test_the_answer_is_the_readers_own_on_real_files(shared_data):
    folder = shared_data / "images"
    entries = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    compared = sum(
        _compare(folder / entry["file"], lossy=entry["tolerance"] > 0)
        for entry in entries
        if entry["expect"] == "pixels" and entry["file"].endswith((".png", ".jpg"))
    )
    assert compared > 4000


@pytest.mark.parametrize(
    "read",
    [
        lambda path: imageio.v3.imread(path.read_bytes()),
        lambda path: imageio.v3.imread(path.read_bytes(), extension=".tif"),
        lambda path: imageio.v2.imread(path.read_bytes(), "TIFF"),
        lambda path: imageio.v2.imread(path, "png"),
    ],
)
@pytest.mark.parametrize("name", ["P.tif", "planar.tif", "deep-color.tif"])
def test_imageio_answers_with_the_plugin_that_it_would_choose(name, read, tmp_path):
    FILES[name](path := tmp_path / name)
    with listening(ban=READERS) as heard:
        ours = read(path)
    assert heard.notes
    np.testing.assert_array_equal(ours, np.asarray(read(path)), strict=True)


@pytest.mark.parametrize("read", [imageio.v2.imread, imageio.v3.imread])
@pytest.mark.parametrize(
    "write",
    [
        *(_saved("YCbCr", compression=name) for name in ("raw", "tiff_lzw", "jpeg")),
        _tiff(COLOR.transpose(2, 0, 1), "ycbcr", planarconfig="separate", subsampling=(1, 1)),
    ],
)
def test_imageio_gets_luma_and_chroma_where_it_would_itself(write, read, tmp_path):
    write(path := tmp_path / "a.tif")
    with listening(ban=READERS) as heard:
        ours = read(path)
    assert heard.notes
    np.testing.assert_array_equal(ours, np.asarray(read(path)), strict=True)


def test_a_tiff_has_pillows_mode_even_where_that_is_not_rgb(tmp_path):
    _saved("YCbCr")(path := tmp_path / "a.tif")
    with listening(ban=READERS):
        ours = Image.open(path)
    with Image.open(path) as real:
        assert (ours.mode, ours.n_frames) == (real.mode, real.n_frames)


def test_a_rescued_palette_mask_keeps_its_indices_and_its_file_name(tmp_path):
    mask = Image.fromarray(noise(8, 8) % 5)
    mask.putpalette(noise(15).tobytes())
    mask.save(path := tmp_path / "mask.png")
    with listening(ban=READERS), Image.open(path) as image:
        assert (image.mode, image.format, image.filename) == ("P", "PNG", str(path))
        assert np.array_equal(image, mask)
        assert image.getpalette() == mask.getpalette()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.gif", imageio.v3.imread),
        ("a.png", imageio.v3.imread),
        ("a.tif", imageio.v2.imread),
        ("a.gif", vision.read_image),
        ("a.gif", lambda path: Image.open(path).seek(1)),
        ("a.avif", lambda path: Image.open(path).seek(1)),
        ("a.tif", lambda path: getattr(Image.open(path), "n_frames", 1)),
    ],
)
def test_the_first_frame_is_never_passed_off_as_all_frames(name, read, tmp_path):
    first, second = (Image.fromarray(noise(8, 8, 3, seed=seed)) for seed in (1, 2))
    first.save(tmp_path / name, save_all=True, append_images=[second])
    with listening(ban=READERS), pytest.raises(DecodeError, match="frame") as caught:
        read(str(tmp_path / name))
    assert not caught.value._damaged


def test_pages_of_different_sizes_are_frames_to_pillow_but_not_to_tifffile(tmp_path):
    small = Image.new("L", (5, 5))
    _saved("RGB", save_all=True, append_images=[small])(path := tmp_path / "a.tif")
    with listening(ban=READERS):
        assert np.array_equal(imageio.v3.imread(path), COLOR)
        with pytest.raises(DecodeError, match="frame"):
            ImageSequence.all_frames(Image.open(path))
