"""Every attribute of another library that rescue or the cache replaces, its wrapper, and when.

A public name catches the calls that are made through its module. To catch an alias as well, the
table has a name that the reader itself looks up on each call. OpenCV's readers are written in C
and look up nothing, so `aliases.py` finds their aliases.
"""

from functools import partial

from robustload._rescue import clipping, imageio, opencv, pillow, torchvision
from robustload._rescue.patching import (
    CACHING,
    GUARDING,
    WATCHING,
    Handler,
    Patch,
    above,
    cached,
    function,
    method,
)

_FOLDER = "torchvision.datasets.folder"
_OPS = "torchvision.io.image:torch.ops.image"

_open = function(cached("cached_readers:open_file"))
_load = method(above(pillow.load, cached("cached_pillow:load")))
_image = cached("cached_readers:torchvision_image")
_file = cached("cached_readers:torchvision_file")
_unguarded = cached("cached_readers:unguarded")


def _both(target: str, guard: Handler, from_cache: Handler) -> Patch:
    return Patch(target, function(above(guard, from_cache)), GUARDING, CACHING)


def _operator(name: str, guard: Handler) -> Patch:
    from_cache = partial(cached("cached_readers:torchvision_operator"), name)
    return _both(f"{_OPS}.{name}", guard, from_cache)


OPENCV = (
    Patch("cv2:imread", function(opencv.imread), WATCHING, GUARDING, CACHING),
    Patch("cv2:imdecode", function(opencv.imdecode), WATCHING, GUARDING, CACHING),
)

TABLE = (
    *OPENCV,
    _both("numpy:fromfile", opencv.fromfile, cached("cached_readers:numpy_fromfile")),
    Patch("builtins:open", _open, CACHING),
    Patch("io:open", _open, CACHING),
    # Pillow
    Patch("PIL.Image:Image.convert", method(clipping.convert), WATCHING),
    Patch("PIL.Image:open", pillow.wrap_open, GUARDING),
    Patch("PIL.Image:_decompression_bomb_check", function(pillow.check_size), GUARDING),
    Patch("PIL.ImageFile:ImageFile.load", _load, GUARDING, CACHING),
    Patch("PIL.TiffImagePlugin:TiffImageFile.load", _load, GUARDING, CACHING),
    Patch("PIL.AvifImagePlugin:AvifImageFile.load", method(pillow.load), GUARDING),
    Patch("PIL.WebPImagePlugin:WebPImageFile.load", method(pillow.load), GUARDING),
    Patch("PIL.AvifImagePlugin:_avif.AvifDecoder", function(cached("cached_pillow:avif")), CACHING),
    Patch(
        "PIL.WebPImagePlugin:_webp.WebPAnimDecoder", function(cached("cached_pillow:webp")), CACHING
    ),
    # torchvision's folder datasets
    Patch(f"{_FOLDER}:Image", clipping.ScalingPillow, WATCHING),
    Patch(f"{_FOLDER}:DatasetFolder.loader", clipping.loader_property, WATCHING, adds=True),
    # torchvision's readers, which a program may have replaced, and the operators beneath them
    _both("torchvision.io:read_image", torchvision.read_image, _image),
    _both("torchvision.io:decode_image", torchvision.decode_image, _image),
    Patch("torchvision.io:decode_png", function(torchvision.decode_png), GUARDING),
    Patch("torchvision.io:decode_jpeg", function(torchvision.decode_jpeg), GUARDING),
    Patch("torchvision.io:decode_webp", function(torchvision.decode_webp), GUARDING),
    Patch("torchvision.io:decode_gif", function(torchvision.decode_gif), GUARDING),
    Patch("torchvision.io.image:read_file", function(partial(_unguarded, _file)), CACHING),
    Patch("torchvision.io.image:decode_image", function(partial(_unguarded, _image)), CACHING),
    _both(f"{_OPS}.read_file", torchvision.read_file, _file),
    _operator("decode_image", torchvision.decode_operator),
    _operator("decode_png", torchvision.decode_operator),
    _operator("decode_jpeg", torchvision.decode_operator),
    _operator("decode_webp", torchvision.decode_operator),
    _operator("decode_gif", torchvision.decode_gif),
    # imageio, whose `imread` opens a file and then reads it
    Patch("imageio.v2:imopen", function(imageio.imopen_v2), GUARDING, CACHING),
    Patch("imageio.v3:imopen", function(imageio.imopen_v3), GUARDING, CACHING),
)
