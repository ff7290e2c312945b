import struct

import numpy as np
import pytest
from PIL import ImageCms
from support.images import noise, photo, picture, read, save

from robustload import DecodeError
from robustload._images import chain


def with_colors(data, body):
    """A JP2 file with another colour box."""
    outer, at = data.index(b"jp2h") - 4, data.index(b"colr") - 4
    old = int.from_bytes(data[at : at + 4])
    box = (len(body) + 8).to_bytes(4) + b"colr" + body
    length = int.from_bytes(data[outer : outer + 4]) + len(box) - old
    return data[:outer] + length.to_bytes(4) + data[outer + 4 : at] + box + data[at + old :]


def subsampled(image):
    """A 4:2:0 codestream, joined from the one packet of each channel's own."""
    ycc = np.asarray(image.convert("YCbCr"))
    planes = ycc[..., :1], ycc[::2, ::2, 1:2], ycc[::2, ::2, 2:]
    streams = [save(plane, "JPEG2000", no_jp2=True, num_resolutions=1) for plane in planes]
    packets = b"".join(stream.partition(b"\xff\x93")[2][:-2] for stream in streams)
    head = streams[0].partition(b"\xff\x90")[0]
    head = head[:4] + b"\0\x2f" + head[6:40] + bytes([0, 3, 7, 1, 1, 7, 2, 2, 7, 2, 2]) + head[45:]
    tile = struct.pack(">HHHIBBH", 0xFF90, 10, 0, 14 + len(packets), 0, 1, 0xFF93)
    return head + tile + packets + b"\xff\xd9"


def test_a_colour_profile_is_not_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    data = with_colors(save(noise(), "JPEG2000"), b"\2\0\0" + swapped)
    for decoder in chain.decoders_for(data):
        np.testing.assert_array_equal(chain.decode(data, decoder=decoder).pixels, noise())


@pytest.mark.parametrize("size", [(48, 64), (47, 64), (48, 63), (47, 63)])
def test_subsampled_colour_lies_under_its_luma_at_any_size(size):
    pixels = read(subsampled(picture(photo(size))))
    assert np.abs(pixels.astype(int) - photo(size)).mean() < 3


def test_the_colour_space_decides_what_the_channels_are():
    inks = picture(noise()).convert("CMYK")
    exact = with_colors(save(inks, "JPEG2000"), b"\1\0\1\0\0\0\x0c")
    np.testing.assert_array_equal(read(exact), noise())
    lab = with_colors(save(noise(), "JPEG2000"), b"\1\0\0\0\0\0\x0e")
    with pytest.raises(DecodeError, match="not supported") as refused:
        read(lab)
    assert not refused.value._damaged


def test_premultiplied_alpha_is_made_straight():
    data = save(np.full((8, 8, 4), (10, 20, 30, 51), "u1"), "JPEG2000")
    straight, premultiplied = struct.pack(">3H", 3, 1, 0), struct.pack(">3H", 3, 2, 0)
    assert read(data.replace(straight, premultiplied, 1))[0, 0].tolist() == [50, 100, 150, 51]
