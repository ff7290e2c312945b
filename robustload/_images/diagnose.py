"""Say in plain words what a file is, when it is in none of the formats that are read."""

import re

from robustload._faults.types import Cause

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
    (rb"\x89HDF", "an HDF5 file; read it with h5py"),
    (rb"....ftyp|RIFF|\x1aE\xdf\xa3|ID3", "video, audio or a camera's raw file, not an image"),
    (rb".PNG|\x89P.G|\x89.NG|\xef\xbf\xbd", "an image mangled by a copy as text; copy it again"),
)
_TO_PNG, _TO_TIFF = "convert it to PNG", "convert it to float TIFF"
_WITH_THUMBNAILS = (
    (rb".{128}DICM", "a DICOM file", "read it with pydicom"),
    (rb"8BPS", "a Photoshop document", "export it as PNG or TIFF"),
    (rb"v/1\x01", "OpenEXR", _TO_TIFF),
    (rb"FUJIFILMCCD|II[RU]", "a camera's raw file", "develop it first"),
)
_OTHER_IMAGES = (
    *_WITH_THUMBNAILS,
    (rb"#\?(RADIANCE|RGBE)", "Radiance HDR", _TO_TIFF),
    (rb"P[Ff]\s+\d", "PFM", _TO_TIFF),
    (rb"SIMPLE  =", "FITS", "read it with astropy"),
    (rb".{344}n[+i]1\0|.{4}n[+i]2\0", "NIfTI", "read it with nibabel"),
    (rb"NRRD000", "NRRD", "read it with pynrrd"),
    (rb"P7\s", "PAM", _TO_PNG),
    (rb"qoif", "QOI", _TO_PNG),
    (rb"DDS ", "a DDS texture", _TO_PNG),
    (rb"II\xbc", "JPEG XR", _TO_PNG),
    (rb"gimp xcf", "a GIMP document", _TO_PNG),
    (rb"\x01\xda[\0\1][\1\2]", "an SGI image", _TO_PNG),
    (rb"\x59\xa6\x6a\x95", "a Sun raster", _TO_PNG),
    (rb"\x0a[\0-\5]\x01[\1\2\4\x08]", "PCX", _TO_PNG),
    (rb"/\* XPM|#define \S*width", "XPM or XBM", _TO_PNG),
    (rb"BA.{12}BM|[\x28\x6c\x7c]\0\0\0.{8}\x01\0", "a bitmap array or a bare DIB", _TO_PNG),
    (rb"\0\0[\1\2]\0[^\0]\0|icns", "an icon", _TO_PNG),
    (rb".(\0[\2\3\n\v]\0{5}|\x01[\1\t]\0\0...).{8}[\x08\x10\x18\x20]", "TGA", _TO_PNG),
)
_TEXT = (
    (rb".*<svg", "an SVG drawing; render it to PNG"),
    (rb".*<(!doctype html|html|head|body)", "an HTML page, not an image; download it again"),
    (rb"\s*<", "an XML or HTML document, not an image; download it again"),
    (rb'\s*(\{|\[\s*[{"])', "JSON, not an image; download it again"),
    (rb"data:image/|/9j/|iVBORw0K", "an image in base64; decode that first"),
)


def is_other_format(head: bytes) -> bool:
    """Whether these first bytes are a known format's, in which any PNG or JPEG is only a part."""
    return any(re.match(magic, head, re.S) for magic, *_ in _MAGIC + _WITH_THUMBNAILS)


def describe(head: bytes) -> tuple[str, Cause]:
    """What a file with these first bytes is, and the cause for its `DecodeError`."""
    for magic, what in _MAGIC:
        if re.match(magic, head, re.S):
            return f"it is {what}", "not-an-image"
    for magic, what, fix in _OTHER_IMAGES:
        if re.match(magic, head, re.S):
            return f"it is {what}, which is not supported; {fix}", "unsupported"
    return _describe_unknown(head), "not-an-image"


def _describe_unknown(head: bytes) -> str:
    if not head:
        return "it is empty (0 bytes); copy or download it again"
    if not head.strip(b"\0"):
        return "it starts with nothing but zero bytes, as an unfinished copy does; copy it again"
    text = head.removeprefix(b"\xef\xbb\xbf")
    if re.search(rb"[\x00-\x08\x0e-\x1a]", text):
        return f"it is in no known image format (it starts with {head[:12].hex(' ')})"
    for pattern, what in _TEXT:
        if re.match(pattern, text, re.S | re.I):
            return f"it is {what}"
    return f"it is text, not an image (it starts with {text[:40].decode(errors='replace')!r})"
