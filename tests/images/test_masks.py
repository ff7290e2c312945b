import io

import numpy as np
import pytest
import torch
from support.images import INDICES, noise, paletted, picture, png, save, tiff

from robustload import DecodeError, LabelError, read_mask

IDS = INDICES[..., 0].astype("i8")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


SAME_IDS = {
    "palette PNG": save(paletted(), "PNG", transparency=0),
    "palette GIF": save(paletted(), "GIF", optimize=False),
    "palette BMP": save(paletted(), "BMP"),
    "palette TIFF": save(paletted(), "TIFF"),
    "grey": save(INDICES, "PNG"),
    "4-bit grey": png(INDICES, 4, 0),
    "16-bit grey": save(INDICES.astype("u2"), "PNG"),
    "grey as RGB": save(picture(INDICES).convert("RGB"), "PNG"),
    "grey as RGBA": save(picture(INDICES).convert("RGBA"), "PNG"),
    "PGM up to 15": b"P5 53 37 15\n" + INDICES.tobytes(),
    "float TIFF": tiff(IDS.astype("f4")),
    "npy": npy(IDS.astype("u1")),
    "big-endian Fortran npy": npy(np.asfortranarray(IDS, ">i2")),
    "npy with a last axis": npy(INDICES),
    "npy with a first axis": npy(IDS[None].astype("f2")),
    "CSV": "\n".join(",".join(map(str, row)) for row in IDS).encode(),
}


@pytest.mark.parametrize("name", SAME_IDS)
def test_the_same_labels_come_out_of_every_way_to_store_them(name):
    np.testing.assert_array_equal(read_mask(SAME_IDS[name]).numpy(), IDS, strict=True)


@pytest.mark.parametrize("format", ["PNG", "BMP", "PPM", "TIFF"])
def test_one_bit_gives_zero_and_one(format):
    data = save(picture(INDICES > 7), format)
    np.testing.assert_array_equal(read_mask(data), IDS > 7)


@pytest.mark.parametrize(
    "data", [save(noise(4), "PNG"), npy(noise(4)[..., :3])], ids=["PNG", "npy"]
)
def test_a_colour_mask_keeps_its_colours(data):
    assert torch.equal(read_mask(data), torch.tensor(noise(4)[..., :3]).permute(2, 0, 1).long())


def test_fractions_and_negative_labels_are_kept(tmp_path):
    path = tmp_path / "scaled.CSV"
    path.write_text("0,0.25\n1,0.5\n")
    assert read_mask(path).tolist() == [[0, 0.25], [1, 0.5]]
    assert read_mask(tiff(np.array([[-1, 300]], "i2"))).tolist() == [[-1, 300]]
    assert read_mask(npy(np.array([[1, np.inf]]))).tolist() == [[1, np.inf]]


def test_a_bad_grid_is_a_label_error_that_names_the_file(tmp_path):
    path = tmp_path / "ragged.csv"
    path.write_text("0,1,2\n1,0,1\n1,0\n")
    with pytest.raises(LabelError, match=r"ragged\.csv"):
        read_mask(path)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (npy(np.array([[print]])), "never unpickled"),
        (npy(IDS)[:-9], "truncated"),
        (npy(IDS)[:30], "damaged header"),
        (npy(np.zeros((5, 5, 5))), "shape"),
        (npy(np.full((2, 2), 2**63, "u8")), "does not fit"),
        (save(np.dstack([0 * INDICES, INDICES]), "PNG"), "only its alpha varies"),
        (save(picture(noise()).convert("CMYK"), "TIFF"), "CMYK"),
        (b"<html></html>", "HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_holds_no_clear_labels_is_refused(data, words):
    with pytest.raises(DecodeError, match=words):
        read_mask(data)
