"""Deep images under Pillow's `convert` get one decision for a dataset, and masks keep their ids."""

import io
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from support.rescue import Files, listening, noise, png_bytes, with_bad_checksum
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision.datasets import ImageFolder

from robustload import DataLoader, LoadError, read_image

surveys = pytest.mark.needs("linux")


def ramp(top):
    return np.linspace(0, top, 64).reshape(8, 8).astype(np.uint16)


def scaled(pixels, white=65535):
    return np.rint(np.minimum(pixels / white, 1) * 255)


def write(folder, images, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}{suffix}" for number in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        if suffix == ".tif":
            tifffile.imwrite(path, pixels)
        else:
            Image.fromarray(pixels).save(path)
    return paths


def in_colour(path):
    return np.array(Image.open(path).convert("RGB"))[..., 0]


def in_grey(path):
    return np.array(Image.open(path).convert("L"))


def from_bytes(path):
    return in_colour(io.BytesIO(Path(path).read_bytes()))


def upright(path):
    return np.array(ImageOps.exif_transpose(Image.open(path)).convert(mode="RGB"))[..., 0]


def load(dataset, **options):
    loader = DataLoader(dataset, 4, **options)
    return np.concatenate([batch[0] for batch in loader]), loader.faults


def first_band(image):
    return np.array(image)[..., 0]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("read", [in_colour, from_bytes])
def test_the_programs_own_convert_scales_the_full_range_as_a_repair(read, suffix, tmp_path):
    images = noise(3, 6, 5, dtype=np.uint16)
    paths = write(tmp_path, images, suffix)
    found, faults = load(Files(paths, read))
    assert np.array_equal(found, scaled(images))
    assert [(f.index, f.action, f.cause) for f in faults] == [
        (index, "repaired", "clipped") for index in range(3)
    ]
    assert read is from_bytes or [f.path for f in faults] == list(map(str, paths))
    assert np.array_equal(read(paths[0]), images[0].clip(0, 255))


@surveys
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("read", [in_colour, from_bytes, upright])
def test_dark_images_are_scaled_like_the_rest_in_every_worker(read, workers, tmp_path):
    images = np.array([ramp(top) for top in [200, 3000, 200, 200, *[65535] * 4, 200, 9000]])
    found, _ = load(Files(write(tmp_path, images), read), num_workers=workers)
    assert np.array_equal(found, scaled(images))


@pytest.mark.parametrize("wrap", [lambda f: Subset(f, [0]), lambda f: ConcatDataset([f])])
def test_a_dark_class_is_scaled_like_the_other_classes(wrap, tmp_path):
    write(tmp_path / "dark", [ramp(200)])
    write(tmp_path / "light", [ramp(65535)])
    found, _ = load(wrap(ImageFolder(tmp_path, first_band)))
    assert np.array_equal(found[0], scaled(ramp(200)))


def test_without_a_survey_the_named_files_decide(tmp_path):
    paths = write(tmp_path, [ramp(200), ramp(65535)])
    with listening() as heard:
        heard.named_files = lambda count: [(str(path),) for path in paths]
        assert np.array_equal(in_colour(paths[0]), scaled(ramp(200)))
        assert np.array_equal(in_grey(paths[0]), ramp(200))
    assert heard.causes == ["clipped"]


@pytest.mark.parametrize("read", [in_colour, in_grey])
def test_values_that_almost_all_fit_in_8_bits_stay_as_under_torch(read, tmp_path):
    dataset = Files(write(tmp_path, [ramp(250)] * 19 + [ramp(260)]), read)
    found, faults = load(dataset)
    assert np.array_equal(found, [image for image, _ in dataset])
    assert not faults


@pytest.mark.parametrize("on_error", ["auto", "skip", "raise"])
@pytest.mark.parametrize("workers", [0, 1])
def test_twelve_bits_stop_the_run_though_the_program_catches_errors(workers, on_error, tmp_path):
    def careful(path):
        try:
            return in_colour(path)
        except Exception:
            return np.zeros((8, 8), np.uint8)

    dataset = Files(write(tmp_path, [ramp(4095)] * 4), careful)
    with pytest.raises(LoadError, match=r"\.png' has 16 bits.*value_range=\(0, 4095\)"):
        load(dataset, num_workers=workers, on_error=on_error)


@pytest.mark.parametrize("rescue", [True, False])
@pytest.mark.parametrize("read", [in_colour, in_grey])
def test_value_range_gives_black_and_white_and_is_no_repair(read, rescue, tmp_path):
    images = np.array([ramp(4095), ramp(5000), ramp(900)])
    dataset = Files(write(tmp_path, images), read)
    found, faults = load(dataset, value_range=(0, 4095), rescue=rescue)
    assert np.array_equal(found, scaled(images, 4095))
    assert not faults


def test_the_loaders_value_range_reaches_our_own_reader_unless_the_call_has_one(tmp_path):
    paths = write(tmp_path, [ramp(4095), ramp(200).astype(np.uint8)])
    found, _ = load(Files(paths, read_image), value_range=(0, 4095))
    assert np.array_equal(found[:, 0], [scaled(ramp(4095), 4095), ramp(200)])
    own = Files(paths[:1], lambda path: read_image(path, value_range=(0, 8191)))
    assert np.array_equal(load(own, value_range=(0, 4095))[0][0, 0], scaled(ramp(4095), 8191))


def test_without_rescue_the_result_is_torchs(tmp_path):
    found, faults = load(Files(write(tmp_path, [ramp(65535)]), in_colour), rescue=False)
    assert np.array_equal(found[0], ramp(65535).clip(0, 255)) and not faults


def test_a_convert_to_grey_that_would_clip_stops(tmp_path):
    with pytest.raises(LoadError, match=r"mask.*value_range=\(0, 65535\)"):
        load(Files(write(tmp_path, [ramp(65535)] * 2), in_grey))


@pytest.mark.parametrize("mode", ["I", "F", None])
def test_a_convert_that_keeps_the_depth_is_left_alone(mode, tmp_path):
    paths = write(tmp_path, [ramp(4095)])
    found, faults = load(Files(paths, lambda p: np.array(Image.open(p).convert(mode), np.int32)))
    assert np.array_equal(found[0], ramp(4095)) and not faults


def test_an_array_of_the_programs_own_is_clipped_as_it_asks():
    def clipped(top):
        return np.array(Image.fromarray(ramp(int(top)).astype(np.float32)).convert("L"))

    found, faults = load(Files([900], clipped))
    assert np.array_equal(found[0], ramp(900).clip(0, 255)) and not faults


def _stating_12_bits(pixels):
    png, chunk = png_bytes(pixels), b"sBIT\x0c"
    return png[:33] + (1).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[33:]


@pytest.mark.parametrize("read", [in_colour, from_bytes])
@pytest.mark.parametrize(
    "encode",
    [_stating_12_bits, lambda pixels: b"P5 8 8 4095\n" + pixels.astype(">u2").tobytes()],
    ids=["sBIT", "PGM"],
)
def test_files_that_state_their_depth_are_scaled_by_it(encode, read, tmp_path):
    (path := tmp_path / "a").write_bytes(encode(ramp(3000)))
    assert np.array_equal(load(Files([path], read))[0][0], scaled(ramp(3000), 4095))


@pytest.mark.slow
def test_floats_from_0_to_1_are_scaled_and_signed_values_stop(tmp_path):
    floats = write(tmp_path / "f", [(ramp(1000) / 1000).astype(np.float32)], ".tif")
    assert np.abs(load(Files(floats, in_colour))[0][0] - scaled(ramp(1000), 1000)).max() <= 1
    signed = write(tmp_path / "i", [ramp(2000).astype(np.int16) - 1000], ".tif")
    with pytest.raises(LoadError, match=r"value_range=\(-1000, 1000\)"):
        load(Files(signed, in_colour))
    found, _ = load(Files(signed, in_colour), value_range=(-1000, 1000))
    assert np.abs(found[0] - scaled(ramp(2000), 2000)).max() <= 1


@pytest.mark.slow
def test_deep_colour_is_pillows_own_on_the_full_range_and_never_dark(tmp_path):
    def colour(top):
        path = tmp_path / f"{top}.png"
        path.write_bytes(imagecodecs.png_encode(np.dstack([ramp(top)] * 3)))
        return Files([path], in_colour)

    found, faults = load(colour(65535))
    assert np.array_equal(found[0], ramp(65535) >> 8) and not faults
    with pytest.raises(LoadError, match=r"value_range=\(0, 4095\)"):
        load(colour(4095))
    assert np.array_equal(load(colour(4095), value_range=(0, 4095))[0][0], scaled(ramp(4095), 4095))
    assert np.array_equal(load(colour(250))[0][0], ramp(250))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_scaled_tiff_lies_as_pillow_lays_it(channels, tmp_path):
    pixels, turned = noise(6, 5, channels, dtype=np.uint16).squeeze(), [(274, "H", 1, 6, True)]
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, extratags=turned, compression="zlib")
    found, _ = load(Files([path], in_colour), value_range=(0, 65535))
    assert np.array_equal(found[0], np.rot90(scaled(np.atleast_3d(pixels)[..., 0]), -1))


@surveys
@pytest.mark.parametrize("others", [np.uint8, np.uint16])
def test_one_deep_file_among_8_bit_ones_is_scaled_and_named(others, tmp_path):
    images = [ramp(250).astype(others)] * 200
    images[1] = ramp(65535)
    paths = write(tmp_path, images)
    found, faults = load(Files(paths, in_colour))
    assert np.array_equal(found, [ramp(250), scaled(ramp(65535)), *images[2:]])
    assert [(fault.action, fault.path) for fault in faults] == [("repaired", str(paths[1]))]


@pytest.mark.slow
def test_a_rescued_deep_image_is_scaled_too(tmp_path):
    (path := tmp_path / "a.png").write_bytes(with_bad_checksum(png_bytes(ramp(65535)), b"IHDR"))
    found, faults = load(Files([path], in_colour))
    assert np.array_equal(found[0], scaled(ramp(65535)))
    assert {fault.path for fault in faults} == {str(path)}


class Pairs:
    def __init__(self, folder, images, read):
        self.pairs = [*zip(write(folder / "x", images), write(folder / "y", [ramp(9)] * 9))]  # noqa: B905
        self.read = read

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return np.stack(self.read(*self.pairs[index])), index


def _both_in_grey(image, mask):
    pixels = in_grey(image)
    return pixels, in_grey(mask)


def _both_in_colour(image, mask):
    pixels = in_colour(image)
    return pixels, in_colour(mask)


@surveys
@pytest.mark.parametrize(
    ("read", "tops", "value_range"),
    [
        (lambda image, mask: (in_colour(image), in_grey(mask)), [200, 65535], None),
        (_both_in_colour, [200, 65535], None),
        (_both_in_colour, [200, 4095], (0, 4095)),
        (_both_in_grey, [200, 4095], (0, 4095)),
        (lambda *pair: [in_colour(path) for path in pair], [9000, 65535], None),
        (lambda *pair: [in_grey(path) for path in pair], [900, 4095], (0, 4095)),
    ],
)
def test_masks_of_small_ids_beside_deep_images_keep_their_ids(read, tops, value_range, tmp_path):
    images = np.array([ramp(top) for top in tops * 2])
    found, _ = load(Pairs(tmp_path, images, read), value_range=value_range)
    assert np.array_equal(found[:, 0], scaled(images, tops[1]))
    assert np.array_equal(found[:, 1], [ramp(9)] * 4)


@surveys
def test_the_survey_leaves_the_dataset_and_the_random_numbers_alone(tmp_path):
    loaded = []

    def drawing(path):
        loaded.append(path)
        return np.array([in_colour(path)[0, 0], torch.rand(1).item()])

    dataset = Files(write(tmp_path, [ramp(65535)] * 4), drawing)
    torch.manual_seed(1)
    ((expected, _),) = torch.utils.data.DataLoader(dataset, 4)
    torch.manual_seed(1)
    assert np.array_equal(load(dataset)[0], expected)
    assert loaded == dataset.paths * 2


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def test_in_a_stream_the_first_images_decide(tmp_path):
    images = np.array([ramp(top) for top in (65535, 200, 3000)])
    assert np.array_equal(
        load(Stream(Files(write(tmp_path, images), from_bytes)))[0], scaled(images)
    )


def test_a_stream_whose_first_images_disagree_stops_and_value_range_settles_it(tmp_path):
    images = np.array([ramp(top) for top in (200, 65535)])
    stream = Stream(Files(write(tmp_path, images), from_bytes))
    with pytest.raises(LoadError, match=r"value_range=\(0, 65535\)"):
        load(stream)
    assert np.array_equal(load(stream, value_range=(0, 65535))[0], scaled(images))


def test_a_streams_masks_keep_their_ids_under_value_range(tmp_path):
    found, _ = load(Stream(Pairs(tmp_path, [ramp(4095)] * 2, _both_in_grey)), value_range=(0, 4095))
    assert np.array_equal(found, [[scaled(ramp(4095), 4095), ramp(9)]] * 2)
