"""Files of several pages or frames."""

import io

import numpy as np
import pytest
import tifffile
import torch
from support.images import noise, photo, picture, read, save, specimens, tiff

from robustload import DecodeError, open_image, read_image, read_mask
from robustload._images import sniff

BANDS = noise(5).transpose(2, 0, 1)


def pages(*written):
    """A TIFF with a page for each pair of pixels and subfile type."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for pixels, kind in written:
            writer.write(pixels, subfiletype=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    "options", [{}, {"imagej": True}, {"ome": True}, {"bigtiff": True, "byteorder": ">"}]
)
def test_the_header_counts_further_pages_of_full_size(options):
    assert sniff.read_header(tiff(BANDS, **options)).other_pages == 4
    assert sniff.read_header(tiff(BANDS[0], **options)).other_pages == 0


def test_thumbnails_and_transparency_masks_are_not_counted():
    data = pages((BANDS[0], 0), (BANDS[0, ::2, ::2], 0), (BANDS[0], 1), (BANDS[0] > 9, 4))
    assert sniff.read_header(data).other_pages == 0


def test_a_chain_of_pages_that_leads_back_ends():
    data = bytearray(pages((BANDS[0], 0), (BANDS[1], 0)))
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        link = file.pages.next_page_offset
    data[link : link + 4] = data[4:8]
    assert sniff.read_header(data).other_pages == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"ome": True, "compression": "lzw"}, {"compression": "zstd"}],
    ids=["raw", "ImageJ", "OME", "zstd"],
)
def test_a_page_is_chosen_or_all_are_stacked_as_channels(options, listener):
    data = tiff(BANDS, **options)
    np.testing.assert_array_equal(read_image(data, page="all"), BANDS)
    for page in (0, 3, np.int64(4)):
        np.testing.assert_array_equal(read_image(data, page=page)[0], BANDS[page])
    np.testing.assert_array_equal(open_image(data, "L", page=2), BANDS[2])
    assert not listener.warnings


def test_every_decoder_gives_the_chosen_page(listener):
    for name in ("numpy", "imagecodecs", "tifffile", "pillow"):
        np.testing.assert_array_equal(read_image(tiff(BANDS), page=3)[0], BANDS[3])
        assert listener.reads[-2][1] == name
        listener.bans.add(name)


@pytest.mark.parametrize("reader", [read_image, open_image, read_mask])
def test_pages_that_are_left_out_get_a_warning(reader, tmp_path):
    path = tmp_path / "cells.tif"
    path.write_bytes(tiff(BANDS))
    with pytest.warns(UserWarning, match=r'cells\.tif.* 5 pages.*page="all"'):
        reader(path)


def test_the_other_arguments_apply_to_each_page():
    data, options = tiff(BANDS.astype("u2") * 16), {"size": 9, "value_range": (0, 4095)}
    each = [read_image(data, dtype=torch.float32, page=page, **options) for page in range(5)]
    assert read_image(data, dtype=torch.float32, page="all", **options).equal(torch.cat(each))


def test_all_leaves_out_thumbnails_and_names_pages_of_another_size(listener):
    data = pages((BANDS[0], 0), (BANDS[1, ::2], 1), (BANDS[2], 0), (BANDS[3, :9], 0))
    np.testing.assert_array_equal(read_image(data, page="all"), BANDS[[0, 2]])
    assert ["page=3" in message for message in listener.warnings] == [True]
    np.testing.assert_array_equal(read_image(data, page=3)[0], BANDS[3, :9])


@pytest.mark.parametrize("name", ["PNG", "WEBP", "AVIF", "JXL"])
def test_a_frame_of_an_animation_is_chosen_or_all_are_stacked(name):
    data = specimens()[f"{name}-animated"][0]
    np.testing.assert_array_equal(read(data, page=1), 255 - noise())
    np.testing.assert_array_equal(read(data, page="all"), np.dstack([noise(), 255 - noise()]))


def test_a_gifs_frame_is_laid_over_the_one_before():
    frames = np.stack([noise(1, top=3) * 80] * 2)
    frames[1, :5, :5] = 255
    data = save(frames[0], "GIF", save_all=True, append_images=[picture(frames[1])])
    np.testing.assert_array_equal(read_image(data, "L", page="all"), frames[..., 0])


def test_an_mpos_second_picture_is_its_second_page():
    second = read(specimens()["JPEG-mpo"][0], page=1)
    assert np.abs(second.astype(int) - (255 - photo())).mean() < 6


@pytest.mark.parametrize(
    "name", ["TIFF-pages", "PNG-3x2-0", "JPEG-grey", "GIF-animated", "JXL-animated", "BMP-3"]
)
def test_a_page_that_is_not_there_is_refused_and_the_file_not_blamed(name):
    with pytest.raises(DecodeError, match=r"no page 7, only [125] ") as refused:
        read(specimens()[name][0], page=7)
    assert not refused.value._damaged


@pytest.mark.parametrize("name", ["TIFF-pages", "PNG-animated", "GIF-animated", "JXL-animated"])
def test_all_never_gives_fewer_pages_of_a_cut_file(name):
    data = specimens()[name][0]
    with pytest.raises(DecodeError, match="truncated") as refused:
        read(data[: len(data) * 9 // 10], page="all")
    assert not refused.value._damaged


def test_a_stack_counts_against_the_limit_on_pixels():
    with pytest.raises(DecodeError, match="above the limit"):
        read(tiff(BANDS), page="all", max_pixels=BANDS[0].size)


@pytest.mark.parametrize("page", [-1, 1.0, "first", None, True])
def test_what_is_no_page_is_refused(page):
    with pytest.raises(ValueError, match="page must be"):
        read(b"", page=page)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}])
def test_pages_that_are_declared_to_be_channels_are_all_read(options, listener):
    data = tiff(BANDS, metadata={"axes": "CYX"}, **options)
    np.testing.assert_array_equal(read_image(data), BANDS)
    np.testing.assert_array_equal(read_image(data, page=0), BANDS[:1])
    assert not listener.warnings
    with pytest.raises(DecodeError, match="5 bands"):
        open_image(data)
    np.testing.assert_array_equal(
        read_image(tiff(BANDS, metadata={"axes": "ZYX"}, **options)), BANDS[:1]
    )
