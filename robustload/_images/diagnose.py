"""Plain words for a file that is no image."""

import re

_MAGIC = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the image; run `git lfs pull`"),
    (rb"(/|[./]+git/)annex/objects/", "a git-annex pointer, not the image; run `git annex get`"),
    (rb"\x00\x05\x16\x07", "macOS metadata (an AppleDouble `._` file), not an image; leave it out"),
    (rb"\x00\x00\x00\x01Bud1", "macOS metadata (.DS_Store), not an image; leave it out"),
    (rb"%PDF", "a PDF document; export its pages as images"),
    (rb"PK\x03\x04", "a ZIP archive; unpack it"),
    (rb"\x1f\x8b\x08", "gzip-compressed; unpack it"),
    (rb".{257}ustar", "a tar archive; unpack it"),
    (rb"\x93NUMPY", "a NumPy array; read it with numpy.load or read_mask"),
    (rb".{128}DICM", "a DICOM file; read it with pydicom"),
    (rb"\x89HDF", "an HDF5 file; read it with h5py"),
    (rb"8BPS", "a Photoshop document; export it as PNG or TIFF"),
    (rb"\xff\x0a|\x00\x00\x00\x0cJXL ", "JPEG XL, which is not supported; convert it to PNG"),
    (rb"v/1\x01", "OpenEXR, which is not supported; convert it to float TIFF"),
    (rb"FUJIFILMCCD|II[RU]", "a camera's raw file; develop it first"),
    (rb"....ftyp|RIFF|\x1aE\xdf\xa3|ID3", "video, audio or a camera's raw file, not an image"),
    (rb".PNG|\x89P.G|\x89.NG|\xef\xbf\xbd", "an image mangled by a copy as text; copy it again"),
)
_TEXT = (
    (rb".*<svg", "an SVG drawing; render it to PNG"),
    (rb".*<(!doctype html|html|head|body)", "an HTML page, not an image; download it again"),
    (rb"\s*<", "an XML or HTML document, not an image; download it again"),
    (rb'\s*(\{|\[\s*[{"])', "JSON, not an image; download it again"),
    (rb"data:image/|/9j/|iVBORw0K", "an image in base64; decode that first"),
)


def other_format(head: bytes) -> str | None:
    """What a file is, if it starts like a known format that is not ours."""
    return next((f"it is {what}" for magic, what in _MAGIC if re.match(magic, head, re.S)), None)


def describe(head: bytes) -> str:
    """What a file with these first bytes is."""
    if not head:
        return "it is empty (0 bytes); copy or download it again"
    if not head.strip(b"\0"):
        return "it starts with nothing but zero bytes, as an unfinished copy does; copy it again"
    if known := other_format(head):
        return known
    text = head.removeprefix(b"\xef\xbb\xbf")
    if re.search(rb"[\x00-\x08\x0e-\x1a]", text):
        return f"it is in no known image format (it starts with {head[:12].hex(' ')})"
    for pattern, what in _TEXT:
        if re.match(pattern, text, re.S | re.I):
            return f"it is {what}"
    return f"it is text, not an image (it starts with {text[:40].decode(errors='replace')!r})"
