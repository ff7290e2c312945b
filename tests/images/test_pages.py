"""Files of several pages or frames."""

import io

import pytest
import tifffile
from support.images import noise, tiff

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
