import io
import json

import numpy as np
import pytest
from PIL import GifImagePlugin, Image, ImageOps
from support.images import exif, noise, photo, picture, read, save, specimens

from robustload import DecodeError
from robustload._images import chain, decoders, sniff


def from_each_decoder(source):
    """Pixels by decoder, without those that say they were built without this TIFF's codec."""
    results = {}
    for decoder in chain.decoders_for(source):
        try:
            results[decoder] = chain.decode(source, decoder=decoder).pixels
        except DecodeError as error:
            if "has no codec for compression" not in str(error):
                raise
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", specimens())
def test_every_decoder_that_is_asked_gives_the_stored_pixels_quietly(name, capfd, caplog):
    data, expected = specimens()[name]
    np.testing.assert_array_equal(read(data, dtype=None, page=0), expected, strict=True)
    for decoder, pixels in from_each_decoder(data).items():
        np.testing.assert_array_equal(pixels, expected, decoder, strict=True)
        assert pixels.flags.writeable
    header = sniff.read_header(data)
    assert (header.height, header.width, header.channels) == expected.shape
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_the_specimens_reach_every_decoder_of_every_format():
    asked = {
        (sniff.identify(data), decoder)
        for data, _ in specimens().values()
        for decoder in chain.decoders_for(data)
    }
    listed = {(format, name) for format, order in decoders.ORDER.items() for name in order}
    assert listed - asked == {("HEIC", "pillow-heif"), ("BMP", "numpy")}


@pytest.mark.slow
def test_every_real_file_gives_its_reference_or_its_refusal(shared_data, capfd):
    lines = (shared_data / "images" / "manifest.jsonl").read_text().splitlines()
    assert lines
    for entry in map(json.loads, lines):
        path = shared_data / "images" / entry["file"]
        if entry["expect"] == "refuse":
            with pytest.raises(DecodeError, match=path.name) as refused:
                read(path)
            assert refused.value._damaged
            continue
        expected = np.load(shared_data / "references" / entry["reference"])["pixels"]
        pixels = read(path, apply_exif_orientation=True, dtype=None)
        assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype), path
        assert np.abs(pixels.astype(float) - expected).mean() <= entry["tolerance"], path
        first, *others = from_each_decoder(path).values()
        for other in others:
            assert np.abs(first.astype(float) - other).mean() <= entry["tolerance"], path
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_orientation_is_applied_only_on_request(format, orientation):
    pixels = photo((24, 40))
    data = save(pixels, format, exif=exif(orientation), speed=10)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(read(data, apply_exif_orientation=True), upright)
    assert sniff.read_header(data).upright_size == upright.shape[:2]
    for decoder in chain.decoders_for(data):
        assert np.abs(chain.decode(data, decoder=decoder).pixels - pixels.astype(int)).mean() < 8


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_comes_out_cropped_and_upright(mode, orientation):
    heif = pytest.importorskip("pillow_heif")
    image, file = picture(photo((37, 53))).convert(mode), io.BytesIO()
    heif.from_pillow(image).save(file, quality=95, exif=exif(orientation))
    expected = np.rot90(np.atleast_3d(image), -(orientation == 6))
    pixels = read(file)
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() < 4


def test_deep_heic_is_scaled_by_its_own_range():
    heif = pytest.importorskip("pillow_heif")
    file = io.BytesIO()
    heif.from_bytes("RGB;16", (128, 96), (photo().astype("u2") * 257).tobytes()).save(
        file, quality=95
    )
    assert read(file, dtype=None).max() > 255
    assert np.abs(read(file).astype(int) - photo()).mean() < 4


def test_premultiplied_heic_is_made_straight():
    heif = pytest.importorskip("pillow_heif")
    stored, file = np.full((64, 64, 4), (40, 60, 80, 128), "u1"), io.BytesIO()
    heif.from_bytes("RGBa", (64, 64), stored.tobytes()).save(file, quality=95)
    assert np.abs(read(file).astype(int) - (80, 120, 160, 128)).max() < 6


def test_a_first_frame_smaller_than_its_canvas_lies_where_the_file_says(monkeypatch):
    monkeypatch.setattr(
        GifImagePlugin, "LOADING_STRATEGY", GifImagePlugin.LoadingStrategy.RGB_ALWAYS
    )
    webp, colors = bytearray(specimens()["WEBP-animated"][0]), noise()
    webp[24], webp[27] = 53 + 6 - 1, 37 + 4 - 1
    at = webp.index(b"ANMF") + 8
    webp[at], webp[at + 3] = 6 // 2, 4 // 2
    gif, gif_colors = specimens()["GIF-palette"]
    gif = gif.replace(b",\0\0\0\0\x35\0", b",\6\0\4\0\x35\0", 1)
    for data, expected in [(webp, colors), (gif, gif_colors)]:
        for decoder in chain.decoders_for(data):
            pixels = chain.decode(data, decoder=decoder).pixels
            np.testing.assert_array_equal(pixels[4:, 6:], expected)
            assert (pixels[:4] == pixels[0, 0]).all()


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_the_format_comes_from_the_content(format, tmp_path):
    path = tmp_path / "with a space.jpg"
    path.write_bytes(save(noise(), format, lossless=True))
    np.testing.assert_array_equal(read(path), noise())


def test_a_header_is_read_from_a_large_file_without_reading_the_file(tmp_path):
    path = tmp_path / "sparse.tif"
    path.write_bytes(save(noise(), "TIFF", exif=exif(6), compression="tiff_lzw"))
    with path.open("ab") as file:
        file.truncate(1 << 40)
    header = sniff.read_header(path)
    assert (header.format, header.upright_size, header.depth) == ("TIFF", (53, 37), 8)
    with pytest.raises(DecodeError, match="max_pixels"):
        read(path, max_pixels=100)
